//! Shardline's router: it owns every request, from the socket to the last token, and sends the shard steps.
//!
//! This crate is private to the `shardline` command; its interface may change in any release.

mod adapters;
pub mod budget;
mod conversation;
mod engine;
mod error;
mod generation;
mod grammar;
mod http;
mod images;
mod intake;
pub mod limits;
mod metrics;
mod outcome;
mod prompt;
mod request;
mod residency;
mod resident;
mod scheduler;
mod server;
mod settings;
pub mod shard;
mod start;
mod text;
pub mod traces;
mod validation;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use grammar::STACK_BYTES;
pub use http::Listener;
pub use images::ImageLimits;
pub use server::Server;
pub use settings::Settings;
pub use shard::Fault;
pub use start::{Checked, check};

#[allow(clippy::all)]
pub mod proto {
    tonic::include_proto!("shardline");
}

/// Why the server cannot start or go on, and what to do about it.
pub use proto::Problem;

impl Problem {
    pub fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { cause: cause.into(), remedy: remedy.into() }
    }
}

impl From<Problem> for Vec<Problem> {
    fn from(problem: Problem) -> Self {
        vec![problem]
    }
}

impl std::fmt::Display for Problem {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}. {}.", self.cause, self.remedy)
    }
}

/// A byte count for people.
pub fn size(bytes: u64) -> String {
    match bytes as f64 / f64::from(1 << 20) {
        mebibytes if mebibytes < 1024.0 => format!("{mebibytes:.1} MiB"),
        mebibytes => format!("{:.1} GiB", mebibytes / 1024.0),
    }
}

/// No lock here guards anything that a panic could leave half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
