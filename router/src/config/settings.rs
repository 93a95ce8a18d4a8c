//! What the launcher's flags say to the router.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value};

use super::budget;
use super::limits::{ImageLimits, Limits};
use crate::types::proto::{AdapterSource, Model, SamplingDefaults, Watermark};

/// Formats by name, in the place of those that are found.
#[derive(Clone, Default)]
pub struct ParserFlags {
    pub tool_calls: Option<String>,
    pub reasoning: Option<String>,
}

/// How long prompts may keep a decoding sequence from its next token.
#[derive(Clone, Copy, PartialEq)]
pub enum TokenGap {
    /// A few times as long as a step without prompts takes.
    Auto,
    Target(Duration),
    Unlimited,
}

impl TokenGap {
    pub fn is_limited(self) -> bool {
        self != Self::Unlimited
    }
}

#[derive(Clone)]
pub struct ApiKey {
    /// What the log and the metrics call it.
    pub label: Arc<str>,
    pub secret: String,
}

#[derive(Clone)]
pub struct Settings {
    pub model_id: String,
    /// If there are any, a request may call the model nothing else.
    pub served_model_names: Vec<String>,
    /// The checkpoint has to fit each of these `Task::FLAG_VALUES`.
    pub expected_tasks: Vec<String>,
    pub budgets: budget::BudgetFlags,
    pub limits: Limits,
    pub validation_workers: usize,
    pub token_gap: TokenGap,
    pub speculate: Option<usize>,
    pub prefix_caching: bool,
    pub parsers: ParserFlags,
    /// Whether the checkpoint's sampling values are the defaults on the `/v1` routes.
    pub generation_config: bool,
    /// They win over the checkpoint's.
    pub sampling_overrides: SamplingDefaults,
    /// For the chat template, where a request does not set them.
    pub template_variables: Map<String, Value>,
    /// Whether logprobs are the model's own, and not those of the distribution that is sampled from.
    pub raw_logprobs: bool,
    pub watermark: Watermark,
    pub step_timeout: Duration,
    /// For the Python API, whose prompts are a data set's: markdown in them is text, and `max_tokens` only a ceiling.
    pub embedded: bool,
    /// By name.
    pub adapters: Vec<(String, AdapterSource)>,
    pub adapter_api: bool,
    /// The least room for tokens that adapters add.
    pub max_added_tokens: u32,
    /// Requests that may be open beyond `max_concurrent_requests`. They wait in the scheduler's queue.
    pub max_queued_requests: usize,
    pub max_adapter_bytes: Option<u64>,
    pub images: ImageLimits,
    pub max_encoded_image_bytes: Option<u64>,
    /// For all open requests together.
    pub max_request_bytes: usize,
    /// What the limit on open files leaves for clients.
    pub max_connections: usize,
    /// For the responses that `previous_response_id` can name.
    pub max_response_bytes: usize,
    /// Whether every client gets OpenAI's error object under `/v1/`.
    pub openai_errors: bool,
    pub api_keys: Vec<ApiKey>,
    pub cors_allow_origins: Vec<String>,
    /// What TGI reports of its deployment, in `x-compute-type` and `/info`.
    pub compute_type: Option<String>,
    pub docker_label: Option<String>,
}

/// Beside one for each open request.
const SPARE_CONNECTIONS: usize = 4096;
/// The longest draft, with no flag and no draft model.
const DEFAULT_NGRAM_DRAFT: usize = 7;

impl Settings {
    /// The open requests that the flags allow.
    pub fn wanted_requests(&self) -> usize {
        self.budgets.max_concurrent_requests.saturating_add(self.max_queued_requests)
    }

    /// As many of those as leave some connections free, so that held requests cannot lock out /resume and /health.
    pub fn open_requests(&self) -> usize {
        let spare = (self.max_connections / 8).min(SPARE_CONNECTIONS);
        self.wanted_requests().min((self.max_connections - spare) / self.connections_per_place())
    }

    pub fn open_connections(&self) -> usize {
        let requests = self.open_requests() * self.connections_per_place();
        self.max_connections.min(requests.saturating_add(SPARE_CONNECTIONS))
    }

    /// Each API key gets its share of the places even if another has taken them all.
    fn connections_per_place(&self) -> usize {
        self.api_keys.len().clamp(1, 2)
    }

    /// The most tokens in a draft.
    pub fn longest_draft(&self, model: &Model, budgets: &budget::Budgets) -> usize {
        // Only the CPU kernels give the same bits whatever a step holds, and on a GPU a draft also keeps the next step
        // from being launched early. With recurrent layers, each drafted token takes a state slot.
        let is_invariant = model.implementation == "native" && model.cpu_level.is_some();
        let is_harmless = is_invariant && model.pooling.is_none() && budgets.states.is_none();
        self.chosen_draft(model).unwrap_or(if is_harmless { DEFAULT_NGRAM_DRAFT } else { 0 })
    }

    /// Not by default: a drafted token can reach one of a grammar's limits, which fails the request.
    pub fn drafts_under_grammars(&self, model: &Model) -> bool {
        self.chosen_draft(model).is_some()
    }

    /// The longest draft, if the flag or a draft model sets it.
    fn chosen_draft(&self, model: &Model) -> Option<usize> {
        self.speculate.or(model.draft_model.as_ref().map(|draft| draft.longest as usize))
    }

    /// What requests may call the base model. Never empty, and responses give the first.
    pub fn model_names(&self) -> &[String] {
        if self.served_model_names.is_empty() { std::slice::from_ref(&self.model_id) } else { &self.served_model_names }
    }
}
