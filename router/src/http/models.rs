//! `/v1/models` and `/v1/models/{id}`, for OpenAI's clients and Anthropic's.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use serde::Serialize;
use utoipa::ToSchema;

use super::api::is_anthropic_client;
use super::app::AppState;
use super::errors::OpenAiErrorBody;
use crate::types::{Error, ValidationError};

#[derive(Serialize, ToSchema)]
pub struct Models {
    object: &'static str,
    data: Vec<ModelEntry>,
    /// With an `anthropic-version` header. There is only one page.
    #[serde(skip_serializing_if = "Option::is_none")]
    has_more: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub struct ModelEntry {
    id: String,
    object: &'static str,
    created: u64,
    owned_by: String,
    /// For an adapter, the base model.
    parent: Option<String>,
    #[serde(flatten)]
    #[schema(ignore)]
    anthropic: Option<AnthropicFields>,
}

#[derive(Serialize, ToSchema)]
struct AnthropicFields {
    r#type: &'static str,
    display_name: String,
    created_at: &'static str,
    lifecycle: &'static str,
    max_input_tokens: usize,
}

fn entries(app: &AppState, headers: &HeaderMap) -> Vec<ModelEntry> {
    let base = &app.settings.model_id;
    let entry = |id: String, parent| ModelEntry {
        anthropic: is_anthropic_client(headers).then(|| AnthropicFields {
            r#type: "model",
            display_name: id.clone(),
            created_at: "1970-01-01T00:00:00Z",
            lifecycle: "active",
            max_input_tokens: app.budgets.input.tokens,
        }),
        id,
        object: "model",
        created: 0,
        owned_by: base.clone(),
        parent,
    };
    let adapters = app.generator.preprocessor.adapters.names().into_iter().map(|name| entry(name, Some(base.clone())));
    std::iter::once(entry(base.clone(), None)).chain(adapters).collect()
}

/// The model and its adapters
#[utoipa::path(get, path = "/v1/models", tag = "OpenAI", responses((status = 200, body = Models)))]
pub async fn models(State(app): State<Arc<AppState>>, headers: HeaderMap) -> Json<Models> {
    let has_more = is_anthropic_client(&headers).then_some(false);
    Json(Models { object: "list", data: entries(&app, &headers), has_more })
}

/// The model, or one adapter
#[utoipa::path(get, path = "/v1/models/{id}", tag = "OpenAI", params(("id" = String, Path)), responses(
    (status = 200, body = ModelEntry),
    (status = 400, description = "The id is not UTF-8", body = OpenAiErrorBody),
    (status = 404, description = "There is no such model", body = OpenAiErrorBody),
))]
pub async fn model(
    State(app): State<Arc<AppState>>,
    Path(id): Path<String>,
    headers: HeaderMap,
) -> Result<Json<ModelEntry>, Error> {
    let found = entries(&app, &headers).into_iter().find(|entry| entry.id == id);
    let message = format!("there is no `model` {:?}; /v1/models lists them", format!("{id:.200}"));
    Ok(Json(found.ok_or(ValidationError::NotFound { code: "model_not_found", message })?))
}
