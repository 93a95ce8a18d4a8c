//! The router's side of the shards: their gRPC clients, their start-up, and calls that survive a restart.

mod client;
mod connection;
mod startup;
mod swap;

pub use client::{Client, ShardError, ShardedClient, connect};
pub use connection::{ShardConnection, with_permit};
pub use startup::{EXTRA_LOGITS, Preflight, ServedFiles, describe, load, preflight, warm_up};
pub use swap::check_weights;
