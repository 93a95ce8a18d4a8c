//! The `shardline` command: reads the flags, starts the shard, and runs the router beside it.

mod adapter_list;
mod flags;
mod inspect;
mod log;
mod serve;
mod shard;
mod signals;
mod socket_folder;
mod tgi_flags;

use std::process::ExitCode;

use shardline_router::Problem;

use flags::Action;

fn main() -> ExitCode {
    let (action, flags, notes) = flags::parse();
    log::init(flags.json_output, action != Action::Serve);
    for note in notes {
        tracing::info!("{note}");
    }
    // The shard is spawned inside `block_on`, on the main thread, whose death is what the kernel kills it on.
    let outcome =
        match tokio::runtime::Builder::new_multi_thread().worker_threads(router_threads()).enable_all().build() {
            Ok(runtime) => {
                let outcome = match action {
                    Action::Serve => runtime.block_on(serve::run(&flags)),
                    Action::Inspect { json } => runtime.block_on(inspect::run(&flags, json)),
                };
                // Without waiting for a tokenizer that is still at work.
                runtime.shutdown_background();
                outcome
            }
            Err(error) => Err(vec![Problem::new(format!("Cannot start threads: {error}"), "Raise the process limit")]),
        };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(problems) => {
            log::last_words(&problems, flags.json_output);
            ExitCode::FAILURE
        }
    }
}

/// The router needs little, and on a CPU every core that it wakes is taken from the kernels.
fn router_threads() -> usize {
    std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(4).min(4))
}
