//! What the launcher runs: a server, a worker node, an inspection or a download.

pub mod download;
pub mod inspect;
pub mod serve;
pub mod worker_node;
