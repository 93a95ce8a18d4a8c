//! What is reported about a finished request, and about the scheduler.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FinishReason {
    Length,
    EosToken,
    StopSequence,
}

#[derive(Clone)]
pub struct RequestStats {
    pub reason: FinishReason,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    /// Those of `generated_tokens` that are a chat's reasoning.
    pub reasoning_tokens: usize,
    /// `None` if greedy.
    pub seed: Option<u64>,
    pub total: Duration,
    pub validation: Duration,
    pub queue: Duration,
    pub inference: Duration,
}

impl RequestStats {
    pub fn per_token(&self) -> Duration {
        self.inference / self.generated_tokens.max(1) as u32
    }
}

pub struct SchedulerStats {
    pub waiting: usize,
    pub running: usize,
    /// Of the running requests: now, and when all have used their budgets.
    pub running_tokens: usize,
    pub max_running_tokens: usize,
    pub held_pages: usize,
    pub held_states: usize,
    /// States in the prefix cache.
    pub checkpoints: usize,
    /// The share of the cache that requests hold: of its pages or of its states, whichever is greater.
    pub kv_cache_usage: f64,
}
