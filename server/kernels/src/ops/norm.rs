//! RMS and layer normalization.

use std::slice;

use super::{Matrix, RowKernel};
use crate::arithmetic::Arithmetic;
use crate::ffi::c_struct;
use crate::pool::Worker;
use crate::vector::Vector;

c_struct! {
    pub struct NormWeights {
        /// Both as long as the rows, heads or groups that they apply to.
        pub weight: *const f32,
        bias: *const f32,
        /// The module for which an adapter may have other `NormWeights`.
        module: usize,
        pub eps: f32,
        /// Subtract the mean: layer norm rather than RMS norm.
        centered: bool,
    }
}

impl NormWeights {
    #[inline(always)]
    pub unsafe fn for_row(&self, x: &Matrix, row: usize) -> &Self {
        x.adapter_weights(row, self.module).unwrap_or(self)
    }

    #[inline(always)]
    pub unsafe fn apply<V: Vector>(&self, x: &[f32], out: &mut [f32]) {
        let mean = if self.centered { moments::<V>(x, 0.0).0 } else { 0.0 };
        let scale = (moments::<V>(x, mean).1 + self.eps).sqrt().recip();
        let (weight, bias) = (slice::from_raw_parts(self.weight, x.len()), slice::from_raw_parts(self.bias, x.len()));
        for (((out, x), weight), bias) in out.iter_mut().zip(x).zip(weight).zip(bias) {
            *out = (x - mean) * scale * weight + bias;
        }
    }
}

/// The means of `x - center` and of its square.
#[inline(always)]
unsafe fn moments<V: Vector>(x: &[f32], center: f32) -> (f32, f32) {
    let vectors = x.chunks_exact(V::LANES);
    let tail = vectors.remainder();
    let (mut sums, mut squares) = (V::splat(0.0), V::splat(0.0));
    for lanes in vectors {
        let offset = V::load(lanes.as_ptr()).sub(V::splat(center));
        (sums, squares) = (sums.add(offset), offset.mul_add(offset, squares));
    }
    let (mut sum, mut square) = (sums.lane_sum(), squares.lane_sum());
    for value in tail {
        (sum, square) = (sum + (value - center), square + (value - center) * (value - center));
    }
    (sum / x.len() as f32, square / x.len() as f32)
}

c_struct! {
    pub struct Norm {
        x: Matrix,
        weights: *const NormWeights,
        /// Divides the width. Each group of so many values is normalized by itself.
        group_size: usize,
        out: Matrix,
    }
}

impl RowKernel for Norm {
    #[inline(always)]
    unsafe fn row<A: Arithmetic>(&self, row: usize, _: &mut Worker) {
        let weights = (*self.weights).for_row(&self.x, row);
        for (x, out) in self.x.row(row).chunks(self.group_size).zip(self.out.row_mut(row).chunks_mut(self.group_size)) {
            weights.apply::<A::Vector>(x, out);
        }
    }
}
