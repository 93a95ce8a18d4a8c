//! What a pass of the shard's draft model costs, as a share of the rest of a step.

/// The weight of the latest measurement.
const WEIGHT: f32 = 0.1;
/// After a step in which the shard chose not to draft. So a cost that a stall has inflated is measured again.
const DECAY: f32 = 0.995;

#[derive(Default)]
pub struct DraftCost(Option<f32>);

impl DraftCost {
    /// Zero until it is measured.
    pub fn get(&self) -> f32 {
        self.0.unwrap_or_default()
    }

    /// For a step that left drafts to the shard. `measured` is zero if that made none.
    pub fn step_done(&mut self, measured: f32) {
        self.0 = match self.0 {
            Some(cost) if measured > 0.0 => Some(cost + WEIGHT * (measured.min(2.0 * cost) - cost)),
            // The first pass finds its weights in no cache.
            None if measured > 0.0 => Some(measured.min(0.5)),
            cost => cost.map(|cost| cost * DECAY),
        };
    }
}
