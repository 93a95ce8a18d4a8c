//! The pool of slots for recurrent states, and the checkpoints that the prefix cache keeps in it.

use std::collections::{BTreeMap, HashMap};

use crate::config::StateBudget;
use crate::types::Digest;

pub type SlotId = u32;

/// Superseded checkpoints serve a prompt that leaves a sequence shortly before its end. More would mostly make the
/// shard touch memory that it never reads.
const MAX_SUPERSEDED: usize = 16;

/// The order of eviction.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    /// Its sequence has saved a later one, and no other has started from it.
    Superseded,
    #[default]
    Current,
}

#[derive(Default)]
struct Slot {
    ref_count: usize,
    /// The hash of the page that ends where this checkpoint lies. A slot with a key is never written.
    key: Option<Digest>,
    /// The length of sequence that it has room for.
    tokens: usize,
    reused: bool,
    /// Its entry in `evictable`, while nothing refers to it.
    released: (Rank, u64),
}

pub struct StatePool {
    budget: StateBudget,
    /// Only those ever handed out, so that the shard touches no more memory than it has needed.
    slots: Vec<Slot>,
    free: Vec<SlotId>,
    /// Unreferenced checkpoints, in the order of their eviction.
    evictable: BTreeMap<(Rank, u64), SlotId>,
    cached: HashMap<Digest, SlotId>,
    /// Of the referenced slots, and of the evictable ones.
    held_tokens: usize,
    evictable_tokens: usize,
    /// Slots that the shard has yet to be told to drop.
    freed: Vec<SlotId>,
    clock: u64,
}

impl StatePool {
    pub fn new(budget: StateBudget) -> Self {
        let (slots, free, evictable, cached, freed) = Default::default();
        Self { budget, slots, free, evictable, cached, held_tokens: 0, evictable_tokens: 0, freed, clock: 0 }
    }

    pub fn held(&self) -> usize {
        self.slots.len() - self.free.len() - self.evictable.len()
    }

    pub fn checkpoints(&self) -> usize {
        self.cached.len()
    }

    /// The share that is held, of the slots or of their tokens, whichever is greater.
    pub fn usage(&self) -> f64 {
        let share = |held: usize, all: usize| held as f64 / all.max(1) as f64;
        share(self.held(), self.budget.slots).max(self.budget.tokens.map_or(0.0, |all| share(self.held_tokens, all)))
    }

    /// Whether a state of `tokens` can be allocated while `checkpoint` is held too.
    pub fn has_room(&self, tokens: usize, checkpoint: Option<SlotId>) -> bool {
        let unheld = checkpoint.map(|id| &self.slots[id as usize]).filter(|slot| slot.ref_count == 0);
        self.held() + usize::from(unheld.is_some()) < self.budget.slots
            && self.fits(tokens + unheld.map_or(0, |slot| slot.tokens))
    }

    /// A slot to write a state of `tokens` to. Checkpoints are given up last.
    pub fn allocate(&mut self, tokens: usize) -> Option<SlotId> {
        if !self.has_room(tokens, None) {
            return None;
        }
        self.hold_tokens(tokens);
        if self.free.is_empty() && self.slots.len() == self.budget.slots {
            self.evict();
        }
        let id = self.free.pop().unwrap_or_else(|| {
            self.slots.push(Slot::default());
            (self.slots.len() - 1) as SlotId
        });
        self.slots[id as usize] = Slot { ref_count: 1, tokens, ..Slot::default() };
        Some(id)
    }

    /// Makes room for `tokens` in all in a held slot, or takes nothing.
    pub fn grow(&mut self, id: SlotId, tokens: usize) -> bool {
        let more = tokens.saturating_sub(self.slots[id as usize].tokens);
        let fits = self.fits(more);
        if fits {
            self.slots[id as usize].tokens += more;
            self.hold_tokens(more);
        }
        fits
    }

    pub fn find(&self, key: &Digest) -> Option<SlotId> {
        self.cached.get(key).copied()
    }

    /// Takes a reference to a checkpoint that `find` gave.
    pub fn acquire(&mut self, id: SlotId) {
        let slot = &mut self.slots[id as usize];
        if slot.ref_count == 0 {
            self.evictable.remove(&slot.released);
            self.evictable_tokens -= slot.tokens;
            self.held_tokens += slot.tokens;
        }
        (slot.ref_count, slot.reused) = (slot.ref_count + 1, true);
    }

    /// Makes a held slot a checkpoint, unless there is one with this key.
    pub fn publish(&mut self, id: SlotId, key: Digest) {
        if *self.cached.entry(key).or_insert(id) == id {
            self.slots[id as usize].key = Some(key);
        }
    }

    /// Has a checkpoint evicted before all current ones, unless some sequence has started from it.
    pub fn supersede(&mut self, key: &Digest) {
        let Some(id) = self.find(key) else { return };
        let slot = &mut self.slots[id as usize];
        if slot.ref_count == 0 && !slot.reused {
            self.evictable.remove(&slot.released);
            slot.released.0 = Rank::Superseded;
            self.evictable.insert(slot.released, id);
        }
        if self.evictable.range(..(Rank::Current, 0)).count() > MAX_SUPERSEDED {
            self.evict();
        }
    }

    pub fn release(&mut self, id: SlotId) {
        let slot = &mut self.slots[id as usize];
        slot.ref_count -= 1;
        if slot.ref_count > 0 {
            return;
        }
        self.held_tokens -= slot.tokens;
        if slot.key.is_some() {
            self.clock += 1;
            slot.released = (Rank::Current, self.clock);
            self.evictable.insert(slot.released, id);
            self.evictable_tokens += slot.tokens;
        } else {
            self.set_free(id);
        }
    }

    /// The slots freed since the last call, if the shard has memory to gain from knowing.
    pub fn take_freed(&mut self) -> Vec<SlotId> {
        std::mem::take(&mut self.freed)
    }

    fn fits(&self, more_tokens: usize) -> bool {
        self.budget.tokens.is_none_or(|all| self.held_tokens + more_tokens <= all)
    }

    /// For tokens that fit.
    fn hold_tokens(&mut self, more: usize) {
        self.held_tokens += more;
        while !self.fits(self.evictable_tokens) && self.evict() {}
    }

    fn evict(&mut self) -> bool {
        let Some((_, id)) = self.evictable.pop_first() else { return false };
        let slot = &mut self.slots[id as usize];
        self.evictable_tokens -= slot.tokens;
        if let Some(key) = slot.key.take() {
            self.cached.remove(&key);
        }
        self.set_free(id);
        true
    }

    fn set_free(&mut self, id: SlotId) {
        self.free.push(id);
        self.freed.extend(self.budget.tokens.map(|_| id));
    }
}
