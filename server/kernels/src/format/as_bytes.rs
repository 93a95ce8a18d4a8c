//! Narrow codes that are unpacked to bytes, and then summed as 8-bit codes are.

use std::marker::PhantomData;

use super::dot::{Dot, FP4, Fp4, Int, Int8, Step};
use crate::vector::{Shuffles, Vector, methods};

/// Codes of five or six bits times 8-bit activations. `D` sums them as bytes, which are too small to saturate.
pub struct IntBytes<D, const BITS: usize>(PhantomData<D>);

impl<D: Dot<Codes = Int8>, const BITS: usize> Dot for IntBytes<D, BITS> {
    type Vector = D::Vector;
    type Codes = Int<BITS>;
    const DEPTH: usize = D::DEPTH;
    const TILE_ROWS: usize = D::TILE_ROWS;
    const WIDE_SUMS: bool = D::WIDE_SUMS;
    // With AVX-512's taller tiles the loop is faster.
    const UNROLLS: bool = D::Vector::LANES <= 8;

    #[inline(always)]
    unsafe fn vectorize<T>(body: impl FnOnce() -> T) -> T {
        D::vectorize(body)
    }

    methods! {
        fn load(step: Step) -> [D::Vector; 2] =
            step.join(BITS, D::Vector::load(step.codes.cast()), D::Vector::load(step.high_bits.cast()));
        fn multiply_add(sum: D::Vector, word: D::Vector, codes: D::Vector) -> D::Vector = D::multiply_add(sum, word, codes);
        fn total(sum: D::Vector) -> D::Vector = D::total(sum);
    }
}

/// FP4 codes times 8-bit activations. Their values are whole numbers of halves, which `D` sums as bytes without loss.
pub struct Fp4Bytes<D>(PhantomData<D>);

impl<D: Dot<Vector: Shuffles, Codes = Int8>> Fp4Bytes<D> {
    /// For each code, repeated to fill the widest vector.
    const BYTES: [u8; 64] = {
        let (mut bytes, mut at) = ([0; 64], 0);
        while at < bytes.len() {
            bytes[at] = ((FP4[at % FP4.len()] / Self::UNIT) as i32 + Self::OFFSET) as u8;
            at += 1;
        }
        bytes
    };
}

impl<D: Dot<Vector: Shuffles, Codes = Int8>> Dot for Fp4Bytes<D> {
    type Vector = D::Vector;
    type Codes = Fp4;
    const DEPTH: usize = D::DEPTH;
    const TILE_ROWS: usize = D::TILE_ROWS;
    const WIDE_SUMS: bool = D::WIDE_SUMS;
    const UNROLLS: bool = D::UNROLLS;
    const UNIT: f32 = 0.5;
    const OFFSET: i32 = 12;

    #[inline(always)]
    unsafe fn vectorize<T>(body: impl FnOnce() -> T) -> T {
        D::vectorize(body)
    }

    methods! {
        fn load(step: Step) -> [D::Vector; 2] = {
            let table = const { &Self::BYTES }.as_ptr().cast::<D::Vector>().read_unaligned();
            let [low, high] = D::Vector::load(step.codes.cast()).nibbles();
            [table.shuffle_bytes(low), table.shuffle_bytes(high)]
        };
        fn multiply_add(sum: D::Vector, word: D::Vector, codes: D::Vector) -> D::Vector = D::multiply_add(sum, word, codes);
        fn total(sum: D::Vector) -> D::Vector = D::total(sum);
    }
}
