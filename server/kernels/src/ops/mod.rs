//! The operations, and how a list of them runs on the pool.

mod activation;
mod attention;
mod cache;
mod linear;
mod norm;
mod rope;
mod rows;
mod sample;

use std::ops::Range;
use std::slice;

use crate::arithmetic::{Arithmetic, padded};
use crate::pool::{Pool, Worker};

trait Kernel {
    unsafe fn tasks<A: Arithmetic>(&self) -> usize;
    /// Must be `#[inline(always)]`, to be compiled with the level's instructions.
    unsafe fn run<A: Arithmetic>(&self, task: usize, worker: &mut Worker);
}

macro_rules! operations {
    ($($module:ident::$name:ident),*) => {
        /// In the order of `abi.OPERATIONS`.
        #[repr(C, usize)]
        pub enum Op<'a> {
            $($name(&'a $module::$name)),*
        }

        pub unsafe fn run<A: Arithmetic>(pool: &mut Pool, ops: &[Op]) {
            let tasks = ops.iter().map(|op| match op { $(Op::$name(op) => op.tasks::<A>()),* }).collect();
            pool.run(tasks, &|stage, task, worker| match ops[stage] {
                $(Op::$name(op) => A::enter(#[inline(always)] || op.run::<A>(task, worker))),*
            });
        }
    };
}

operations!(
    linear::Pack,
    linear::Embed,
    linear::Stage,
    linear::Linear,
    rows::Add,
    rows::Gather,
    norm::Norm,
    activation::Activate,
    rope::Turns,
    cache::CacheWrite,
    attention::Attend,
    sample::Sample
);

/// `[*rows, padded(width)]` values, and `ALIGN` more that may be read. The padding holds anything.
#[repr(C)]
pub struct Matrix {
    data: *mut f32,
    rows: *const usize,
    width: usize,
}

/// Values that make a task worth handing to another core.
const VALUES_PER_TASK: usize = 8192;

impl Matrix {
    #[inline(always)]
    unsafe fn start(&self, row: usize) -> *mut f32 {
        self.data.add(row * padded(self.width))
    }

    #[inline(always)]
    unsafe fn row<'a>(&self, row: usize) -> &'a [f32] {
        slice::from_raw_parts(self.start(row), self.width)
    }

    #[inline(always)]
    unsafe fn row_mut<'a>(&self, row: usize) -> &'a mut [f32] {
        slice::from_raw_parts_mut(self.start(row), self.width)
    }

    /// For operations that go row by row.
    unsafe fn tasks(&self) -> usize {
        (*self.rows).div_ceil(VALUES_PER_TASK.div_ceil(self.width))
    }

    unsafe fn rows_of(&self, task: usize) -> Range<usize> {
        let rows = VALUES_PER_TASK.div_ceil(self.width);
        task * rows..(*self.rows).min((task + 1) * rows)
    }
}

/// Implements `Kernel` for an operation with a `row` method, in tasks of a few rows of `$matrix`.
macro_rules! row_by_row {
    ($operation:ty, $matrix:ident) => {
        impl super::Kernel for $operation {
            unsafe fn tasks<A: Arithmetic>(&self) -> usize {
                self.$matrix.tasks()
            }

            #[inline(always)]
            unsafe fn run<A: Arithmetic>(&self, task: usize, _: &mut crate::pool::Worker) {
                for row in self.$matrix.rows_of(task) {
                    self.row::<A>(row);
                }
            }
        }
    };
}
use row_by_row;
