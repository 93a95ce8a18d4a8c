//! The log, on standard error. One thread writes it from a queue, so that a reader that stalls holds nobody up.

use std::io::{self, IsTerminal, Write, stderr};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use shardline_router::telemetry::metrics;
use shardline_router::types::Problem;
use tracing::Level;
use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Further lines are dropped, and counted.
const QUEUED_LINES: usize = 4096;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

static QUEUE: OnceLock<NonBlocking> = OnceLock::new();

/// Each write is one entry of the queue. Before `init`, it goes straight to standard error.
pub struct Writer;

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(queue) = QUEUE.get() else { return stderr().write(bytes) };
        let written = queue.clone().write(bytes);
        if let dropped @ 1.. = queue.error_counter().dropped_lines() {
            metrics::log_lines_dropped(dropped);
        }
        written
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Writes what is left in the queue when it is dropped.
pub struct Log(Option<WorkerGuard>);

impl Drop for Log {
    fn drop(&mut self) {
        // If the queue is full, the guard says so on standard output, which may be the same stalled pipe.
        let (guard, (closing, closed)) = (self.0.take(), mpsc::channel::<()>());
        let _ = std::thread::Builder::new().spawn(move || drop((guard, closing)));
        let _ = closed.recv_timeout(CLOSE_TIMEOUT);
    }
}

pub fn init(json: bool, quiet: bool) -> Log {
    let (queue, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(QUEUED_LINES).thread_name("log").finish(stderr());
    QUEUE.get_or_init(|| queue);
    let asked = std::env::var("LOG_LEVEL").ok().filter(|level| !level.is_empty());
    let default = if quiet { Level::WARN } else { Level::INFO };
    // TGI's `info,text_generation_router=debug` form counts for its first word.
    let level = asked.as_ref().map_or(Ok(default), |level| level.split(',').next().unwrap_or_default().parse());
    let filter = Targets::new().with_default(Level::WARN).with_target("shardline", *level.as_ref().unwrap_or(&default));
    let lines = tracing_subscriber::fmt::layer().with_writer(|| Writer).with_target(false).log_internal_errors(false);
    let lines =
        if json { lines.json().flatten_event(true).boxed() } else { lines.with_ansi(stderr().is_terminal()).boxed() };
    tracing_subscriber::registry().with(lines.with_filter(filter)).init();
    if level.is_err() {
        tracing::warn!("LOG_LEVEL is not one of error, warn, info, debug and trace; using {default}");
    }
    Log(Some(guard))
}

/// One line for each problem. The most basic one comes last, where people look.
pub fn print_problems(problems: &[Problem], json: bool) {
    for problem in problems.iter().rev() {
        let line = problem.to_string().replace(char::is_control, " ");
        if json {
            tracing::error!(cause = problem.cause, remedy = problem.remedy, "{line}");
        } else {
            let _ = Writer.write_all(format!("Error: {line}\n").as_bytes());
        }
    }
}
