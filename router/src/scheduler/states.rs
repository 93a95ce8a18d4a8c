//! The recurrent states of running sequences: where each row reads and writes them, and which become checkpoints.
//!
//! A sequence has a slot of its own from its admission on. Any other slot is taken only if there is room, so a
//! checkpoint or a draft never preempts anything.

use super::branch_points::BranchPoints;
use super::sequence::Sequence;
use super::state_pool::{SlotId, StatePool};
use crate::config::StateBudget;
use crate::types::Digest;
use crate::types::proto::{Row, StateSave};

/// One running sequence's slots.
pub struct SequenceStates {
    /// Has the state of its computed tokens, unless `saved` has that.
    own: SlotId,
    /// Positions with the slots that hold their states: checkpoints until they are published and left behind, and
    /// drafted tokens until the draft is decided.
    saved: Vec<(usize, SlotId)>,
    /// The latest checkpoint, if the next one is to supersede it.
    rolling: Option<Digest>,
}

impl SequenceStates {
    fn saved_at(&self, position: usize) -> Option<SlotId> {
        self.saved.iter().find(|saved| saved.0 == position).map(|saved| saved.1)
    }
}

pub struct StateCache {
    pub pool: StatePool,
    branches: BranchPoints,
    /// The checkpoints that the step being scheduled writes. Unlike a page, none can be read in that same step.
    writing: Vec<Digest>,
    page_tokens: usize,
}

impl StateCache {
    pub fn new(budget: StateBudget, page_tokens: usize) -> Self {
        Self { pool: StatePool::new(budget), branches: BranchPoints::default(), writing: Vec::new(), page_tokens }
    }

    /// At a request's arrival, so that a sequence which is still in prefill saves where this one branches off.
    pub fn note_prompt(&mut self, sequence: &mut Sequence) {
        self.branches.add_prompt(sequence.reusable_hashes(self.page_tokens));
    }

    /// Slots for a sequence that starts after `cached` tokens. `None` if there is no room.
    pub fn admit(&mut self, sequence: &mut Sequence, cached: usize) -> Option<SequenceStates> {
        let length = sequence.tokens.len();
        let hit = &sequence.reusable_hashes(self.page_tokens)[..cached / self.page_tokens];
        let checkpoint = hit.last().and_then(|hash| self.pool.find(hash));
        if !self.pool.has_room(length, checkpoint) {
            return None;
        }
        checkpoint.into_iter().for_each(|slot| self.pool.acquire(slot));
        let saved = checkpoint.map(|slot| (cached, slot)).into_iter().collect();
        Some(SequenceStates { own: self.pool.allocate(length)?, saved, rolling: None })
    }

    /// Makes room for `tokens` in all, or takes nothing.
    pub fn grow(&mut self, states: &SequenceStates, tokens: usize) -> bool {
        self.pool.grow(states.own, tokens)
    }

    /// Says where `row`, whose tokens reach `end`, reads and writes. Its draft is cut to the slots that there are.
    pub fn place(&mut self, states: &mut SequenceStates, sequence: &mut Sequence, row: &mut Row, end: usize) {
        let start = row.position as usize;
        row.state_source = (start > 0).then(|| states.saved_at(start).unwrap_or(states.own));
        let mut saves = Vec::new();
        for position in (start / self.page_tokens + 1..=end / self.page_tokens).map(|pages| pages * self.page_tokens) {
            let hash = sequence.hash_at(position, self.page_tokens);
            let is_last = position + self.page_tokens > end;
            let exists = hash.is_some_and(|hash| self.pool.find(&hash).is_some() || self.writing.contains(&hash));
            let wanted = is_last || hash.is_some_and(|hash| self.is_lasting(sequence, position, &hash));
            if let Some(slot) = (wanted && !exists).then(|| self.pool.allocate(position)).flatten() {
                saves.push((position, slot));
                self.writing.extend(hash);
            }
        }
        states.saved.extend(&saves);
        if states.saved_at(end).is_none() {
            saves.push((end, states.own));
        }
        let drafted = (end + 1..=end + row.draft.len()).map_while(|at| Some((at, self.pool.allocate(at)?)));
        let drafted: Vec<_> = drafted.collect();
        row.draft.truncate(drafted.len());
        states.saved.extend(&drafted);
        let save = |(position, slot)| StateSave { tokens: (position - start) as u32, slot };
        row.state_saves = saves.into_iter().chain(drafted).map(save).collect();
    }

    /// Between steps: publishes the checkpoints whose tokens are known, and lets go of all that no later row reads.
    /// The states beyond `computed` are a draft's, and stay while `drafting`.
    pub fn settle(&mut self, states: &mut SequenceStates, sequence: &mut Sequence, computed: usize, drafting: bool) {
        states.saved.retain(|&(position, slot)| {
            let mut keep = position == computed || (position > computed && drafting);
            if position <= computed && position.is_multiple_of(self.page_tokens) {
                match sequence.hash_at(position, self.page_tokens) {
                    Some(hash) if self.pool.find(&hash).is_none() => {
                        self.pool.publish(slot, hash);
                        let rolling = (!self.is_lasting(sequence, position, &hash)).then_some(hash);
                        let before = std::mem::replace(&mut states.rolling, rolling);
                        before.filter(|hash| !self.branches.contains(hash)).inspect(|hash| self.pool.supersede(hash));
                    }
                    Some(_) => {}
                    None => keep = true,
                }
            }
            if !keep {
                self.pool.release(slot);
            }
            keep
        });
    }

    /// Ends the choice of a step's rows. Gives the slots that the shard can drop before it runs them.
    pub fn finish_step(&mut self) -> Vec<SlotId> {
        self.writing.clear();
        self.pool.take_freed()
    }

    pub fn release(&mut self, states: SequenceStates) {
        states.saved.into_iter().for_each(|(_, slot)| self.pool.release(slot));
        self.pool.release(states.own);
    }

    /// Whether other prompts are likely to start from here: at a branch point, or near this prompt's end. That one
    /// stays half a page clear of the end, because chat templates rewrite a prompt's last tokens in the next turn.
    fn is_lasting(&self, sequence: &Sequence, position: usize, hash: &Digest) -> bool {
        let near_end = sequence.prompt_length.saturating_sub(self.page_tokens / 2);
        position / self.page_tokens == near_end / self.page_tokens || self.branches.contains(hash)
    }
}
