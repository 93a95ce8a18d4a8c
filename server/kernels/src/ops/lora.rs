//! Multi-LoRA: adds each row's own adapter's update to a linear layer's output.
//!
//! Ranks are far narrower than a panel, and padding them would double the bytes that a step reads. So this
//! has layouts of its own: dot products to shrink into the rank, and sums of scaled rows to expand out of it.

use std::slice;

use super::{Kernel, Matrix};
use crate::arithmetic::{ALIGN, Arithmetic, Float, padded};
use crate::ffi::c_struct;
use crate::pool::Worker;
use crate::vector::{Vector, prefetch};

/// Ranks that are taken together; also the rows that are.
pub const RANK_BLOCK: usize = 4;
const PREFETCH_BYTES: usize = 2048;

c_struct! {
    /// For `width` outputs from `column` on: `out = keep * out + x * down' * up + shift`.
    pub struct LoraSlice {
        /// `[rank / RANK_BLOCK][padded(inputs) / ALIGN][RANK_BLOCK][ALIGN]`
        down: *const u8,
        /// `[padded(width) / ALIGN][rank][ALIGN]`; or null, if `down` leads straight to the outputs.
        up: *const u8,
        /// `[width]` each, or null.
        keep: *const f32,
        shift: *const f32,
        /// A multiple of `RANK_BLOCK`.
        rank: usize,
        column: usize,
        width: usize,
    }
}

c_struct! {
    /// What an adapter holds for a linear layer. The slices' outputs do not overlap.
    pub struct LoraSlices {
        slices: *const LoraSlice,
        count: usize,
    }
}

c_struct! {
    /// Updates `out`, the base layer's output for `x`, in place. A task is one slice for one run of rows.
    pub struct Lora {
        x: Matrix,
        module: usize,
        out: Matrix,
    }
}

impl Lora {
    unsafe fn runs(&self) -> &[[u32; 2]] {
        let rows = &*self.x.rows;
        if rows.run_count == 0 { &[] } else { slice::from_raw_parts(rows.runs, rows.run_count) }
    }

    unsafe fn slices(&self, row: u32) -> &[LoraSlice] {
        let found = self.x.adapter_weights::<LoraSlices>(row as usize, self.module);
        found.map_or(&[], |found| found.all())
    }

    #[inline(always)]
    unsafe fn apply<A: Arithmetic<Stored: Float>, const ROWS: usize>(
        &self,
        part: &LoraSlice,
        first: usize,
        worker: &mut Worker,
    ) {
        part.apply::<A, ROWS>(std::array::from_fn(|row| self.x.row(first + row)), &self.out, first, worker);
    }
}

impl LoraSlices {
    #[inline(always)]
    pub unsafe fn all(&self) -> &[LoraSlice] {
        slice::from_raw_parts(self.slices, self.count)
    }
}

impl LoraSlice {
    /// Updates the rows of `out` from `first` on, whose inputs are `x`.
    #[inline(always)]
    pub unsafe fn apply<A: Arithmetic<Stored: Float>, const ROWS: usize>(
        &self,
        x: [&[f32]; ROWS],
        out: &Matrix,
        first: usize,
        worker: &mut Worker,
    ) {
        let (depth, width) = (padded(x[0].len()), padded(self.width));
        let [inputs, low_rank, expanded] = worker.scratch([ROWS * depth, ROWS * self.rank, ROWS * width]);
        for (input, x) in inputs.chunks_exact_mut(depth).zip(x) {
            input[..x.len()].copy_from_slice(x);
            input[x.len()..].fill(0.0);
        }
        shrink::<A, ROWS>(self, inputs, low_rank);
        let (deltas, stride) = if self.up.is_null() {
            (low_rank, self.rank)
        } else {
            expand::<A, ROWS>(self, low_rank, expanded);
            (expanded, width)
        };
        for row in 0..ROWS {
            let out = slice::from_raw_parts_mut(out.start(first + row).add(self.column), self.width);
            if !self.keep.is_null() {
                out.iter_mut().zip(slice::from_raw_parts(self.keep, self.width)).for_each(|(out, keep)| *out *= keep);
            }
            add(out, &deltas[row * stride..]);
            if !self.shift.is_null() {
                add(out, slice::from_raw_parts(self.shift, self.width));
            }
        }
    }
}

