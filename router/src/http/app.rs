//! The state that all routes share.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use metrics_exporter_prometheus::PrometheusHandle;

use super::other_fields::LoggedNames;
use super::response_store::ResponseStore;
use super::swap::Swaps;
use crate::config::{Budgets, Settings};
use crate::pipeline::Generator;
use crate::shards::ShardConnection;
use crate::types::MemoryBudget;
use crate::types::proto::Model;

pub struct AppState {
    pub generator: Generator,
    pub connection: ShardConnection,
    pub memory: Arc<MemoryBudget>,
    pub responses: ResponseStore,
    pub logged_fields: LoggedNames,
    pub logged_models: LoggedNames,
    pub swaps: Swaps,
    /// The requests so far, which numbers them.
    pub requests: AtomicU64,
    pub settings: Settings,
    pub model: Model,
    pub budgets: Budgets,
    pub metrics: PrometheusHandle,
}
