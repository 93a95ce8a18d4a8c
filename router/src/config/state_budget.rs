//! How much of the cache's memory goes to recurrent states.

use crate::types::proto::CacheLayout;
use crate::types::{Problem, format_bytes};

/// A sequence's own, and the checkpoint that it starts from.
const MIN_SLOTS: usize = 2;
/// A request has use for its own, and for checkpoints at a branch point, its prompt's end and its answer's end.
const SLOTS_PER_REQUEST: usize = 4;
/// The prefix cache has use for so many however few requests run at once.
const MIN_USEFUL_SLOTS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StateBudget {
    pub slots: usize,
    /// If there is such a limit: on the lengths of the sequences whose states the slots hold, all together.
    pub tokens: Option<usize>,
}

impl StateBudget {
    /// A third of the slots is left to checkpoints and drafts, so that load does not empty the prefix cache.
    pub fn max_running(&self) -> usize {
        (self.slots * 2 / 3).max(1)
    }
}

/// The slots that `share` bytes hold, or the few that one request needs if those fit `limit` bytes.
pub(super) fn count_slots(layout: &CacheLayout, rows: usize, share: u64, limit: u64) -> Result<usize, Problem> {
    let needed = MIN_SLOTS as u64 * layout.state_bytes;
    if needed > limit {
        let (needed, left) = (format_bytes(needed), format_bytes(limit));
        return Err(Problem::new(
            format!("Too little memory: a request's recurrent states need {needed} and {left} is left for them"),
            "Free some, raise the container's limit, or serve a smaller model",
        ));
    }
    let useful = rows.saturating_mul(SLOTS_PER_REQUEST).max(MIN_USEFUL_SLOTS);
    Ok(((share / layout.state_bytes) as usize).clamp(MIN_SLOTS, useful))
}
