//! Scales for attention in 16-bit integers, chosen so that no sum can leave an `i32`.
//!
//! Each query, key and value has its own scale, and so have one query's attention weights for one block of keys.
//! That keeps more of a key or a value than the eight bits of a `bf16`.

use crate::vector::{Vector, absmax};

const MAX_NORM: f32 = i16::MAX as f32;
/// The largest of a value's numbers. The rest of the 31 bits is for the sum of the weights.
const MAX_VALUE: i32 = (1 << 13) - 1;

/// Gives a query or a key the L2 norm `MAX_NORM`, and returns its scale. No dot product exceeds the norms' product.
#[inline(always)]
pub unsafe fn scale_by_norm<V: Vector>(values: &mut [f32]) -> f32 {
    divide(values, norm::<V>(values) / MAX_NORM)
}

/// The L2 norm.
#[inline(always)]
pub unsafe fn norm<V: Vector>(values: &[f32]) -> f32 {
    let vectors = values.chunks_exact(V::LANES);
    let (mut squares, rest) = (V::splat(0.0), vectors.remainder().iter().map(|value| value * value).sum::<f32>());
    for lanes in vectors {
        squares = V::load(lanes.as_ptr()).mul_add(V::load(lanes.as_ptr()), squares);
    }
    (squares.lane_sum() + rest).sqrt()
}

/// Brings a value within `MAX_VALUE`, and returns its scale. That is finite, since a stale one is multiplied by zero.
#[inline(always)]
pub fn scale_by_absmax(values: &mut [f32]) -> f32 {
    divide(values, absmax(values).min(f32::MAX) / MAX_VALUE as f32)
}

/// Scales a key whose numbers are also values to within both bounds, and returns its scale.
#[inline(always)]
pub unsafe fn scale_latent<V: Vector>(values: &mut [f32]) -> f32 {
    let scale = scale_by_norm::<V>(values);
    if absmax(values) > MAX_VALUE as f32 { scale * scale_by_absmax(values) } else { scale }
}

/// The scale for up to `count` weights. Rounding adds less than `count` to their sum.
#[inline(always)]
pub fn weights_scale(largest: f32, sum: f32, count: usize) -> f32 {
    (largest * MAX_NORM.recip()).max(sum * ((i32::MAX / MAX_VALUE - count as i32) as f32).recip())
}

/// Zero for a scale too small to divide by.
#[inline(always)]
pub fn inverse(scale: f32) -> f32 {
    if scale >= f32::MIN_POSITIVE { scale.recip() } else { 0.0 }
}

#[inline(always)]
fn divide(values: &mut [f32], scale: f32) -> f32 {
    let inverse = inverse(scale);
    for value in values {
        *value *= inverse;
    }
    scale
}
