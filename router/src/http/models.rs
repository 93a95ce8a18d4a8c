//! What a request's `model` means, and the lists of `/v1/models` for OpenAI's clients and Anthropic's.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use serde::Serialize;
use tracing::warn;
use utoipa::ToSchema;

use super::api::is_anthropic_client;
use super::app::AppState;
use super::errors::OpenAiErrorBody;
use crate::types::{Error, ValidationError};

/// What answers a request.
pub struct ServedModel {
    /// For the response.
    pub name: String,
    pub adapter: Option<String>,
}

impl ServedModel {
    /// `adapter_id` wins, and is checked when the adapter is acquired.
    pub fn of(app: &AppState, model: Option<&str>, adapter_id: Option<&str>) -> Result<Self, ValidationError> {
        let names = app.settings.model_names();
        let is_adapter = |name: &&str| app.generator.preprocessor.adapters.was_registered(name);
        let adapter = adapter_id.or(model.filter(is_adapter)).map(String::from);
        let name = adapter.clone().unwrap_or_else(|| names[0].clone());
        let is_unknown =
            |given: &&str| !given.is_empty() && !is_adapter(given) && !names.iter().any(|own| own == given);
        if let Some(unknown) = model.filter(is_unknown) {
            if !app.settings.served_model_names.is_empty() {
                return Err(not_found(unknown));
            }
            // Clients have to send something, and TGI's send "tgi".
            if let Some(unknown) = app.logged_models.first_use(unknown).filter(|unknown| unknown != "tgi") {
                warn!(
                    "A request names the unknown model {unknown:?}, and {:?} answers it; with --served-model-name it \
                     would get a 404",
                    format!("{name:.200}")
                );
            }
        }
        Ok(Self { name, adapter })
    }
}

fn not_found(name: &str) -> ValidationError {
    let message = format!("there is no `model` {:?}; /v1/models lists them", format!("{name:.200}"));
    ValidationError::NotFound { code: "model_not_found", message }
}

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
    /// Of a request's prompt and answer together.
    max_model_len: usize,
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
    let names = app.settings.model_names();
    let base = &names[0];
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
        max_model_len: app.budgets.total.tokens,
    };
    let adapters = app.generator.preprocessor.adapters.names().into_iter().map(|name| entry(name, Some(base.clone())));
    names.iter().map(|name| entry(name.clone(), None)).chain(adapters).collect()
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
    Ok(Json(found.ok_or_else(|| not_found(&id))?))
}
