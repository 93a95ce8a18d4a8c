//! CPU kernels behind `shardline.ops.cpu`. They know arrays, and nothing of models or requests.
//!
//! The C interface is private to Shardline; `abi.py` mirrors it. A caller describes each operation once, with
//! pointers to its buffers and to its row count, and then runs whole lists of them in one call.
//!
//! Every output element is summed in a fixed order. Neither the other rows, nor the tiling, nor the thread
//! count can change it.
//!
//! # Safety
//!
//! One contract covers all of the `unsafe` in this crate. The CPU has the instructions of the [`Level`] in
//! use, which `shardline_engine_new` checks. Each pointer in an operation is valid for the shape that its
//! field documents, and an output overlaps no input. Tasks of one operation write disjoint bytes.
#![allow(unsafe_op_in_unsafe_fn)]

mod arithmetic;
mod ops;
mod pool;
mod tile;
mod vector;

use std::slice;

use half::{bf16, f16};

use arithmetic::Widening;
use ops::Op;
use pool::Pool;
use vector::{Vector, portable::Portable};

#[repr(u32)]
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Level {
    Portable,
    Avx2,
    Avx512,
    Avx512Bf16,
}

/// The type in which weights and the cache are stored. Activations are always `f32`.
#[repr(u32)]
#[derive(Clone, Copy)]
pub enum Dtype {
    Float32,
    Float16,
    Bfloat16,
}

type Run = unsafe fn(&mut Pool, &[Op]);

pub struct Engine {
    pool: Pool,
    run: Run,
}

fn widening<V: Vector>(dtype: Dtype) -> Run {
    match dtype {
        Dtype::Float32 => ops::run::<Widening<V, f32>>,
        Dtype::Float16 => ops::run::<Widening<V, f16>>,
        Dtype::Bfloat16 => ops::run::<Widening<V, bf16>>,
    }
}

/// The highest level that this CPU has.
#[unsafe(no_mangle)]
pub extern "C" fn shardline_best_level() -> Level {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        if has!("avx2") && has!("fma") && has!("f16c") {
            return match (has!("avx512f") && has!("avx512bw") && has!("avx512vl"), has!("avx512bf16")) {
                (true, true) => Level::Avx512Bf16,
                (true, false) => Level::Avx512,
                (false, _) => Level::Avx2,
            };
        }
    }
    Level::Portable
}

/// Starts `threads - 1` workers; the caller of `shardline_run` is the other. Null if the CPU lacks `level`
/// or the threads cannot be started.
#[unsafe(no_mangle)]
pub extern "C" fn shardline_engine_new(level: Level, dtype: Dtype, threads: usize) -> Option<Box<Engine>> {
    if level > shardline_best_level() {
        return None;
    }
    let run: Run = match (level, dtype) {
        #[cfg(target_arch = "x86_64")]
        (Level::Avx512Bf16, Dtype::Bfloat16) => ops::run::<vector::avx512::PairDot>,
        #[cfg(target_arch = "x86_64")]
        (Level::Avx512 | Level::Avx512Bf16, _) => widening::<vector::avx512::Avx512>(dtype),
        #[cfg(target_arch = "x86_64")]
        (Level::Avx2, _) => widening::<vector::avx2::Avx2>(dtype),
        _ => widening::<Portable>(dtype),
    };
    Some(Box::new(Engine { pool: Pool::new(threads).ok()?, run }))
}

#[unsafe(no_mangle)]
pub extern "C" fn shardline_engine_free(engine: Option<Box<Engine>>) {
    drop(engine);
}

/// Runs `count` operations, each after the one before it has finished.
///
/// # Safety
///
/// `ops` points to `count` operations that keep the crate's contract.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shardline_run(engine: &mut Engine, ops: *const Op, count: usize) {
    (engine.run)(&mut engine.pool, slice::from_raw_parts(ops, count));
}
