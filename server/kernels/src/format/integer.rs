//! Sums of integer codes times rounded activations.

use std::marker::PhantomData;

use super::dot::{Dot, FP4, Fp4, Int, Int4, Int8, Step};
use crate::arithmetic::ALIGN;
use crate::vector::{Integers, Vector, absmax, methods};

/// Two `i16`, by which `dot_i16` adds neighbours up.
const ONES: f32 = f32::from_bits(0x0001_0001);

/// 8-bit codes times 8-bit activations.
pub struct Bytes<V>(PhantomData<V>);

impl<V: Integers> Dot for Bytes<V> {
    type Vector = V;
    type Codes = Int8;
    const DEPTH: usize = 4;
    // One register holds the ones.
    const TILE_ROWS: usize = V::TILE_ROWS - 1;
    const WIDE_SUMS: bool = true;

    /// `dot_u8` saturates above 255 * 128, so no two neighbours may add up to more than 128.
    #[inline(always)]
    fn range(block: &[f32]) -> f32 {
        let sums: [f32; ALIGN / 2] = std::array::from_fn(|pair| block[2 * pair] + block[2 * pair + 1]);
        absmax(&[absmax(block), absmax(&sums) * (127.0 / 128.0)])
    }

    methods! {
        fn load(step: Step) -> [V; 2] = [V::load(step.codes.cast()), V::load(step.codes.cast::<f32>().add(V::LANES))];
        fn multiply_add(sum: V, word: V, codes: V) -> V = sum.add_i32(codes.dot_u8(word).dot_i16(V::splat(ONES))).opaque();
        fn total(sum: V) -> V = sum.to_float();
    }
}

/// 4-bit codes times 8-bit activations. Half a block sums to at most 16 * 15 * 127, which an `i16` holds.
pub struct Nibbles<V>(PhantomData<V>);

impl<V: Integers> Dot for Nibbles<V> {
    type Vector = V;
    type Codes = Int4;
    const DEPTH: usize = 4;

    methods! {
        fn load(step: Step) -> [V; 2] = V::load(step.codes.cast()).nibbles();
        fn multiply_add(sum: V, word: V, codes: V) -> V = sum.add_i16(codes.dot_u8(word)).opaque();
        fn total(sum: V) -> V = sum.dot_i16(V::splat(ONES)).to_float();
    }
}

/// Codes of five or six bits times 8-bit activations. `D` sums them as bytes, which are too small to saturate.
pub struct IntBytes<D, const BITS: usize>(PhantomData<D>);

impl<D: Dot<Codes = Int8>, const BITS: usize> Dot for IntBytes<D, BITS> {
    type Vector = D::Vector;
    type Codes = Int<BITS>;
    const DEPTH: usize = D::DEPTH;
    const TILE_ROWS: usize = D::TILE_ROWS;
    const WIDE_SUMS: bool = D::WIDE_SUMS;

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

impl<D: Dot<Vector: Integers, Codes = Int8>> Fp4Bytes<D> {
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

impl<D: Dot<Vector: Integers, Codes = Int8>> Dot for Fp4Bytes<D> {
    type Vector = D::Vector;
    type Codes = Fp4;
    const DEPTH: usize = D::DEPTH;
    const TILE_ROWS: usize = D::TILE_ROWS;
    const WIDE_SUMS: bool = D::WIDE_SUMS;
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