#[inline(always)]
fn add(out: &mut [f32], values: &[f32]) {
    for (out, value) in out.iter_mut().zip(values) {
        *out += value;
    }
}

/// `[ROWS, rank]` dot products of `inputs` with `down`.
#[inline(always)]
unsafe fn shrink<A: Arithmetic<Stored: Float>, const ROWS: usize>(part: &LoraSlice, inputs: &[f32], out: &mut [f32]) {
    let depth = inputs.len() / ROWS;
    for rank in (0..part.rank).step_by(RANK_BLOCK) {
        let block = part.down.cast::<A::Stored>().add(rank * depth);
        let mut sums = [[A::Vector::splat(0.0); RANK_BLOCK]; ROWS];
        for line in (0..depth).step_by(ALIGN) {
            for lane in (0..ALIGN).step_by(A::Vector::LANES) {
                for index in 0..RANK_BLOCK {
                    let from = block.add(line * RANK_BLOCK + index * ALIGN + lane);
                    if (lane * size_of::<A::Stored>()).is_multiple_of(64) {
                        prefetch(from.cast::<u8>().wrapping_add(PREFETCH_BYTES));
                    }
                    let weights: A::Vector = Float::load(from);
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let x = A::Vector::load(inputs.as_ptr().add(row * depth + line + lane));
                        sums[index] = x.mul_add(weights, sums[index]);
                    }
                }
            }
        }
        for (row, sums) in sums.iter().enumerate() {
            for (index, sum) in sums.iter().enumerate() {
                out[row * part.rank + rank + index] = sum.lane_sum();
            }
        }
    }
}

/// `[ROWS, padded(width)]`: `low_rank` times `up`.
#[inline(always)]
unsafe fn expand<A: Arithmetic<Stored: Float>, const ROWS: usize>(part: &LoraSlice, low_rank: &[f32], out: &mut [f32]) {
    let (width, lanes) = (out.len() / ROWS, A::Vector::LANES);
    for column in (0..width).step_by(2 * lanes) {
        let block = part.up.cast::<A::Stored>().add(column / ALIGN * ALIGN * part.rank + column % ALIGN);
        let mut sums = [[A::Vector::splat(0.0); 2]; ROWS];
        for rank in 0..part.rank {
            let from = block.add(rank * ALIGN);
            prefetch(from.cast::<u8>().wrapping_add(PREFETCH_BYTES));
            let (low, high): (A::Vector, A::Vector) = (Float::load(from), Float::load(from.add(lanes)));
            for (row, sums) in sums.iter_mut().enumerate() {
                let x = A::Vector::splat(*low_rank.get_unchecked(row * part.rank + rank));
                *sums = [x.mul_add(low, sums[0]), x.mul_add(high, sums[1])];
            }
        }
        for (row, [low, high]) in sums.iter().enumerate() {
            low.store(out.as_mut_ptr().add(row * width + column));
            high.store(out.as_mut_ptr().add(row * width + column + lanes));
        }
    }
}

impl Kernel for Lora {
    unsafe fn tasks(&self) -> usize {
        self.runs().len() * self.runs().iter().map(|&[first, _]| self.slices(first).len()).max().unwrap_or(0)
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic<Stored: Float>>(&self, task: usize, worker: &mut Worker) {
        // Run by run, so that a worker reads each adapter's slices in the order in which they lie.
        let most = self.tasks() / self.runs().len();
        let [first, count] = self.runs()[task / most];
        let Some(part) = self.slices(first).get(task % most) else { return };
        let (mut row, end) = (first as usize, (first + count) as usize);
        while row + RANK_BLOCK <= end {
            self.apply::<A, RANK_BLOCK>(part, row, worker);
            row += RANK_BLOCK;
        }
        for row in row..end {
            self.apply::<A, 1>(part, row, worker);
        }
    }
}
