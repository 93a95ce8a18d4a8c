//! Sums of integer codes times rounded activations.

use std::marker::PhantomData;

use super::dot::{Dot, Int4, Int8};
use crate::vector::{Integers, methods};

/// 8-bit codes times 16-bit activations. Bytes would saturate `dot_u8`, and avoiding that costs as much as this.
pub struct Words<V>(PhantomData<V>);

impl<V: Integers> Dot for Words<V> {
    type Vector = V;
    type Codes = Int8;
    const DEPTH: usize = 2;
    const OFFSET: u8 = 128;

    methods! {
        fn load(step: *const u8) -> [V; 2] = [V::load_i8(step), V::load_i8(step.add(2 * V::LANES))];
        fn multiply_add(sum: V, cell: V, codes: V) -> V = sum.add_i32(codes.dot_i16(cell)).pinned();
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
        fn load(step: *const u8) -> [V; 2] = V::load(step.cast()).nibbles();
        fn multiply_add(sum: V, cell: V, codes: V) -> V = sum.add_i16(codes.dot_u8(cell)).pinned();
        fn total(sum: V) -> V = sum.dot_i16(V::splat(f32::from_bits(0x0001_0001))).to_float();
    }
}
