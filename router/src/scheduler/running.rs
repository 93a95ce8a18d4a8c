//! A sequence's present run on the shard.

use super::page_pool::PagePool;
use super::page_tables::PageTables;
use super::sequence::Sequence;
use super::states::{SequenceStates, StateCache};
use crate::types::proto::{RopeSwitch, Row, Token};

/// A sequence from its admission until it ends or is preempted.
pub struct RunningSequence {
    /// What the shard knows it by.
    pub id: u64,
    pub sequence: Sequence,
    pub tables: PageTables,
    /// For a model with recurrent layers.
    pub states: Option<SequenceStates>,
    /// Tokens whose keys are in the cache, or will be once the steps in flight have run.
    pub computed: usize,
    /// Samples that have been asked for and have not come back.
    pub in_flight: usize,
    /// Whether the shard has had a row of it. Until then it only holds its place and its cached prefix.
    pub started: bool,
    /// The number of the last step that it has a row in.
    pub last_step: u64,
    /// Whether that row has a draft, so that its length will be known only from the result.
    pub drafted: bool,
    /// Of its prompt from the second token on, as they come back.
    pub prompt_logprobs: Vec<Token>,
}

impl RunningSequence {
    pub fn new(id: u64, sequence: Sequence, tables: PageTables, states: Option<SequenceStates>) -> Self {
        let computed = tables.capacity();
        Self {
            id,
            sequence,
            computed,
            tables,
            states,
            in_flight: 0,
            started: false,
            last_step: 0,
            drafted: false,
            prompt_logprobs: vec![],
        }
    }

    /// Its length once the samples in flight are back.
    pub fn expected_length(&self) -> usize {
        self.sequence.tokens.len() + self.in_flight
    }

    /// Tokens to compute before the next one can be sampled; none if no more are wanted, or not yet.
    pub fn remaining(&self) -> usize {
        let waits = self.in_flight > 0 && (self.drafted || self.sequence.is_suspect());
        if waits || self.expected_length() >= self.sequence.max_length {
            0
        } else {
            self.expected_length() - self.computed
        }
    }

    pub fn is_decoding(&self) -> bool {
        self.remaining() == 1
    }

    /// Up to `max`. A grammar's masks are computed from a draft's tokens, so there the router has to know them.
    pub fn room_for_draft_model(&self, max: usize, switch: Option<RopeSwitch>) -> usize {
        if self.started && !self.sequence.constrained { self.sequence.draft_room(max, switch) } else { 0 }
    }

    /// Whether its next page is one that `other` needs beyond its `cached` tokens. A much shorter prompt does not wait
    /// for that, since this one would be served after it.
    pub fn computes_prefix_of(&mut self, other: &mut Sequence, cached: usize, page_tokens: usize) -> bool {
        let (page, remaining, uncached) = (self.computed / page_tokens, self.remaining(), other.tokens.len() - cached);
        if remaining <= 1 || remaining > 2 * uncached || page < cached / page_tokens {
            return false;
        }
        let needed = other.reusable_hashes(page_tokens).get(page).copied();
        needed.is_some() && needed == self.sequence.hash_at((page + 1) * page_tokens, page_tokens)
    }

    /// Makes room for `count` more tokens, after freeing the pages that have left a sliding window.
    pub fn allocate(&mut self, count: usize, pool: &mut PagePool, cache: Option<&mut StateCache>) -> bool {
        self.tables.free_outside_window(self.computed, pool);
        self.tables.grow(self.computed + count, pool)
            && cache.zip(self.states.as_ref()).is_none_or(|(cache, states)| cache.grow(states, self.computed + count))
    }

    /// The row that computes the next `count` tokens and then `draft`, for which the tables have room.
    pub fn advance(&mut self, count: usize, draft: Vec<u32>, step: u64, cache: Option<&mut StateCache>) -> Row {
        let (position, sample) = (self.computed, count == self.remaining());
        self.computed += count;
        self.in_flight += usize::from(sample);
        let following = self.sequence.tokens.iter().skip(position + 1);
        let mut row = Row {
            prompt_logprob_ids: following
                .take(if self.sequence.wants_prompt_logprobs { count } else { 0 })
                .copied()
                .collect(),
            draft,
            sequence: self.id,
            new_sequence: (!std::mem::replace(&mut self.started, true)).then(|| self.sequence.to_new_sequence()),
            position: position as u32,
            // A token that has not come back yet is left for the shard to fill in.
            tokens: self.sequence.tokens.get(position..self.computed).unwrap_or_default().to_vec(),
            pages: self.tables.take_unsent(),
            sample,
            ..Row::default()
        };
        if let Some((cache, states)) = cache.zip(self.states.as_mut()) {
            cache.place(states, &mut self.sequence, &mut row, self.computed);
        }
        (self.last_step, self.drafted) = (step, !row.draft.is_empty());
        row
    }

    /// Not while a step's rows are being chosen: a slot that one of them reads or writes is no other's to use.
    pub fn settle_states(&mut self, cache: Option<&mut StateCache>) {
        if let Some((cache, states)) = cache.zip(self.states.as_mut()) {
            cache.settle(states, &mut self.sequence, self.computed, self.in_flight > 0);
        }
    }

    /// Steps run in order, so a page can be shared once it is scheduled; but its tokens must be known.
    pub fn cache_full_pages(&mut self, page_tokens: usize, pool: &mut PagePool) {
        self.tables.cache_full_pages(self.sequence.page_hashes(self.computed, page_tokens), pool);
    }
}
