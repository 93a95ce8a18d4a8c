//! What a pass of the shard's draft model costs, as a share of the rest of a step.

use super::average::Average;

/// The weight of the latest measurement.
const WEIGHT: f64 = 0.1;
/// After a step in which the shard chose not to draft. So a cost that a stall has inflated is measured again.
const DECAY: f64 = 0.995;

pub struct DraftCost(Average);

impl Default for DraftCost {
    fn default() -> Self {
        Self(Average::new(WEIGHT))
    }
}

impl DraftCost {
    /// Zero until it is measured.
    pub fn get(&self) -> f32 {
        self.0.get().unwrap_or_default() as f32
    }

    /// For a step that left drafts to the shard. `measured` is zero if that made none.
    pub fn step_done(&mut self, measured: f32) {
        match self.0.get() {
            Some(_) if measured > 0.0 => self.0.add(measured.into()),
            // The first pass finds its weights in no cache.
            None if measured > 0.0 => self.0.add(measured.min(0.5).into()),
            _ => self.0.scale(DECAY),
        }
    }
}
