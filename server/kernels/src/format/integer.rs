//! Sums of integer codes times rounded activations, on x86 without VNNI.

use std::marker::PhantomData;

use super::dot::{Dot, Int4, Int8, Step};
use crate::vector::{Integers, absmax, methods};

/// Two `i16`, by which `dot_i16` adds neighbours up.
const ONES: f32 = f32::from_bits(0x0001_0001);

/// 8-bit codes times 8-bit activations.
pub struct Bytes<V>(PhantomData<V>);

impl<V: Integers> Dot for Bytes<V> {
    type Vector = V;
    type Codes = Int8;
    const DEPTH: usize = 4;
    // One register holds the ones.
    const RESERVED_ROWS: usize = 1;
    const WIDE_SUMS: bool = true;

    /// `dot_u8` saturates above 255 * 128, so no two neighbours may add up to more than 128.
    #[inline(always)]
    fn range(block: &[f32]) -> f32 {
        let sums = block.as_chunks().0.iter().map(|[even, odd]| (even + odd).abs().to_bits());
        absmax(&[absmax(block), f32::from_bits(sums.fold(0, u32::max)) * (127.0 / 128.0)])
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
