//! What the launcher runs: a server, a worker node, or an inspection.

pub mod inspect;
pub mod serve;
pub mod worker_node;
