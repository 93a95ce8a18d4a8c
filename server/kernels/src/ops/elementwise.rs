//! Adding and gathering rows.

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
