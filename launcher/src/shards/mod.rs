//! The shards' processes, on this host and on others: starting, watching and restarting them.

mod group;
mod monitor;
mod process;
mod protocol;
mod rendezvous;
mod supervisor;

pub use group::Crew;
pub use monitor::Endings;
pub use protocol::{Greeting, Line, Order, VERSION, receive, send};
pub use supervisor::Keeper;
