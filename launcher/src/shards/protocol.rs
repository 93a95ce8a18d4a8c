//! What the launchers of several hosts send each other: one JSON message a line.

use std::io;
use std::ops::Range;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use shardline_router::types::Problem;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
const MAX_MESSAGE_BYTES: u64 = 1 << 20;

pub type Connection = BufReader<TcpStream>;

#[derive(Deserialize, Serialize)]
pub enum Handshake {
    Host { index: u32, hosts: u32, version: String },
    Shard { start: u64, rank: u32 },
}

#[derive(Clone, Deserialize, Serialize)]
pub enum NodeCommand {
    /// `start` tells these shards' connections from those of an earlier start.
    Spawn {
        start: u64,
        ranks: Range<u32>,
    },
    /// End the shards and connect again.
    Restart,
    Exit(Option<Problem>),
}

pub async fn send(connection: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    connection.write_all(&[serde_json::to_vec(message)?, b"\n".into()].concat()).await
}

/// Keeps what it has read in `partial`, so that it can be given up and called again.
pub async fn receive<T: DeserializeOwned>(connection: &mut Connection, partial: &mut Vec<u8>) -> io::Result<T> {
    connection.take(MAX_MESSAGE_BYTES).read_until(b'\n', partial).await?;
    Ok(serde_json::from_slice(&std::mem::take(partial))?)
}
