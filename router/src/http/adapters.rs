//! `/v1/load_lora_adapter` and `/v1/unload_lora_adapter`

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use serde_json::{Value, json};
use tracing::info;
use utoipa::ToSchema;

use super::app::AppState;
use super::body::Body;
use super::response::ErrorResponses;
use crate::types::proto::AdapterSource;
use crate::types::{Error, ValidationError};

#[derive(Deserialize, ToSchema)]
pub struct Load {
    lora_name: String,
    lora_path: String,
    /// Replace the adapter of that name, if there is one. Its open requests finish on the old weights.
    load_inplace: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
pub struct Unload {
    lora_name: String,
}

/// Register and load an adapter; needs --enable-adapter-api
#[utoipa::path(post, path = "/v1/load_lora_adapter", tag = "Adapters", request_body = Load,
    responses((status = 200, body = Object), ErrorResponses))]
pub async fn load(State(app): State<Arc<AppState>>, Body(body): Body<Load>) -> Result<Json<Value>, Error> {
    check_enabled(&app)?;
    let adapters = &app.generator.preprocessor.adapters;
    let is_model = app.settings.model_names().contains(&body.lora_name);
    if is_model && !adapters.has_default() {
        return Err(ValidationError::parameter("lora_name", "a name that is not in use", "the base model's").into());
    }
    let (name, source) =
        ((!is_model).then_some(&*body.lora_name), AdapterSource { path: body.lora_path, revision: None });
    adapters.add(name, source, body.load_inplace == Some(true)).await?;
    info!(name = ?body.lora_name, "Adapter loaded");
    Ok(Json(json!({"loaded": body.lora_name})))
}

/// Remove an adapter once its open requests have ended; needs --enable-adapter-api
#[utoipa::path(post, path = "/v1/unload_lora_adapter", tag = "Adapters", request_body = Unload,
    responses((status = 200, body = Object), ErrorResponses))]
pub async fn unload(State(app): State<Arc<AppState>>, Body(body): Body<Unload>) -> Result<Json<Value>, Error> {
    check_enabled(&app)?;
    app.generator.preprocessor.adapters.remove(&body.lora_name).await?;
    info!(name = ?body.lora_name, "Adapter unloaded");
    Ok(Json(json!({"unloaded": body.lora_name})))
}

pub fn check_enabled(app: &AppState) -> Result<(), ValidationError> {
    let refusal = || ValidationError::Refused("this route needs a server started with --enable-adapter-api".into());
    app.settings.adapter_api.then_some(()).ok_or_else(refusal)
}
