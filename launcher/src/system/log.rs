//! The log, on standard error so that it stays in order with the shard's progress bars.

use std::io::{IsTerminal, Write, stderr};

use shardline_router::types::Problem;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

pub fn init(json: bool, quiet: bool) {
    let asked = std::env::var("LOG_LEVEL").ok().filter(|level| !level.is_empty());
    let default = if quiet { Level::WARN } else { Level::INFO };
    // TGI's `info,text_generation_router=debug` form counts for its first word.
    let level = asked.as_ref().map_or(Ok(default), |level| level.split(',').next().unwrap_or_default().parse());
    let filter = Targets::new().with_default(Level::WARN).with_target("shardline", *level.as_ref().unwrap_or(&default));
    let lines = tracing_subscriber::fmt::layer().with_writer(stderr).with_target(false).log_internal_errors(false);
    let lines =
        if json { lines.json().flatten_event(true).boxed() } else { lines.with_ansi(stderr().is_terminal()).boxed() };
    tracing_subscriber::registry().with(lines.with_filter(filter)).init();
    if level.is_err() {
        tracing::warn!("LOG_LEVEL is not one of error, warn, info, debug and trace; using {default}");
    }
}

/// One line for each problem. The most basic one comes last, where people look.
pub fn print_problems(problems: &[Problem], json: bool) {
    for problem in problems.iter().rev() {
        let line = problem.to_string().replace(char::is_control, " ");
        if json {
            tracing::error!(cause = problem.cause, remedy = problem.remedy, "{line}");
        } else {
            let _ = writeln!(stderr(), "Error: {line}");
        }
    }
}
