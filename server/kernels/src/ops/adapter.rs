//! Each row's adapter's change to a product.
//!
//! Ranks are far narrower than a panel, and padding them would double the bytes that a step reads. So this
//! has layouts of its own: dot products into the rank, and sums of scaled rows out of it.

use std::slice;

use super::{Kernel, Matrix};
use crate::arithmetic::{ALIGN, Arithmetic, Stored, padded};
use crate::pool::Worker;
use crate::vector::{Vector, prefetch};

/// Ranks that are taken together; also the rows that are.
const BLOCK: usize = 4;
const AHEAD_BYTES: usize = 2048;

/// For `width` outputs from `column` on: `out = keep * out + x * down' * up + shift`.
#[repr(C)]
struct Piece {
    /// `[rank / BLOCK][padded(inputs) / ALIGN][BLOCK][ALIGN]`
    down: *const u8,
    /// `[padded(width) / ALIGN][rank][ALIGN]`; or null, if `down` leads straight to the outputs.
    up: *const u8,
    /// `[width]` each, or null.
    keep: *const f32,
    shift: *const f32,
    /// A multiple of `BLOCK`.
    rank: usize,
    column: usize,
    width: usize,
}

/// What an adapter holds at a product's site. The pieces' outputs do not overlap.
#[repr(C)]
struct Pieces {
    pieces: *const Piece,
    count: usize,
}

/// Changes `out`, the product of `x`, in place. A task is one piece for one run of rows.
#[repr(C)]
pub struct Adapt {
    x: Matrix,
    site: usize,
    out: Matrix,
}

impl Adapt {
    unsafe fn runs(&self) -> &[[u32; 2]] {
        let rows = &*self.x.rows;
        if rows.run_count == 0 { &[] } else { slice::from_raw_parts(rows.runs, rows.run_count) }
    }

    unsafe fn pieces(&self, row: u32) -> &[Piece] {
        let found = self.x.change::<Pieces>(row as usize, self.site);
        found.map_or(&[], |found| slice::from_raw_parts(found.pieces, found.count))
    }

    #[inline(always)]
    unsafe fn apply<A: Arithmetic, const ROWS: usize>(&self, piece: &Piece, first: usize, worker: &mut Worker) {
        let (depth, width) = (padded(self.x.width), padded(piece.width));
        let [inputs, ranked, widened] = worker.scratch([ROWS * depth, ROWS * piece.rank, ROWS * width]);
        for (row, input) in inputs.chunks_exact_mut(depth).enumerate() {
            input[..self.x.width].copy_from_slice(self.x.row(first + row));
            input[self.x.width..].fill(0.0);
        }
        narrow::<A, ROWS>(piece, inputs, ranked);
        let (changes, stride) = if piece.up.is_null() {
            (ranked, piece.rank)
        } else {
            widen::<A, ROWS>(piece, ranked, widened);
            (widened, width)
        };
        for row in 0..ROWS {
            let out = slice::from_raw_parts_mut(self.out.start(first + row).add(piece.column), piece.width);
            if !piece.keep.is_null() {
                out.iter_mut().zip(slice::from_raw_parts(piece.keep, piece.width)).for_each(|(out, keep)| *out *= keep);
            }
            add(out, &changes[row * stride..]);
            if !piece.shift.is_null() {
                add(out, slice::from_raw_parts(piece.shift, piece.width));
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
unsafe fn narrow<A: Arithmetic, const ROWS: usize>(piece: &Piece, inputs: &[f32], out: &mut [f32]) {
    let depth = inputs.len() / ROWS;
    for rank in (0..piece.rank).step_by(BLOCK) {
        let block = piece.down.cast::<A::Stored>().add(rank * depth);
        let mut sums = [[A::Vector::splat(0.0); BLOCK]; ROWS];
        for line in (0..depth).step_by(ALIGN) {
            for lane in (0..ALIGN).step_by(A::Vector::LANES) {
                for index in 0..BLOCK {
                    let from = block.add(line * BLOCK + index * ALIGN + lane);
                    if (lane * size_of::<A::Stored>()).is_multiple_of(64) {
                        prefetch(from.cast::<u8>().wrapping_add(AHEAD_BYTES));
                    }
                    let weights: A::Vector = Stored::load(from);
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let x = A::Vector::load(inputs.as_ptr().add(row * depth + line + lane));
                        sums[index] = x.mul_add(weights, sums[index]);
                    }
                }
            }
        }
        for (row, sums) in sums.iter().enumerate() {
            for (index, sum) in sums.iter().enumerate() {
                out[row * piece.rank + rank + index] = sum.lane_sum();
            }
        }
    }
}

/// `[ROWS, padded(width)]`: `ranked` times `up`.
#[inline(always)]
unsafe fn widen<A: Arithmetic, const ROWS: usize>(piece: &Piece, ranked: &[f32], out: &mut [f32]) {
    let (width, lanes) = (out.len() / ROWS, A::Vector::LANES);
    for column in (0..width).step_by(2 * lanes) {
        let block = piece.up.cast::<A::Stored>().add(column / ALIGN * ALIGN * piece.rank + column % ALIGN);
        let mut sums = [[A::Vector::splat(0.0); 2]; ROWS];
        for rank in 0..piece.rank {
            let from = block.add(rank * ALIGN);
            prefetch(from.cast::<u8>().wrapping_add(AHEAD_BYTES));
            let (low, high): (A::Vector, A::Vector) = (Stored::load(from), Stored::load(from.add(lanes)));
            for (row, sums) in sums.iter_mut().enumerate() {
                let x = A::Vector::splat(*ranked.get_unchecked(row * piece.rank + rank));
                *sums = [x.mul_add(low, sums[0]), x.mul_add(high, sums[1])];
            }
        }
        for (row, [low, high]) in sums.iter().enumerate() {
            low.store(out.as_mut_ptr().add(row * width + column));
            high.store(out.as_mut_ptr().add(row * width + column + lanes));
        }
    }
}

impl Kernel for Adapt {
    unsafe fn tasks(&self) -> usize {
        self.runs().len() * self.runs().iter().map(|&[first, _]| self.pieces(first).len()).max().unwrap_or(0)
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, task: usize, worker: &mut Worker) {
        // Run by run, so that a worker reads each adapter's pieces in the order in which they lie.
        let most = self.tasks() / self.runs().len();
        let [first, count] = self.runs()[task / most];
        let Some(piece) = self.pieces(first).get(task % most) else { return };
        let (mut row, end) = (first as usize, (first + count) as usize);
        while row + BLOCK <= end {
            self.apply::<A, BLOCK>(piece, row, worker);
            row += BLOCK;
        }
        for row in row..end {
            self.apply::<A, 1>(piece, row, worker);
        }
    }
}
