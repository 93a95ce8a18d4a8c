//! The router's side of the shards: their gRPC clients, their start-up, and calls that survive a restart.

mod client;
mod connection;
mod startup;

pub use client::{Client, ShardError, ShardedClient, connect};
pub use connection::{ShardConnection, with_permit};
pub use startup::{EXTRA_LOGITS, Preflight, describe, load, preflight, warm_up};
