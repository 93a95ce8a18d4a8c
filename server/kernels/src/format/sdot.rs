//! Sums of integer codes times rounded activations, with Arm's dot products.

use std::arch::aarch64::float32x4_t;
use std::arch::asm;
use std::marker::PhantomData;

use super::dot::{Codes, Dot, Step};
use crate::vector::{Vector, methods, neon::Neon};

/// `sdot`: four products of a code and an 8-bit activation a lane at once. It takes both as signed.
pub struct Sdot<C>(PhantomData<C>);

impl<C: Codes> Dot for Sdot<C> {
    type Vector = Neon;
    type Codes = C;
    const DEPTH: usize = 4;
    // Their sums take half of the registers.
    const TILE_ROWS: usize = 4;
    const WIDE_SUMS: bool = true;
    const UNROLLS: bool = true;
    const OFFSET: i32 = if C::BITS == 8 { -128 } else { 0 };

    methods! {
        fn load(step: Step) -> [Neon; 2] = match C::BITS {
            4 => Neon::load(step.codes.cast()).nibbles(),
            _ => [Neon::load(step.codes.cast()).flip_byte_signs(), Neon::load(step.codes.add(32).cast()).flip_byte_signs()],
        };
        fn multiply_add(sum: Neon, word: Neon, codes: Neon) -> Neon =
            Neon([sdot(sum.0[0], codes.0[0], word.first()), sdot(sum.0[1], codes.0[1], word.first())]);
        fn total(sum: Neon) -> Neon = sum.to_float();
    }
}

/// Stable Rust has no intrinsic for it.
#[inline]
#[target_feature(enable = "dotprod")]
unsafe fn sdot(mut sum: float32x4_t, codes: float32x4_t, word: f32) -> float32x4_t {
    asm!(
        "sdot {sum:v}.4s, {codes:v}.16b, {word:v}.4b[0]",
        sum = inout(vreg) sum,
        codes = in(vreg) codes,
        word = in(vreg) word,
        options(pure, nomem, nostack, preserves_flags),
    );
    sum
}
