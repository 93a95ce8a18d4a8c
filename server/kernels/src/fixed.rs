//! Scales for attention in 16-bit integers, chosen so that no sum can leave an `i32`.
//!
//! Each query, key and value has its own *unit*, which is what a 1 stands for, and so have one query's weights for one
//! block of keys. That keeps more of a key or a value than the eight bits of a `bf16`.

use crate::vector::{Vector, magnitude};

const WORD: f32 = i16::MAX as f32;
/// The largest of a value's numbers. The rest of the 31 bits is for the sum of the weights.
const VALUE: i32 = (1 << 13) - 1;

/// Gives a query or a key the length `WORD`, and returns its unit. No product of two exceeds that of their lengths.
#[inline(always)]
pub unsafe fn fit_length<V: Vector>(values: &mut [f32]) -> f32 {
    let vectors = values.chunks_exact(V::LANES);
    let (mut squares, rest) = (V::splat(0.0), vectors.remainder().iter().map(|value| value * value).sum::<f32>());
    for lanes in vectors {
        squares = V::load(lanes.as_ptr()).mul_add(V::load(lanes.as_ptr()), squares);
    }
    divide(values, (squares.lane_sum() + rest).sqrt() / WORD)
}

/// Brings a value within `VALUE`, and returns its unit. That is finite, since a stale one is multiplied by zero.
#[inline(always)]
pub fn fit_value(values: &mut [f32]) -> f32 {
    divide(values, magnitude(values).min(f32::MAX) / VALUE as f32)
}

/// The unit for up to `count` weights. Rounding adds less than `count` to their sum.
#[inline(always)]
pub fn weights_unit(largest: f32, sum: f32, count: usize) -> f32 {
    (largest * WORD.recip()).max(sum * ((i32::MAX / VALUE - count as i32) as f32).recip())
}

/// Zero for a unit too small to divide by.
#[inline(always)]
pub fn inverse(unit: f32) -> f32 {
    if unit >= f32::MIN_POSITIVE { unit.recip() } else { 0.0 }
}

#[inline(always)]
fn divide(values: &mut [f32], unit: f32) -> f32 {
    let inverse = inverse(unit);
    for value in values {
        *value *= inverse;
    }
    unit
}
