//! A causal convolution of each channel with its own last few values.

use std::ptr::copy_nonoverlapping;

use super::{Kernel, Matrix, state::States};
use crate::arithmetic::{Arithmetic, padded};
use crate::ffi::c_struct;
use crate::pool::Worker;
use crate::vector::{Vector, prefetch};

/// Of one task.
const CHANNELS: usize = 512;
/// Tokens by which prefetches run ahead.
const AHEAD: usize = 2;

c_struct! {
    /// The state is the last `taps - 1` inputs, `[taps - 1, padded(out.width)]`.
    pub struct CausalConv {
        x: Matrix,
        /// Of the first channel in `x`.
        column: usize,
        /// `[taps, padded(out.width)]`. The last tap is for the token itself.
        weight: *const f32,
        /// `[padded(out.width)]`
        bias: *const f32,
        taps: usize,
        silu: bool,
        states: States,
        out: Matrix,
    }
}

impl Kernel for CausalConv {
    unsafe fn tasks(&self) -> usize {
        self.states.row_count() * self.out.width.div_ceil(CHANNELS)
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, task: usize, worker: &mut Worker) {
        let (blocks, stride, kept) = (self.out.width.div_ceil(CHANNELS), padded(self.out.width), self.taps - 1);
        let (row, first) = (task / blocks, task % blocks * CHANNELS);
        let (tokens, count) = (self.states.tokens(row), CHANNELS.min(stride - first));

        // The history and the first inputs, in one run. It is a copy, since a save may overwrite the source.
        let [start] = worker.scratch([2 * kept * CHANNELS]);
        let source = self.states.source(row);
        for (index, line) in start.chunks_exact_mut(CHANNELS).take(kept + tokens.len()).enumerate() {
            let from = match index.checked_sub(kept) {
                Some(index) => Some(self.x.start(tokens.start + index).add(self.column + first)),
                None => source.map(|source| source.add(index * stride + first)),
            };
            match from {
                Some(from) => copy_nonoverlapping(from, line.as_mut_ptr(), count),
                None => line.fill(0.0),
            }
        }

        for (index, token) in tokens.enumerate() {
            let (window, step) = match index < kept {
                true => (start.as_mut_ptr().add(index * CHANNELS), CHANNELS),
                false => (self.x.start(token - kept).add(self.column + first), padded(self.x.width)),
            };
            let (weight, out) = (self.weight.add(first), self.out.start(token).add(first));
            let later_input = self.x.start(token).wrapping_add(AHEAD * padded(self.x.width) + self.column + first);
            for at in (0..count).step_by(A::Vector::LANES) {
                let mut sum = A::Vector::load(self.bias.add(first + at));
                for tap in 0..self.taps {
                    let x = A::Vector::load(window.add(tap * step + at));
                    sum = x.mul_add(A::Vector::load(weight.add(tap * stride + at)), sum);
                }
                if self.silu { sum.gated_by(sum) } else { sum }.store(out.add(at));
                // The hardware does not foresee such short runs: the next task's history, or later tokens' rows.
                match source {
                    Some(source) if index == 0 => {
                        (0..kept)
                            .for_each(|tap| prefetch(source.wrapping_add(tap * stride + first + CHANNELS + at).cast()));
                    }
                    _ => {
                        prefetch(later_input.wrapping_add(at).cast());
                        prefetch(out.wrapping_add(AHEAD * stride + at).cast());
                    }
                }
            }
            if let Some(slot) = self.states.save(token) {
                for tap in 0..kept {
                    copy_nonoverlapping(window.add((tap + 1) * step), slot.add(tap * stride + first), count);
                }
            }
        }
    }
}
