//! The router's side of the shards: their gRPC clients, their start-up, and calls that survive a restart.

mod client;
mod connection;
mod startup;

pub use client::{Client, Fault, Ranks, connect};
pub use connection::{Link, limited};
pub use startup::{Checked, EXTRA_LOGITS, check, describe, load, warm_up};
