//! Rotary position embeddings.

use super::{Matrix, RowKernel, norm::NormWeights};
use crate::arithmetic::Arithmetic;
use crate::ffi::c_struct;
use crate::pool::Worker;
use crate::vector::Vector;

c_struct! {
    /// Each row of `out` is the cosines, then the sines, of that row of `angles`, times `scale`.
    pub struct CosSin {
        angles: Matrix,
        scale: f32,
        out: Matrix,
    }
}

impl RowKernel for CosSin {
    #[inline(always)]
    unsafe fn row<A: Arithmetic>(&self, row: usize, _: &mut Worker) {
        let (cosines, sines) = self.out.row_mut(row).split_at_mut(self.angles.width);
        for ((angle, cosine), sine) in self.angles.row(row).iter().zip(cosines).zip(sines) {
            let (sin, cos) = angle.sin_cos();
            (*cosine, *sine) = (cos * self.scale, sin * self.scale);
        }
    }
}

/// Writes one query or key head to `out`: normalized, if there is a `norm`, and then rotated by `cos_sin`.
/// Element `i` pairs with `i + cos_sin.len() / 2`; elements past `cos_sin.len()` are not rotated.
#[inline(always)]
pub unsafe fn prepare_head<V: Vector>(head: &[f32], norm: Option<&NormWeights>, cos_sin: &[f32], out: &mut [f32]) {
    match norm {
        Some(norm) => norm.apply::<V>(head, out),
        None => out.copy_from_slice(head),
    }
    let (cosines, sines) = cos_sin.split_at(cos_sin.len() / 2);
    let (firsts, seconds) = out.split_at_mut(cosines.len());
    for (((first, second), cosine), sine) in firsts.iter_mut().zip(seconds).zip(cosines).zip(sines) {
        (*first, *second) = (*first * cosine - *second * sine, *second * cosine + *first * sine);
    }
}
