//! Adding, scaling and gathering.

use std::slice;

use super::{Matrix, RowKernel};
use crate::arithmetic::Arithmetic;
use crate::ffi::c_struct;
use crate::pool::Worker;
use crate::vector::Vector;

c_struct! {
    pub struct Add {
        x: Matrix,
        y: Matrix,
        out: Matrix,
    }
}

impl RowKernel for Add {
    #[inline(always)]
    unsafe fn row<A: Arithmetic>(&self, row: usize, _: &mut Worker) {
        let (x, y, out) = (self.x.start(row), self.y.start(row), self.out.start(row));
        for at in (0..self.out.width).step_by(A::Vector::LANES) {
            A::Vector::load(x.add(at)).add(A::Vector::load(y.add(at))).store(out.add(at));
        }
    }
}

c_struct! {
    pub struct Gather {
        x: Matrix,
        /// `[out.rows]` rows of `x`.
        index: *const u32,
        out: Matrix,
    }
}

impl RowKernel for Gather {
    #[inline(always)]
    unsafe fn row<A: Arithmetic>(&self, row: usize, _: &mut Worker) {
        let (x, out) = (self.x.start(*self.index.add(row) as usize), self.out.start(row));
        for at in (0..self.out.width).step_by(A::Vector::LANES) {
            A::Vector::load(x.add(at)).store(out.add(at));
        }
    }
}

c_struct! {
    /// `out = keep * x + scale * y` in the rows that have `flag`, and `x` in the others, whose `y` may be anything.
    pub struct MaskedAxpby {
        x: Matrix,
        y: Matrix,
        /// `[out.rows]`
        flags: *const u8,
        flag: u8,
        keep: f32,
        scale: f32,
        out: Matrix,
    }
}

impl RowKernel for MaskedAxpby {
    #[inline(always)]
    unsafe fn row<A: Arithmetic>(&self, row: usize, _: &mut Worker) {
        let (x, y, out) = (self.x.start(row), self.y.start(row), self.out.start(row));
        let (keep, scale) = (A::Vector::splat(self.keep), A::Vector::splat(self.scale));
        let flagged = *self.flags.add(row) & self.flag != 0;
        for at in (0..self.out.width).step_by(A::Vector::LANES) {
            let x = A::Vector::load(x.add(at));
            if flagged { A::Vector::load(y.add(at)).mul_add(scale, x.mul(keep)) } else { x }.store(out.add(at));
        }
    }
}

c_struct! {
    pub struct Scale {
        x: Matrix,
        factor: f32,
        out: Matrix,
    }
}

impl RowKernel for Scale {
    #[inline(always)]
    unsafe fn row<A: Arithmetic>(&self, row: usize, _: &mut Worker) {
        let (x, out, factor) = (self.x.start(row), self.out.start(row), A::Vector::splat(self.factor));
        for at in (0..self.out.width).step_by(A::Vector::LANES) {
            A::Vector::load(x.add(at)).mul(factor).store(out.add(at));
        }
    }
}

c_struct! {
    /// Copies runs of `x`'s columns to `out`, side by side from column `first` on.
    pub struct CopyColumns {
        x: Matrix,
        /// `[run_count]` pairs of a first column and a length.
        runs: *const [u32; 2],
        run_count: usize,
        first: usize,
        out: Matrix,
    }
}

impl RowKernel for CopyColumns {
    #[inline(always)]
    unsafe fn row<A: Arithmetic>(&self, row: usize, _: &mut Worker) {
        let (x, mut out) = (self.x.start(row), self.out.start(row).add(self.first));
        for &[column, length] in slice::from_raw_parts(self.runs, self.run_count) {
            match length {
                // Without a call, for rotary pairs that are taken apart.
                1 => *out = *x.add(column as usize),
                _ => out.copy_from_nonoverlapping(x.add(column as usize), length as usize),
            }
            out = out.add(length as usize);
        }
    }
}
