//! The sizes and settings that the scheduler works within.

use super::states::StateCache;
use crate::config::{StateBudget, TokenGap};
use crate::types::proto::{CacheLayout, RopeSwitch};

#[derive(Clone)]
pub struct SchedulerConfig {
    pub layout: CacheLayout,
    pub pages: usize,
    /// For a model with recurrent layers.
    pub states: Option<StateBudget>,
    /// Prompt tokens in a step. Decoded tokens come on top.
    pub prefill_tokens: usize,
    pub token_gap: TokenGap,
    pub max_rows: usize,
    /// Tokens with logits that a step may have beyond one a row: drafts, and prompts' logprobs.
    pub extra_logits: usize,
    /// The longest draft.
    pub speculate: usize,
    /// Whether constrained sequences get n-gram drafts.
    pub drafts_under_grammars: bool,
    /// Whether the shard can draft too.
    pub has_draft_model: bool,
    pub rope_switch: Option<RopeSwitch>,
}

impl SchedulerConfig {
    pub(super) fn empty_state_cache(&self) -> Option<StateCache> {
        self.states.map(|budget| StateCache::new(budget, self.layout.page_tokens as usize))
    }

    /// Less would be slow: the step would spend too much of its time on reading the weights.
    pub(super) fn half_chunk(&self) -> usize {
        self.prefill_tokens.div_ceil(2)
    }

    pub(super) fn max_running(&self) -> usize {
        self.states.map_or(self.max_rows, |states| self.max_rows.min(states.max_running()))
    }
}
