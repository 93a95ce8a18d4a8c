//! An LRU cache of the adapters, or of the encoded images, that the shards hold.
//!
//! A request pins what it needs. What nobody pins stays until its memory is wanted, least recently used first.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, Semaphore};

use crate::shards::ShardConnection;
use crate::types::{Digest, lock};

/// For so long, a request that waits for memory is bypassed by those that need only what is in use anyway.
const MAX_BYPASS_TIME: Duration = Duration::from_secs(30);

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
    load_state: Arc<LoadState>,
}

/// Whether the shards have an entry. They lose all of them in a restart.
#[derive(Default)]
pub struct LoadState {
    /// The shards' epoch, and the digest that loading gave.
    loaded: Mutex<Option<(u64, Digest)>>,
    pub loading: tokio::sync::Mutex<()>,
}

impl LoadState {
    pub fn digest(&self, epoch: u64) -> Option<Digest> {
        lock(&self.loaded).filter(|(loaded_in, _)| *loaded_in == epoch).map(|(_, digest)| digest)
    }

    pub fn set_loaded(&self, epoch: u64, digest: Digest) -> Digest {
        lock(&self.loaded).insert((epoch, digest)).1
    }
}

#[derive(Default)]
struct State {
    entries: HashMap<Digest, Entry>,
    clock: u64,
    waiting_since: Option<Instant>,
}

pub struct AssetCache {
    tracker: Arc<dyn AssetTracker>,
    pub connection: ShardConnection,
    budget: u64,
    state: Mutex<State>,
    /// Requests pin in order of arrival, so that one which has to wait for memory does not starve.
    queue_head: tokio::sync::Mutex<()>,
    unpinned: Notify,
    pub loaders: Arc<Semaphore>,
}

/// Keeps an entry from being dropped.
pub struct Pin {
    pub cache: Arc<AssetCache>,
    key: Digest,
    /// What the shard knows it by.
    pub id: u64,
    pub load_state: Arc<LoadState>,
}

impl AssetCache {
    pub fn new(tracker: Arc<dyn AssetTracker>, connection: ShardConnection, budget: u64, loaders: usize) -> Arc<Self> {
        let (state, queue_head, unpinned) = Default::default();
        Arc::new(Self {
            tracker,
            connection,
            budget,
            state,
            queue_head,
            unpinned,
            loaders: Arc::new(Semaphore::new(loaders)),
        })
    }

    /// All at once, so that two requests never hold a part each. What exceeds the whole budget waits to be alone.
    pub async fn pin(self: &Arc<Self>, wanted: &[(Digest, u64)]) -> Vec<Pin> {
        if let Some(pins) = self.try_pin(wanted, false) {
            return pins;
        }
        let _head = self.queue_head.lock().await;
        self.state().waiting_since = Some(Instant::now());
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

    fn try_pin(self: &Arc<Self>, wanted: &[(Digest, u64)], is_queue_head: bool) -> Option<Vec<Pin>> {
        let mut state = self.state();
        let State { entries, clock, waiting_since } = &mut *state;
        let all_pinned = wanted.iter().all(|(key, _)| entries.get(key).is_some_and(|entry| entry.pins > 0));
        let may_bypass = all_pinned && waiting_since.is_some_and(|since| since.elapsed() < MAX_BYPASS_TIME);
        if !is_queue_head && !may_bypass {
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
                || Entry { id: self.tracker.new_asset_id(), bytes, pins: 0, last_used: 0, load_state: Arc::default() };
            let entry = entries.entry(key).or_insert_with(fresh);
            (entry.pins, entry.last_used) = (entry.pins + 1, *clock);
            Pin { cache: self.clone(), key, id: entry.id, load_state: entry.load_state.clone() }
        };
        Some(wanted.iter().map(pin).collect())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if let Some(entry) = self.cache.state().entries.get_mut(&self.key) {
            entry.pins -= 1;
        }
        // Only the head of the queue waits, and a permit is kept for it.
        self.cache.unpinned.notify_one();
    }
}
