//! What the shard keeps loaded for requests: adapters, or encoded images.
//!
//! A request pins what it needs. What nobody pins stays until its memory is wanted, least recently used first.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, Semaphore};

use crate::shards::Link;
use crate::types::{Digest, lock};

/// For so long, a request that waits for memory is passed by those that need only what is in use anyway.
const MAY_PASS_FOR: Duration = Duration::from_secs(30);

/// What the cache needs of the engine.
pub trait AssetTracker: Send + Sync {
    /// Never reused, by adapters or by images.
    fn new_asset_id(&self) -> u64;
    /// Tells the shards to free an asset, after every row that uses it.
    fn evict(&self, id: u64);
}

struct Entry {
    id: u64,
    bytes: u64,
    pins: usize,
    last_used: u64,
    slot: Arc<Slot>,
}

/// Whether the shards have an entry. They lose all of them in a restart.
#[derive(Default)]
pub struct Slot {
    /// The shards' epoch, and the digest that loading gave.
    loaded: Mutex<Option<(u64, Digest)>>,
    pub loading: tokio::sync::Mutex<()>,
}

impl Slot {
    pub fn digest(&self, epoch: u64) -> Option<Digest> {
        lock(&self.loaded).filter(|(loaded_in, _)| *loaded_in == epoch).map(|(_, digest)| digest)
    }

    pub fn fill(&self, epoch: u64, digest: Digest) -> Digest {
        lock(&self.loaded).insert((epoch, digest)).1
    }
}

#[derive(Default)]
struct State {
    entries: HashMap<Digest, Entry>,
    clock: u64,
    turn_since: Option<Instant>,
}

pub struct Residency {
    tracker: Arc<dyn AssetTracker>,
    pub link: Link,
    budget: u64,
    state: Mutex<State>,
    /// Requests pin in order of arrival, so that one which has to wait for memory is not passed forever.
    turn: tokio::sync::Mutex<()>,
    unpinned: Notify,
    pub loaders: Arc<Semaphore>,
}

/// Keeps an entry from being dropped.
pub struct Pin {
    pub residency: Arc<Residency>,
    key: Digest,
    /// What the shard knows it by.
    pub id: u64,
    pub slot: Arc<Slot>,
}

impl Residency {
    pub fn new(tracker: Arc<dyn AssetTracker>, link: Link, budget: u64, loaders: usize) -> Arc<Self> {
        let (state, turn, unpinned) = Default::default();
        Arc::new(Self { tracker, link, budget, state, turn, unpinned, loaders: Arc::new(Semaphore::new(loaders)) })
    }

    /// All at once, so that two requests never hold a part each. What exceeds the whole budget waits to be alone.
    pub async fn pin(self: &Arc<Self>, wanted: &[(Digest, u64)]) -> Vec<Pin> {
        if let Some(pins) = self.try_pin(wanted, false) {
            return pins;
        }
        let _turn = self.turn.lock().await;
        self.state().turn_since = Some(Instant::now());
        loop {
            if let Some(pins) = self.try_pin(wanted, true) {
                return pins;
            }
            self.unpinned.notified().await;
        }
    }

    /// Drops an entry now, unless it is pinned; then it goes when its memory is wanted.
    pub fn evict(&self, key: &Digest) {
        let mut state = self.state();
        if let Some(entry) = state.entries.get(key).filter(|entry| entry.pins == 0) {
            self.tracker.evict(entry.id);
            state.entries.remove(key);
        }
    }

    fn try_pin(self: &Arc<Self>, wanted: &[(Digest, u64)], has_turn: bool) -> Option<Vec<Pin>> {
        let mut state = self.state();
        let State { entries, clock, turn_since } = &mut *state;
        let all_pinned = wanted.iter().all(|(key, _)| entries.get(key).is_some_and(|entry| entry.pins > 0));
        let may_pass = all_pinned && turn_since.is_some_and(|since| since.elapsed() < MAY_PASS_FOR);
        if !has_turn && !may_pass {
            return None;
        }
        let distinct: HashMap<Digest, u64> = wanted.iter().copied().collect();
        let others = || entries.iter().filter(|(key, _)| !distinct.contains_key(*key));
        let pinned: u64 = others().filter(|(_, entry)| entry.pins > 0).map(|(_, entry)| entry.bytes).sum();
        let mut used = pinned + distinct.values().sum::<u64>();
        if used > self.budget && pinned > 0 {
            return None;
        }

        let mut idle: Vec<_> =
            others().filter(|(_, e)| e.pins == 0).map(|(key, e)| (e.last_used, e.bytes, *key)).collect();
        idle.sort_unstable();
        for (_, bytes, key) in idle.into_iter().rev() {
            used += bytes;
            if used > self.budget
                && let Some(entry) = entries.remove(&key)
            {
                self.tracker.evict(entry.id);
            }
        }

        *clock += 1;
        let pin = |&(key, bytes): &(Digest, u64)| {
            let fresh =
                || Entry { id: self.tracker.new_asset_id(), bytes, pins: 0, last_used: 0, slot: Arc::default() };
            let entry = entries.entry(key).or_insert_with(fresh);
            (entry.pins, entry.last_used) = (entry.pins + 1, *clock);
            Pin { residency: self.clone(), key, id: entry.id, slot: entry.slot.clone() }
        };
        Some(wanted.iter().map(pin).collect())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if let Some(entry) = self.residency.state().entries.get_mut(&self.key) {
            entry.pins -= 1;
        }
        // Only the request whose turn it is waits, and a permit is kept for it.
        self.residency.unpinned.notify_one();
    }
}
