//! The shards' processes, on this host and on others: starting, watching and restarting them.

mod group;
mod monitor;
mod process;
mod protocol;
mod rendezvous;
mod supervisor;

pub use group::ShardGroup;
pub use monitor::Exits;
pub use protocol::{Connection, Handshake, NodeCommand, VERSION, receive, send};
pub use supervisor::Supervisor;
