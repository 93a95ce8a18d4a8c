//! The sequences that wait for a place in the batch, and whose turn it is.
//!
//! The API key with the fewest running sequences goes first, or of two with as many, the one that has had fewer
//! tokens. Its requests go by priority, then by how few of their sequences run, and then by arrival.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use super::running::RunningSequence;
use super::sequence::Sequence;
use crate::types::{Caller, RequestId};

/// Once so many sequences have been admitted ahead of a key's oldest request, it is next whatever its priority or size.
const MAX_OVERTAKES: usize = 64;

#[derive(Default)]
struct KeyQueue {
    /// By HTTP request, and so by arrival. None is empty.
    requests: BTreeMap<u64, VecDeque<Sequence>>,
    /// Tokens computed, from the level of the other keys when it last became active.
    served: usize,
    overtakes: usize,
}

/// A request's claim to the next place, for its first waiting sequence. The least goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    key_running: usize,
    key_served: usize,
    key: usize,
    pub may_wait: bool,
    priority: i64,
    request_running: usize,
    request: u64,
}

impl Turn {
    /// Whether it has as good a claim as an `earlier` turn, but for its arrival.
    pub fn ties_with(&self, earlier: &Self) -> bool {
        self.key == earlier.key && self.priority == earlier.priority && self.request_running <= earlier.request_running
    }

    /// The running sequence that has to give up its place: the youngest of a key, or else of a request, that would
    /// still have at least as many as this one. So the oldest sequence is never chosen.
    pub fn victim(&self, running: &[RunningSequence]) -> Option<usize> {
        let counts = Counts::of(running);
        let excess = |Sequence { caller, priority, .. }: &Sequence| {
            let (of_key, of_request) = (counts.of_key(caller.key), counts.of_request(caller.request));
            let has_more = match caller.key == self.key {
                true => *priority >= self.priority && of_request > self.request_running + 1,
                false => of_key > self.key_running + 1,
            };
            has_more.then_some((of_key, of_request))
        };
        let mut seen = HashSet::new();
        let candidates = running.iter().enumerate().filter(|(_, run)| !seen.insert(run.sequence.caller.key));
        candidates.filter_map(|(index, run)| Some((excess(&run.sequence)?, index))).max().map(|(_, index)| index)
    }
}

/// Of the running sequences.
#[derive(Default)]
struct Counts {
    by_key: HashMap<usize, usize>,
    by_request: HashMap<u64, usize>,
}

impl Counts {
    fn of(running: &[RunningSequence]) -> Self {
        let mut counts = Self::default();
        for Caller { key, request, .. } in running.iter().map(|run| &run.sequence.caller) {
            *counts.by_key.entry(*key).or_default() += 1;
            *counts.by_request.entry(*request).or_default() += 1;
        }
        counts
    }

    fn of_key(&self, key: usize) -> usize {
        self.by_key.get(&key).copied().unwrap_or(0)
    }

    fn of_request(&self, request: u64) -> usize {
        self.by_request.get(&request).copied().unwrap_or(0)
    }
}

#[derive(Default)]
pub struct Queue {
    keys: BTreeMap<usize, KeyQueue>,
    /// Each sequence's key and request.
    places: HashMap<RequestId, (usize, u64)>,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.places.len()
    }

    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Sequence> {
        self.keys.values().flat_map(|key| key.requests.values()).flatten()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Sequence> {
        self.keys.values_mut().flat_map(|key| key.requests.values_mut()).flatten()
    }

    pub fn push(&mut self, sequence: Sequence, running: &[RunningSequence]) {
        let Caller { key, request, .. } = sequence.caller;
        self.places.insert(sequence.id, (key, request));
        // An idle key saves up no claim.
        let is_active = |key: usize, own: &KeyQueue| {
            !own.requests.is_empty() || running.iter().any(|run| run.sequence.caller.key == key)
        };
        let level = self.keys.iter().filter(|(key, own)| is_active(**key, own)).map(|(_, own)| own.served).min();
        let own = self.keys.entry(key).or_default();
        own.served = own.served.max(level.unwrap_or(0));
        let siblings = own.requests.entry(request).or_default();
        siblings.insert(siblings.partition_point(|other| other.id < sequence.id), sequence);
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Sequence> {
        let (key, request) = self.places.remove(&id)?;
        let requests = &mut self.keys.get_mut(&key)?.requests;
        let siblings = requests.get_mut(&request)?;
        let sequence = siblings.remove(siblings.binary_search_by_key(&id, |sequence| sequence.id).ok()?);
        if siblings.is_empty() {
            requests.remove(&request);
        }
        sequence
    }

    pub fn charge(&mut self, key: usize, tokens: usize) {
        self.keys.entry(key).or_default().served += tokens;
    }

    /// One for each request, in order.
    pub fn turns(&self, running: &[RunningSequence]) -> Vec<Turn> {
        let (counts, mut turns) = (Counts::of(running), Vec::new());
        for (&key, own) in &self.keys {
            let overdue = own.oldest_stalled(&counts).filter(|_| own.overtakes >= MAX_OVERTAKES);
            turns.extend(own.requests.iter().map(|(&request, siblings)| Turn {
                key_running: counts.of_key(key),
                key_served: own.served,
                key,
                may_wait: Some(request) != overdue,
                priority: siblings[0].priority,
                request_running: counts.of_request(request),
                request,
            }));
        }
        turns.sort();
        turns
    }

    pub fn peek(&mut self, turn: &Turn) -> Option<&mut Sequence> {
        self.keys.get_mut(&turn.key)?.requests.get_mut(&turn.request)?.front_mut()
    }

    /// The sequence that `peek` gave, to be admitted beside the `running` ones.
    pub fn take(&mut self, turn: &Turn, running: &[RunningSequence]) -> Option<Sequence> {
        let own = self.keys.get_mut(&turn.key)?;
        let overtakes = own.oldest_stalled(&Counts::of(running)).is_some_and(|oldest| oldest != turn.request);
        own.overtakes = if overtakes { own.overtakes + 1 } else { 0 };
        let id = own.requests.get(&turn.request)?.front()?.id;
        self.remove(id)
    }
}

impl KeyQueue {
    /// The oldest request of which nothing runs.
    fn oldest_stalled(&self, counts: &Counts) -> Option<u64> {
        self.requests.keys().copied().find(|&request| counts.of_request(request) == 0)
    }
}
