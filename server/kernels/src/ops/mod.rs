//! The operations, and how a list of them runs on the pool.

mod activation;
mod attention;
mod bidirectional;
mod conv;
mod elementwise;
mod gated_norm;
mod grouped;
mod key_split;
mod kv_cache;
mod linear;
mod lora;
mod norm;
mod online_softmax;
mod recurrence;
mod rope;
mod routing;
mod sample;
mod state;

use std::slice;

use crate::arithmetic::{ALIGN, Arithmetic, Float, padded};
use crate::ffi::{Bindings, CType, c_struct, c_types};
use crate::format::{STREAMS, rotated};
use crate::pool::{Pool, Worker};
use crate::vector::prefetch;

pub use kv_cache::head_bytes;

/// An operation that is split into tasks. `A` is the weights' arithmetic.
trait Kernel {
    unsafe fn tasks(&self) -> usize;
    /// Must be `#[inline(always)]`, to be compiled with the level's instructions.
    unsafe fn run<A: Arithmetic<Stored: Float>>(&self, task: usize, worker: &mut Worker);
}

/// The same for an operation on the KV cache, whose arithmetic may be another than the weights'.
trait CacheKernel {
    unsafe fn tasks(&self) -> usize;
    unsafe fn run<A: Arithmetic>(&self, task: usize, worker: &mut Worker);
}

/// An operation in which each row of the result needs that row of the operands alone. It runs in a [`FusedRows`].
trait RowKernel {
    /// Must be `#[inline(always)]` too.
    unsafe fn row<A: Arithmetic>(&self, row: usize, worker: &mut Worker);
}

