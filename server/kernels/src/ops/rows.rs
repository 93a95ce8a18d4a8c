//! Adding and picking rows.

use super::{Matrix, row_by_row};
use crate::arithmetic::Arithmetic;
use crate::vector::Vector;

#[repr(C)]
pub struct Add {
    x: Matrix,
    y: Matrix,
    out: Matrix,
}

impl Add {
    #[inline(always)]
    pub(super) unsafe fn row<A: Arithmetic>(&self, row: usize) {
        let (x, y, out) = (self.x.start(row), self.y.start(row), self.out.start(row));
        for at in (0..self.out.width).step_by(A::Vector::LANES) {
            A::Vector::load(x.add(at)).add(A::Vector::load(y.add(at))).store(out.add(at));
        }
    }
}
row_by_row!(Add, out);

#[repr(C)]
pub struct Gather {
    x: Matrix,
    /// `[out.rows]` rows of `x`.
    index: *const u32,
    out: Matrix,
}

impl Gather {
    #[inline(always)]
    unsafe fn row<A: Arithmetic>(&self, row: usize) {
        let (x, out) = (self.x.start(*self.index.add(row) as usize), self.out.start(row));
        for at in (0..self.out.width).step_by(A::Vector::LANES) {
            A::Vector::load(x.add(at)).store(out.add(at));
        }
    }
}
row_by_row!(Gather, out);
