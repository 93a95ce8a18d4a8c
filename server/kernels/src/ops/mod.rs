//! The operations, and how a list of them runs on the pool.

mod activation;
mod adapter;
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
    adapter::Adapt,
    rows::Gather,
    rows::Blend,
    norm::Norm,
    activation::Activate,
    rope::Turns,
    cache::CacheWrite,
    attention::Attend,
    attention::CrossAttend,
    sample::Sample
);

/// The rows of one step, which its matrices share.
#[repr(C)]
pub struct Rows {
    count: usize,
    /// `[count]`. A row's adapter is null, or holds for each *site* null or what the operation there takes.
    adapters: *const *const *const u8,
    /// `[run_count]` pairs of a first row and a length: the rows that have an adapter, each run with the same one.
    runs: *const [u32; 2],
    run_count: usize,
}

/// `[rows.count, padded(width)]` values, and `ALIGN` more that may be read. The padding holds anything.
#[repr(C)]
pub struct Matrix {
    data: *mut f32,
    rows: *const Rows,
    width: usize,
}

/// Values that make a task worth handing to another core.
const VALUES_PER_TASK: usize = 8192;

impl Matrix {
    #[inline(always)]
    unsafe fn count(&self) -> usize {
        (*self.rows).count
    }

    /// What the adapter of `row`, if it has one, changes at `site`.
    #[inline(always)]
    unsafe fn change<'a, T>(&self, row: usize, site: usize) -> Option<&'a T> {
        let rows = &*self.rows;
        let adapter = if rows.run_count > 0 { *rows.adapters.add(row) } else { return None };
        if adapter.is_null() { None } else { (*adapter.add(site)).cast::<T>().as_ref() }
    }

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
        self.count().div_ceil(VALUES_PER_TASK.div_ceil(self.width))
    }

    unsafe fn rows_of(&self, task: usize) -> Range<usize> {
        let rows = VALUES_PER_TASK.div_ceil(self.width);
        task * rows..self.count().min((task + 1) * rows)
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
