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
mod engine;
mod format;
mod int16;
mod ops;
mod pool;
mod tile;
mod vector;

use std::slice;

use arithmetic::Dtype;
use engine::Engine;
use format::Weight;
use ops::Op;
use vector::Level;

/// The highest level that this CPU has.
#[unsafe(no_mangle)]
pub extern "C" fn shardline_best_level() -> Level {
    Level::best()
}

/// Starts `threads - 1` workers; the caller of `shardline_run` is the other. Null if the CPU lacks `level`
/// or the threads cannot be started.
#[unsafe(no_mangle)]
pub extern "C" fn shardline_engine_new(level: Level, dtype: Dtype, threads: usize) -> Option<Box<Engine>> {
    if level > Level::best() {
        return None;
    }
    Engine::new(level, dtype, threads).ok().map(Box::new)
}

#[unsafe(no_mangle)]
pub extern "C" fn shardline_engine_free(engine: Option<Box<Engine>>) {
    drop(engine);
}

/// Chooses the format of `weight`, and so its chunks. Both stay unset if the engine has no format for its type.
#[unsafe(no_mangle)]
pub extern "C" fn shardline_lay_out(engine: &Engine, weight: &mut Weight) {
    if let Some(format) = engine.format(weight.weight_type) {
        (weight.format, (weight.chunks, weight.chunk_bytes)) = (Some(format), format.chunks(weight));
    }
}

/// What one page of the cache takes for one key-value head of one layer.
#[unsafe(no_mangle)]
pub extern "C" fn shardline_head_bytes(engine: &Engine, head_size: usize) -> usize {
    engine.head_bytes(head_size)
}

/// Runs `count` operations, each after the one before it has finished.
///
/// # Safety
///
/// `ops` points to `count` operations that keep the crate's contract.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn shardline_run(engine: &mut Engine, ops: *const Op, count: usize) {
    engine.run(slice::from_raw_parts(ops, count));
}
