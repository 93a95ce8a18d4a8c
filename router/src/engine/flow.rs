//! What a pause, or a swap of the weights, holds back.

use serde::Deserialize;

/// What a pause does to the answers that have begun. The names are vLLM's.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum PauseMode {
    /// They finish.
    #[default]
    Wait,
    /// They stand still, and go on afterwards.
    Keep,
    /// They fail.
    Abort,
}

#[derive(Clone, Copy, Default)]
pub struct Flow {
    pub paused: Option<PauseMode>,
    pub swapping: bool,
    /// Rises before any answer begins on new weights.
    pub weight_version: u64,
}

impl Flow {
    /// Whether answers that have not begun wait.
    pub(super) fn holds(self) -> bool {
        self.paused.is_some() || self.swapping
    }

    /// Whether the others do too. No answer may mix two models, so before a swap they have to finish.
    pub(super) fn is_frozen(self) -> bool {
        self.paused == Some(PauseMode::Keep) && !self.swapping
    }
}
