//! The routes that describe the server.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{Html, IntoResponse, Redirect, Response};
use serde::Serialize;
use utoipa::ToSchema;

use super::app::AppState;
use super::response::ErrorBody;
use crate::telemetry;
use crate::types::proto::Pooling;
use crate::types::{MediaKind, Task};

/// Readiness: whether the shards are up. Also at `/ping` and `/`
#[utoipa::path(get, path = "/health", tag = "Status", responses((status = 200), (status = 503, body = ErrorBody)))]
pub async fn health(State(app): State<Arc<AppState>>) -> Response {
    // A swap is planned, and requests queue through it.
    if app.connection.epoch().is_some() || app.generator.engine.flow().swapping {
        return StatusCode::OK.into_response();
    }
    let body = ErrorBody { error: "unhealthy".into(), error_type: "healthcheck" };
    (StatusCode::SERVICE_UNAVAILABLE, Json(body)).into_response()
}

/// Sends a browser to the playground. For any other client, this is the readiness probe.
pub async fn root(app: State<Arc<AppState>>, headers: HeaderMap) -> impl IntoResponse {
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    // Java's HTTP client asks for HTML by default.
    let is_browser = header(header::ACCEPT).contains("text/html") && !header(header::USER_AGENT).starts_with("Java");
    // Relative, so that it also works under a proxy's prefix.
    let response = if is_browser { Redirect::temporary("playground").into_response() } else { health(app).await };
    ([(header::VARY, "accept")], response)
}

/// Liveness: it answers during a shard's restart too
#[utoipa::path(get, path = "/live", tag = "Status", responses((status = 200)))]
pub async fn live() {}

#[derive(Serialize, ToSchema)]
pub struct Version {
    version: &'static str,
}

/// Shardline's version
#[utoipa::path(get, path = "/version", tag = "Status", responses((status = 200, body = Version)))]
pub async fn version() -> Json<Version> {
    Json(Version { version: env!("CARGO_PKG_VERSION") })
}

#[derive(Serialize, ToSchema)]
struct Info<'a> {
    model_id: &'a str,
    model_sha: Option<&'a str>,
    model_pipeline_tag: Option<&'a str>,
    max_concurrent_requests: usize,
    max_best_of: usize,
    max_stop_sequences: usize,
    max_input_tokens: usize,
    max_total_tokens: usize,
    validation_workers: usize,
    max_client_batch_size: usize,
    /// Clients look for TGI's name here to learn which API they face.
    router: &'a str,
    version: &'a str,
    sha: Option<&'a str>,
    docker_label: Option<&'a str>,
    max_top_n_tokens: usize,
    max_batch_prefill_tokens: usize,
    max_batch_total_tokens: usize,
    model_family: &'a str,
    model_implementation: &'a str,
    /// What that implementation lacks beside a native one.
    model_limitations: &'a [String],
    /// Of the KV cache. Zero for a model that keeps states alone.
    cache_pages: usize,
    /// For recurrent states and their checkpoints. Zero for a model that has none.
    state_slots: usize,
    model_device_type: &'a str,
    model_dtype: &'a str,
    quantization: Option<&'a str>,
    backend: &'a str,
    num_shard: u32,
    speculate: usize,
    /// In words; null if there is none.
    draft_model: Option<&'a str>,
    takes_images: bool,
    /// The formats that were found or given; null if there is none.
    tool_call_parser: Option<&'a str>,
    reasoning_parser: Option<&'a str>,
    /// `generate`, `embed`, `rerank` or `classify`.
    task: &'a str,
    /// Null for a model that generates.
    pooling: Option<PoolingInfo<'a>>,
}

#[derive(Serialize, ToSchema)]
struct PoolingInfo<'a> {
    description: &'a str,
    /// Of an embedding; or the number of labels.
    dimensions: u32,
    normalized: bool,
    labels: &'a [String],
    /// Whether sentence-transformers gives this reranker's logits, and not their sigmoids.
    reports_logits: bool,
    prompts: BTreeMap<&'a str, &'a str>,
    default_prompt_name: Option<&'a str>,
    max_inputs: usize,
}

impl<'a> PoolingInfo<'a> {
    fn new(model: &'a Pooling, max_inputs: usize) -> Self {
        Self {
            description: &model.description,
            dimensions: model.dimensions,
            normalized: model.normalized,
            labels: &model.labels,
            reports_logits: model.reports_logits,
            prompts: model.prompts.iter().map(|(name, text)| (name.as_str(), text.as_str())).collect(),
            default_prompt_name: model.default_prompt.as_deref(),
            max_inputs,
        }
    }
}

/// The model, the limits, and how it runs
#[utoipa::path(get, path = "/info", tag = "Status", responses((status = 200, body = Info)))]
pub async fn info(State(app): State<Arc<AppState>>) -> Response {
    let AppState { settings, model, budgets, .. } = &*app;
    let info = Info {
        model_id: &settings.model_id,
        model_sha: model.sha.as_deref().filter(|_| app.swaps.last().is_none()),
        model_pipeline_tag: model.pipeline_tag.as_deref(),
        max_concurrent_requests: settings.budgets.max_concurrent_requests,
        max_best_of: settings.limits.best_of.max,
        max_stop_sequences: settings.limits.stops.max,
        max_input_tokens: budgets.input.tokens,
        max_total_tokens: budgets.total.tokens,
        validation_workers: settings.validation_workers,
        max_client_batch_size: settings.limits.prompts.max,
        router: "text-generation-router",
        version: env!("CARGO_PKG_VERSION"),
        sha: None,
        docker_label: settings.docker_label.as_deref(),
        max_top_n_tokens: settings.limits.top_tokens.max,
        max_batch_prefill_tokens: budgets.prefill.tokens,
        max_batch_total_tokens: budgets.cache.tokens,
        model_family: &model.family,
        model_implementation: &model.implementation,
        model_limitations: &model.limitations,
        cache_pages: budgets.pages,
        state_slots: budgets.states.map_or(0, |states| states.slots),
        model_device_type: &model.device,
        model_dtype: &model.dtype,
        quantization: model.quantization.as_deref(),
        backend: &model.backend,
        num_shard: model.shards,
        speculate: settings.longest_draft(model, budgets),
        draft_model: model.draft_model.as_ref().map(|draft| draft.description.as_str()),
        tool_call_parser: app.generator.preprocessor.tokenizer.chat.tool_call_parser(),
        reasoning_parser: app.generator.preprocessor.tokenizer.chat.reasoning_parser(),
        task: Task::of(model.pooling.as_ref()).name(),
        pooling: model.pooling.as_ref().map(|pooling| PoolingInfo::new(pooling, settings.limits.pooled_inputs.max)),
        takes_images: MediaKind::Image.of(model.vision.as_ref()).is_ok(),
    };
    Json(info).into_response()
}

/// Prometheus metrics
#[utoipa::path(get, path = "/metrics", tag = "Status", responses((status = 200, body = String)))]
pub async fn metrics(State(app): State<Arc<AppState>>) -> impl IntoResponse {
    let (ready, adapters) = (app.connection.epoch().is_some(), &app.generator.preprocessor.adapters);
    telemetry::metrics::request_memory(app.memory.used());
    let text = telemetry::metrics::render(&app.metrics, ready, adapters.names().len(), &adapters.in_use());
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text)
}

pub async fn playground() -> Html<&'static str> {
    Html(include_str!("../../assets/playground.html"))
}
