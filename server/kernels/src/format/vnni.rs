//! Sums of integer codes times rounded activations, with AVX-512 VNNI.

use std::arch::x86_64::_mm512_dpbusd_epi32;
use std::marker::PhantomData;

use super::dot::{Codes, Dot, Step};
use crate::vector::{Vector, avx512::Avx512, methods};

/// `vpdpbusd`: four products of a code and an 8-bit activation a lane at once.
pub struct DotVnni<C>(PhantomData<C>);

impl<C: Codes> Dot for DotVnni<C> {
    type Vector = Avx512;
    type Codes = C;
    const DEPTH: usize = 4;
    // Each sum has a total beside it. With more rows, spilling those costs more than the rows save in loads.
    const TILE_ROWS: usize = 8;
    const WIDE_SUMS: bool = true;

    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
    unsafe fn vectorize<T>(body: impl FnOnce() -> T) -> T {
        body()
    }

    methods! {
        fn load(step: Step) -> [Avx512; 2] = match C::BITS {
            4 => Avx512::load(step.codes.cast()).nibbles(),
            _ => [Avx512::load(step.codes.cast()), Avx512::load(step.codes.add(64).cast())],
        };
        fn multiply_add(sum: Avx512, word: Avx512, codes: Avx512) -> Avx512 =
            Avx512::from_bits(_mm512_dpbusd_epi32(sum.bits(), codes.bits(), word.bits()));
        fn total(sum: Avx512) -> Avx512 = sum.to_float();
    }
}
