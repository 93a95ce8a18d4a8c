//! `shardline download-weights`: fills the hub's cache, so that a start needs no network.

use shardline_router::types::Problem;
use tracing::{info, warn};

use super::inspect;
use crate::cli::Flags;

pub async fn run(flags: &Flags) -> Result<(), Vec<Problem>> {
    let description = inspect::check(flags, false).await?.description;
    let has_weights = description.model.is_some_and(|model| model.weight_bytes > 0);
    if !has_weights || description.text.is_none() || description.adapters.len() < flags.adapters.len() {
        return Err(description.problems);
    }
    // The machine that downloads need not be one that could serve.
    description.problems.iter().for_each(|problem| warn!("It would not start here: {problem}"));
    info!("All that {} needs is on this machine", flags.model_id.as_deref().unwrap_or_default());
    Ok(())
}
