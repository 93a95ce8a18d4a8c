//! CPU kernels behind `shardline.backends.cpu`. They know arrays, and nothing of models or requests.
//!
//! The C interface is private to Shardline, and its Python side is generated: see `ffi`. A caller describes each
//! operation once, with pointers to its buffers and to its row count, and then runs whole lists of them in one call.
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
mod barrier;
mod engine;
mod ffi;
mod format;
mod int16;
mod ops;
mod pool;
mod tile;
mod vector;

use std::ffi::{CString, c_char};
use std::slice;
use std::sync::LazyLock;

use arithmetic::Dtype;
use engine::Engine;
use ffi::{Bindings, c_functions, c_types};
use format::Weight;
use ops::Op;
use vector::Level;

/// The source of the `bindings.py` that fits this build. Python calls nothing else before it has compared its own.
#[unsafe(no_mangle)]
extern "C" fn shardline_bindings() -> *const c_char {
    static SOURCE: LazyLock<CString> = LazyLock::new(|| {
        let source = Bindings::generate(|bindings| {
            ops::define(bindings);
            define_functions(bindings);
        });
        CString::new(source).expect("no name holds a zero byte")
    });
    SOURCE.as_ptr()
}

// Python only passes its address on.
c_types! {
    Engine => "None" as "None",
}

c_functions! {
    unsafe fn shardline_has_level(level: Level) -> bool {
        level.is_available()
    }

    /// Starts `threads - 1` workers; the caller of `shardline_run` is the other. Null if the CPU lacks `level`
    /// or the threads cannot be started.
    unsafe fn shardline_engine_new(level: Level, dtype: Dtype, threads: usize) -> Option<Box<Engine>> {
        if !level.is_available() {
            return None;
        }
        Engine::new(level, dtype, threads).ok().map(Box::new)
    }

    unsafe fn shardline_engine_free(engine: Option<Box<Engine>>) -> () {
        drop(engine);
    }

    /// Chooses the format of `weight`, and so its sizes. All stay unset if the engine has no format for its type.
    unsafe fn shardline_lay_out(engine: &Engine, weight: &mut Weight) -> () {
        if let Some(format) = engine.format(weight.weight_type) {
            (weight.format, (weight.chunks, weight.chunk_bytes)) = (Some(format), format.chunks(weight));
            weight.row_words = format.row_words(weight.columns);
        }
    }

    /// What one page of the KV cache takes for one KV head of one layer.
    unsafe fn shardline_head_bytes(engine: &Engine, head_size: usize, latent: bool) -> usize {
        engine.head_bytes(head_size, latent)
    }

    /// Writes how many tasks each of the `count` operations at `ops` has, for the step that their inputs now hold.
    unsafe fn shardline_count_tasks(ops: *const Op, count: usize, tasks: *mut usize) -> () {
        for (index, op) in slice::from_raw_parts(ops, count).iter().enumerate() {
            *tasks.add(index) = op.tasks();
        }
    }

    /// As [`barrier::wait`], for `count` processes with a zeroed cache line each at `all`.
    unsafe fn shardline_barrier(all: *const u8, count: usize, own: usize, number: usize) -> bool {
        barrier::wait(slice::from_raw_parts(all.cast(), count), own, number)
    }

    /// Runs the `count` operations at `ops`, each after the one before it has finished.
    unsafe fn shardline_run(engine: &mut Engine, ops: *const Op, count: usize) -> () {
        engine.run(slice::from_raw_parts(ops, count));
    }
}
