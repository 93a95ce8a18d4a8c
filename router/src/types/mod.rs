//! The data that every other module passes around: requests, jobs, errors and the proto messages.

mod caller;
mod error;
#[cfg(test)]
pub mod fuzz;
mod job;
mod json_scanner;
mod json_walk;
mod memory;
mod pooling;
mod problem;
pub mod proto;
mod request;
mod stats;
mod sync;

pub use caller::Caller;
pub use error::{Error, ValidationError};
pub use job::{Digest, Job, JobImage, RequestId};
pub use json_scanner::JsonScanner;
pub use json_walk::{JsonLevel, walk_json};
pub use memory::{Account, MemoryBudget, Reservation};
pub use pooling::{PoolingInput, PoolingRequest, Side, Task};
pub use problem::{Problem, format_bytes};
pub use request::{
    CallMode, Conversation, Function, Grammar, MediaKind, MediaUrl, Parameters, Prompt, Reasoning, Request, ToolCalls,
};
pub use stats::{FinishReason, RequestStats, SchedulerStats};
pub use sync::lock;
