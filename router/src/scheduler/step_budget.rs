//! Chunked prefill: how many of a sequence's tokens fit into the step that is being scheduled.

use super::running::RunningSequence;
use crate::types::proto::RopeSwitch;

/// What is left for the step's remaining rows. Decoded tokens cost none of it.
pub struct StepBudget {
    pub prefill_tokens: usize,
    /// For prompt logprobs, which need logits at more than one position of a row.
    pub extra_logits: usize,
    pub draft_tokens: usize,
}

/// One sequence's part of a step.
pub struct Chunk {
    /// Zero if the sequence has to sit this step out.
    pub tokens: usize,
    /// More than `tokens` if the chunk is cut short, by an image or an input that must come whole or for want of logits.
    /// Otherwise younger prompts would be read, and take pages, ahead of this one.
    pub prefill_cost: usize,
    pub extra_logits: usize,
}

impl StepBudget {
    pub fn new(prefill_tokens: usize, extra_logits: usize, draft_tokens: usize) -> Self {
        Self { prefill_tokens, extra_logits, draft_tokens }
    }

    pub fn next_chunk(&self, run: &RunningSequence, rope_switch: Option<RopeSwitch>) -> Chunk {
        let needs_logits = run.sequence.needs_prompt_logprobs() && run.in_flight == 0;
        let wanted = if run.is_decoding() { 1 } else { run.remaining().min(self.prefill_tokens) };
        let allowed = if needs_logits { wanted.min(self.extra_logits + 1) } else { wanted };
        let prefill_cost = match run.is_decoding() {
            true => 0,
            false if allowed < wanted => self.prefill_tokens,
            false => wanted,
        };
        let tokens = match run.sequence.crosses_rope_switch(run.expected_length(), rope_switch) {
            // It is recomputed once its token in flight is back.
            true => 0,
            false => run.sequence.chunk_boundary(run.computed + allowed).saturating_sub(run.computed),
        };
        Chunk { tokens, prefill_cost, extra_logits: if needs_logits { tokens.saturating_sub(1) } else { 0 } }
    }
}
