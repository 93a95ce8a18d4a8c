//! The `shardline` command: reads the flags, starts the shards, and runs the router beside them.
//!
//! A module imports only from those to its left, which `tests/layout.rs` checks: `system  cli  shards  commands`.

mod cli;
mod commands;
mod shards;
mod system;

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use shardline_router::grammar::STACK_BYTES;
use shardline_router::types::Problem;

use crate::cli::{Action, Invocation, command, manual};
use crate::commands::{download, inspect, serve, worker_node};
use crate::system::{log, pid1, python, resources};

/// The exit status of a command line that is refused.
const USAGE_ERROR: u8 = 2;

fn main() -> ExitCode {
    if let Some(code) = pid1::run_as_init() {
        return code;
    }
    let Invocation { action, notes, spellings } = match command::parse(std::env::args_os().collect()) {
        Ok(invocation) => invocation,
        Err(problem) => {
            log::print_problems(&[problem], false);
            return ExitCode::from(USAGE_ERROR);
        }
    };
    resources::raise_file_limit();
    resources::return_large_blocks();
    let _log;
    let (outcome, json) = match action {
        Action::Serve(flags) => {
            _log = log::init(flags.json_output, false);
            notes.iter().for_each(|note| tracing::info!("{note}"));
            let outcome =
                if flags.node_rank == 0 { block_on(serve::run(&flags)) } else { block_on(worker_node::run(&flags)) };
            (outcome, flags.json_output)
        }
        Action::Inspect { flags, json } => {
            _log = log::init(flags.json_output, true);
            (block_on(inspect::run(&flags, json)), flags.json_output)
        }
        Action::Download(flags) => {
            _log = log::init(flags.json_output, false);
            notes.iter().for_each(|note| tracing::info!("{note}"));
            (block_on(download::run(&flags)), flags.json_output)
        }
        Action::Bench(args) => {
            let failure = python::python().map(|mut python| python.arg("bench").args(args).exec());
            (Err(failure.map_or_else(|problem| problem, |error| python::broken_installation(&error)).into()), false)
        }
        Action::Manual => {
            let _ = std::io::stdout().write_all(manual::page().as_bytes());
            (Ok(()), false)
        }
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(problems) => {
            let problems: Vec<_> = problems.into_iter().map(|problem| spellings.reword(problem)).collect();
            log::print_problems(&problems, json);
            ExitCode::FAILURE
        }
    }
}

/// `work` stays on the main thread, which is the one to spawn shards from.
fn block_on(work: impl Future<Output = Result<(), Vec<Problem>>>) -> Result<(), Vec<Problem>> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder.worker_threads(router_threads()).thread_stack_size(STACK_BYTES).enable_all().build();
    let runtime =
        runtime.map_err(|error| Problem::new(format!("Cannot start threads: {error}"), "Raise the process limit"))?;
    let outcome = runtime.block_on(work);
    // Without waiting for a tokenizer that is still at work.
    runtime.shutdown_background();
    outcome
}

/// The router needs little, and on a CPU every core that it wakes is taken from the kernels.
fn router_threads() -> usize {
    std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(4).min(4))
}
