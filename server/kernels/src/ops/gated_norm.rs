//! The RMS norm with a SiLU gate that ends a recurrent layer.

use super::{Matrix, RowKernel, norm::NormWeights, recurrence::squares};
use crate::arithmetic::{Arithmetic, padded};
use crate::ffi::c_struct;
use crate::pool::Worker;
use crate::vector::Vector;

c_struct! {
    /// Normalizes each `group_size` values of a row by themselves.
    pub struct GatedNorm {
        x: Matrix,
        gates: Matrix,
        /// Of the first gate.
        column: usize,
        weights: *const NormWeights,
        /// How many weights there are: those of one group, or of all.
        weight_count: usize,
        group_size: usize,
        /// The gate applies before the norm, rather than after it.
        gate_first: bool,
        out: Matrix,
    }
}

impl RowKernel for GatedNorm {
    #[inline(always)]
    unsafe fn row<A: Arithmetic>(&self, row: usize, worker: &mut Worker) {
        let (width, size) = (self.out.width, self.group_size);
        let (x, gates) = (self.x.start(row), self.gates.start(row).add(self.column));
        let [gated] = worker.scratch([padded(width)]);
        for at in (0..width).step_by(A::Vector::LANES) {
            let gate = A::Vector::load(gates.add(at));
            gate.gated_by(gate).mul(A::Vector::load(x.add(at))).store(gated.as_mut_ptr().add(at));
        }
        let norm = (*self.weights).for_row(&self.x, row);
        let (measured, out) = (if self.gate_first { &*gated } else { self.x.row(row) }, self.out.row_mut(row));
        for first in (0..width).step_by(size) {
            let group = first..first + size;
            let scale = (squares::<A::Vector>(&measured[group.clone()]) / size as f32 + norm.eps).sqrt().recip();
            let weights = std::slice::from_raw_parts(norm.weight.add(first % self.weight_count), size);
            for ((out, gated), weight) in out[group.clone()].iter_mut().zip(&gated[group]).zip(weights) {
                *out = gated * scale * weight;
            }
        }
    }
}