/// From the operations of each trait, makes the tagged pointers that a caller passes, their dispatch, and
/// their Python side.
macro_rules! operations {
    (
        Kernel: [$($module:ident::$op:ident),* $(,)?],
        CacheKernel: [$($cache_module:ident::$cache_op:ident),* $(,)?],
        RowKernel: [$($row_module:ident::$row_op:ident),* $(,)?],
    ) => {
        /// Two words: a tag, which is the index in Python's `OPERATIONS`, and an address.
        #[repr(C, usize)]
        #[expect(dead_code, reason = "the caller constructs these")]
        pub enum Op {
            $($op(*const $module::$op),)*
            $($cache_op(*const $cache_module::$cache_op),)*
        }

        impl Op {
            pub unsafe fn tasks(&self) -> usize {
                match *self {
                    $(Self::$op(op) => (*op).tasks(),)*
                    $(Self::$cache_op(op) => (*op).tasks(),)*
                }
            }
        }

        /// The same for `ROW_OPERATIONS`.
        #[repr(C, usize)]
        #[expect(dead_code, reason = "the caller constructs these")]
        enum RowOp {
            $($row_op(*const $row_module::$row_op),)*
        }

        impl RowKernel for RowOp {
            #[inline(always)]
            unsafe fn row<A: Arithmetic>(&self, row: usize, worker: &mut Worker) {
                match *self { $(Self::$row_op(op) => (*op).row::<A>(row, worker),)* }
            }
        }

        fn define_operations(bindings: &mut Bindings) {
            $($module::$op::define(bindings);)*
            $($cache_module::$cache_op::define(bindings);)*
            $($row_module::$row_op::define(bindings);)*
            bindings.tags("OPERATIONS", &[$(stringify!($op),)* $(stringify!($cache_op),)*]);
            bindings.tags("ROW_OPERATIONS", &[$(stringify!($row_op),)*]);
        }

        /// `A` is for the weights, and `C` for the cache.
        pub unsafe fn run<A: Arithmetic<Stored: Float>, C: Arithmetic>(pool: &mut Pool, ops: &[Op]) {
            pool.run(ops.iter().map(|op| op.tasks()).collect(), &|stage, task, worker| match ops[stage] {
                $(Op::$op(op) => A::vectorize(#[inline(always)] || (*op).run::<A>(task, worker)),)*
                $(Op::$cache_op(op) => C::vectorize(#[inline(always)] || (*op).run::<C>(task, worker)),)*
            });
        }
    };
}

operations! {
    Kernel: [
        self::FusedRows,
        activation::ActivateAndPack,
        linear::BuildCodebooks,
        linear::PackWeight,
        linear::Linear,
        lora::Lora,
        grouped::SortSlots,
        grouped::PackGrouped,
        grouped::GroupedLinear,
        grouped::GroupedLora,
        sample::Sample,
        conv::CausalConv,
        recurrence::GatedDelta,
        recurrence::SelectiveScan,
        bidirectional::BidirectionalAttention,
    ],
    CacheKernel: [
        kv_cache::WriteKV,
        attention::Attention,
        attention::CrossAttention,
        key_split::FoldAttention,
    ],
    RowKernel: [
        linear::Embed,
        linear::PackInput,
        elementwise::Add,
        elementwise::Gather,
        elementwise::MaskedAxpby,
        elementwise::Scale,
        elementwise::CopyColumns,
        norm::Norm,
        activation::Activate,
        rope::CosSin,
        routing::Route,
        routing::Combine,
        grouped::JoinSlots,
        gated_norm::GatedNorm,
    ],
}

c_types! {
    Op => "ctypes.c_size_t * 2" as "Any",
    RowOp => "ctypes.c_size_t * 2" as "Any",
}

/// The operations, the sizes that their callers need, and what is reached only through an adapter's untyped pointers.
pub fn define(bindings: &mut Bindings) {
    bindings.constants(&[
        ("ALIGN", ALIGN),
        ("BLOCK_KEYS", online_softmax::BLOCK_KEYS),
        ("PAGE_TOKENS", kv_cache::PAGE_TOKENS),
        ("RANK_BLOCK", lora::RANK_BLOCK),
        ("ROTATED_GROUP", rotated::GROUP),
        ("STREAMS", STREAMS),
    ]);
    define_operations(bindings);
    lora::LoraSlices::define(bindings);
}

c_struct! {
    /// Takes each row through several operations while it is in the cache, with no barrier between them.
    pub struct FusedRows {
        ops: *const RowOp,
        count: usize,
        rows: *const Rows,
        rows_per_task: usize,
    }
}

impl Kernel for FusedRows {
    unsafe fn tasks(&self) -> usize {
        (*self.rows).count.div_ceil(self.rows_per_task)
    }

    #[inline(always)]
    unsafe fn run<A: Arithmetic>(&self, task: usize, worker: &mut Worker) {
        for row in task * self.rows_per_task..(*self.rows).count.min((task + 1) * self.rows_per_task) {
            for op in slice::from_raw_parts(self.ops, self.count) {
                op.row::<A>(row, worker);
            }
        }
    }
}

c_struct! {
    /// The rows of one step, which its matrices share.
    pub struct Rows {
        count: usize,
        /// `[count]`. A row's adapter is null, or an array with a pointer for each module of the model: to the
        /// adapter's weights for it, or null.
        adapters: *const *const *const u8,
        /// `[run_count]` pairs of a first row and a length: the rows that have an adapter, each run with the same one.
        runs: *const [u32; 2],
        run_count: usize,
    }
}

impl Rows {
    /// The weights that the adapter of `row`, if it has one, has for `module`.
    #[inline(always)]
    unsafe fn adapter_weights<'a, T>(&self, row: usize, module: usize) -> Option<&'a T> {
        let adapter = if self.run_count > 0 { *self.adapters.add(row) } else { return None };
        if adapter.is_null() { None } else { (*adapter.add(module)).cast::<T>().as_ref() }
    }
}

c_struct! {
    /// `[rows.count, padded(width)]` values, and `ALIGN` more that may be read. The padding holds anything.
    pub struct Matrix {
        data: *mut f32,
        /// Null if the rows are the slots of a grouped matmul.
        rows: *const Rows,
        width: usize,
    }
}

impl Matrix {
    #[inline(always)]
    unsafe fn count(&self) -> usize {
        (*self.rows).count
    }

    #[inline(always)]
    unsafe fn adapter_weights<'a, T>(&self, row: usize, module: usize) -> Option<&'a T> {
        (*self.rows).adapter_weights(row, module)
    }

    #[inline(always)]
    unsafe fn start(&self, row: usize) -> *mut f32 {
        self.data.add(row * padded(self.width))
    }

    /// Prefetches a row, which need not exist.
    #[inline(always)]
    fn fetch(&self, row: usize) {
        let start = self.data.wrapping_add(row * padded(self.width));
        (0..self.width).step_by(16).for_each(|at| prefetch(start.wrapping_add(at).cast()));
    }

    #[inline(always)]
    unsafe fn row<'a>(&self, row: usize) -> &'a [f32] {
        slice::from_raw_parts(self.start(row), self.width)
    }

    #[inline(always)]
    unsafe fn row_mut<'a>(&self, row: usize) -> &'a mut [f32] {
        slice::from_raw_parts_mut(self.start(row), self.width)
    }
}
