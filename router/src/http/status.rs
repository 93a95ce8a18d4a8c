//! The routes that describe the server.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::App;

pub async fn health(State(app): State<Arc<App>>) -> Response {
    if app.generator.engine.is_running() {
        return StatusCode::OK.into_response();
    }
    (StatusCode::SERVICE_UNAVAILABLE, Json(json!({"error": "unhealthy", "error_type": "healthcheck"}))).into_response()
}

pub async fn info(State(app): State<Arc<App>>) -> Json<Value> {
    let App { settings, model, budgets, .. } = &*app;
    Json(json!({
        "model_id": settings.model_id,
        "model_sha": model.sha,
        "model_pipeline_tag": model.pipeline_tag,
        "max_concurrent_requests": settings.budgets.max_concurrent_requests,
        "max_best_of": 1,
        "max_stop_sequences": settings.max_stop_sequences,
        "max_input_tokens": budgets.input.tokens,
        "max_total_tokens": budgets.total.tokens,
        "validation_workers": settings.validation_workers,
        "max_client_batch_size": settings.max_client_batch_size,
        // Clients look for this name to learn which API they face.
        "router": "text-generation-router",
        "version": env!("CARGO_PKG_VERSION"),
        "sha": null,
        "docker_label": null,
        "max_batch_prefill_tokens": budgets.prefill.tokens,
        "max_batch_total_tokens": budgets.cache.tokens,
        "model_family": model.family,
        "model_implementation": model.implementation,
        "model_device_type": model.device,
        "model_dtype": model.dtype,
        "backend": model.backend,
    }))
}

pub async fn models(State(app): State<Arc<App>>) -> Json<Value> {
    let base = &app.settings.model_id;
    let entry =
        |id: &str, parent| json!({"id": id, "object": "model", "created": 0, "owned_by": base, "parent": parent});
    let adapters = app.generator.intake.adapters.names().into_iter().map(|name| entry(&name, Some(base)));
    let models: Value = std::iter::once(entry(base, None)).chain(adapters).collect();
    Json(json!({"object": "list", "data": models}))
}

pub async fn metrics(State(app): State<Arc<App>>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], app.metrics.render())
}
