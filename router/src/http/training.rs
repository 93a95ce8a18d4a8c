//! The routes for a trainer that samples from the server: pausing, new weights, and what TRL's clients read.

use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};
use tracing::info;
use utoipa::ToSchema;

use super::adapters::check_enabled;
use super::app::AppState;
use super::body::Body;
use super::response::ErrorResponses;
use crate::engine::PauseMode;
use crate::types::proto::AdapterSource;
use crate::types::{Error, ValidationError};

/// Unlike other GETs, these need the API key.
pub const PRIVATE_GETS: [&str; 3] = ["/server_info", "/is_paused", "/get_world_size"];
/// vLLM's, for weights that come over NCCL.
const TRANSFER_ROUTES: [&str; 4] =
    ["/init_weight_transfer_engine", "/start_weight_update", "/update_weights", "/finish_weight_update"];
/// For the limits on adapters that vLLM has and TRL checks.
const UNLIMITED: i32 = i32::MAX;

#[derive(Deserialize)]
pub struct Pause {
    #[serde(default)]
    mode: PauseMode,
    clear_cache: Option<String>,
}

#[derive(Deserialize, ToSchema)]
pub struct UpdateWeights {
    /// A folder on the server's disk.
    model_path: String,
}

pub fn routes() -> Router<Arc<AppState>> {
    let refused =
        TRANSFER_ROUTES.into_iter().fold(Router::new(), |routes, path| routes.route(path, post(refuse_transfer)));
    refused
        .route("/update_weights_from_disk", post(update_weights))
        .route("/pause", post(pause))
        .route("/resume", post(resume))
        .route("/is_paused", get(is_paused))
        .route("/reset_prefix_cache", post(reset_prefix_cache))
        .route("/server_info", get(server_info))
        .route("/get_world_size", get(world_size))
}

/// Hold new answers back until /resume; needs --enable-adapter-api
#[utoipa::path(post, path = "/pause", tag = "Training", responses((status = 200, body = Object), ErrorResponses), params(
    ("mode" = Option<String>, Query, description = "Answers that have begun finish (`wait`), stand still (`keep`) or fail (`abort`)"),
    ("clear_cache" = Option<bool>, Query, description = "Reset the prefix cache too; true by default"),
))]
pub async fn pause(
    State(app): State<Arc<AppState>>,
    query: Result<Query<Pause>, QueryRejection>,
) -> Result<Json<Value>, Error> {
    check_enabled(&app)?;
    let Query(Pause { mode, clear_cache }) = query.map_err(|error| ValidationError::Refused(error.body_text()))?;
    // Python's HTTP clients write `False`.
    let clear_cache = match clear_cache.map(|given| given.to_lowercase()).as_deref() {
        None | Some("true" | "1") => true,
        Some("false" | "0") => false,
        Some(given) => {
            return Err(ValidationError::parameter("clear_cache", "true or false", format!("{given:.40}")).into());
        }
    };
    app.generator.engine.change_flow(|flow| flow.paused = Some(mode));
    if clear_cache {
        app.generator.preprocessor.reset_prefix_cache();
    }
    info!(?mode, "Paused until /resume");
    app.generator.engine.still().await;
    Ok(Json(json!({"status": "paused"})))
}

/// End a pause; needs --enable-adapter-api
#[utoipa::path(post, path = "/resume", tag = "Training", responses((status = 200, body = Object), ErrorResponses))]
pub async fn resume(State(app): State<Arc<AppState>>) -> Result<Json<Value>, Error> {
    check_enabled(&app)?;
    app.generator.engine.change_flow(|flow| flow.paused = None);
    info!("Resumed");
    Ok(Json(json!({"status": "resumed"})))
}

/// Whether /pause is in force; needs --enable-adapter-api
#[utoipa::path(get, path = "/is_paused", tag = "Training", responses((status = 200, body = Object), ErrorResponses))]
pub async fn is_paused(State(app): State<Arc<AppState>>) -> Result<Json<Value>, Error> {
    check_enabled(&app)?;
    Ok(Json(json!({"is_paused": app.generator.engine.flow().paused.is_some()})))
}

/// Have later requests find nothing that is cached now; needs --enable-adapter-api
#[utoipa::path(post, path = "/reset_prefix_cache", tag = "Training",
    responses((status = 200, body = Object), ErrorResponses))]
pub async fn reset_prefix_cache(State(app): State<Arc<AppState>>) -> Result<Json<Value>, Error> {
    check_enabled(&app)?;
    app.generator.preprocessor.reset_prefix_cache();
    Ok(Json(json!({"success": true})))
}

/// Serve another checkpoint of the same model, once the answers that have begun are done; needs --enable-adapter-api
#[utoipa::path(post, path = "/update_weights_from_disk", tag = "Training", request_body = UpdateWeights,
    responses((status = 200, body = Object), ErrorResponses))]
pub async fn update_weights(
    State(app): State<Arc<AppState>>,
    Body(body): Body<UpdateWeights>,
) -> Result<Json<Value>, Error> {
    check_enabled(&app)?;
    if body.model_path.is_empty() {
        return Err(ValidationError::parameter("model_path", "a folder", "\"\"").into());
    }
    let swapped = app.swaps.swap(AdapterSource { path: body.model_path, revision: None }).await?;
    Ok(Json(json!({"success": true, "revision": swapped.weights.revision, "weight_version": swapped.version})))
}

async fn refuse_transfer() -> Error {
    let reason =
        "weights cannot be sent over NCCL: save them, and call /update_weights_from_disk or /v1/load_lora_adapter";
    ValidationError::Refused(reason.into()).into()
}

/// The number of shards; needs --enable-adapter-api
#[utoipa::path(get, path = "/get_world_size", tag = "Training", responses((status = 200, body = Object), ErrorResponses))]
pub async fn world_size(State(app): State<Arc<AppState>>) -> Result<Json<Value>, Error> {
    check_enabled(&app)?;
    Ok(Json(json!({"world_size": app.model.shards})))
}

/// The settings that trainers check, in vLLM's form; needs --enable-adapter-api
#[utoipa::path(get, path = "/server_info", tag = "Training", responses((status = 200, body = Object), ErrorResponses))]
pub async fn server_info(State(app): State<Arc<AppState>>) -> Result<Json<Value>, Error> {
    check_enabled(&app)?;
    let (AppState { settings, model, budgets, .. }, swapped) = (&*app, app.swaps.last());
    let config = json!({
        "model_config": {
            "model": swapped.as_ref().map_or(&settings.model_id, |swapped| &swapped.weights.path),
            "dtype": format!("torch.{}", model.dtype),
            "max_model_len": budgets.total.tokens,
            "max_logprobs": settings.limits.top_tokens.max,
            "logprobs_mode": if settings.raw_logprobs { "raw_logprobs" } else { "processed_logprobs" },
            "return_sampling_mask": false,
        },
        "cache_config": {"enable_prefix_caching": settings.prefix_caching},
        "parallel_config": {"tensor_parallel_size": model.shards, "data_parallel_size": 1},
        "lora_config": {"max_lora_rank": UNLIMITED, "max_loras": UNLIMITED},
        "weight_transfer_config": null,
    });
    Ok(Json(json!({"vllm_config": config, "weight_version": swapped.map_or(0, |swapped| swapped.version)})))
}
