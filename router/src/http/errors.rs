//! Errors in each API's shape, with its statuses and its names for fields.
//!
//! Handlers and extractors fail in TGI's form, and [`reshape`] translates that for the other APIs.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::Value;
use utoipa::openapi::{Content, Ref, RefOr, ResponseBuilder};
use utoipa::{IntoResponses, ToSchema, openapi};

use super::api::Api;
use super::app::AppState;
use super::response::ErrorBody;
use crate::types::{Error, ValidationError};

/// Parts of a `User-Agent`: clients that do not use OpenAI's packages, and read only `error.message`.
const OPENAI_USER_AGENTS: [&str; 2] = ["ai-sdk/", "litellm/"];

/// Anthropic's status for a full server.
const OVERLOADED: u16 = 529;

#[derive(Serialize, ToSchema)]
pub struct OpenAiErrorBody {
    error: OpenAiError,
}

#[derive(Serialize, ToSchema)]
pub struct OpenAiError {
    message: String,
    r#type: &'static str,
    /// The field at fault.
    param: Option<String>,
    code: Option<&'static str>,
}

#[derive(Serialize, ToSchema)]
pub struct AnthropicErrorBody {
    r#type: &'static str,
    error: AnthropicError,
}

#[derive(Serialize, ToSchema)]
pub struct AnthropicError {
    r#type: &'static str,
    message: String,
}

/// A failure in one API's words.
pub struct ApiError {
    /// As TGI has them.
    status: StatusCode,
    kind: Option<&'static str>,
    pub message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(app: &AppState, api: Api, error: &Error) -> Self {
        let (status, kind) = (error.status(), Some(error.kind()));
        let Error::Validation(invalid) = error else { return Self { kind, ..Self::plain(status, error.to_string()) } };
        let (message, param, code) = match too_long(api, invalid, app.budgets.total.tokens) {
            Some(message) => (message, Some(prompt_field(api).into()), Some("context_length_exceeded")),
            None => {
                let message = rename_fields(api, invalid.to_string());
                let code = if let ValidationError::NotFound { code, .. } = invalid { Some(*code) } else { None };
                let param = first_field(&message).filter(|_| !matches!(invalid, ValidationError::Grammar(_)));
                (message, param, code)
            }
        };
        let lead = if matches!(api, Api::Responses | Api::Messages) { "" } else { "Input validation error: " };
        Self { status, kind, message: format!("{lead}{message}"), param, code }
    }

    fn plain(status: StatusCode, message: String) -> Self {
        let code = match status {
            StatusCode::UNAUTHORIZED => Some("invalid_api_key"),
            StatusCode::TOO_MANY_REQUESTS => Some("rate_limit_exceeded"),
            StatusCode::FAILED_DEPENDENCY => Some("server_error"),
            _ => None,
        };
        Self { status, kind: None, message, param: None, code }
    }

    /// Of a response that no [`Error`] made: the key, the route or the body was refused.
    fn from_body(status: StatusCode, body: &[u8]) -> Self {
        let json = serde_json::from_slice::<Value>(body).unwrap_or_default();
        let message = json["error"].as_str().map_or_else(|| String::from_utf8_lossy(body).into(), String::from);
        Self::plain(status, message)
    }

    fn status(&self, api: Api) -> StatusCode {
        match (api, self.status) {
            (Api::Responses | Api::Messages, StatusCode::UNPROCESSABLE_ENTITY) => StatusCode::BAD_REQUEST,
            (Api::Responses | Api::Messages, StatusCode::FAILED_DEPENDENCY) => StatusCode::INTERNAL_SERVER_ERROR,
            (Api::Messages, StatusCode::TOO_MANY_REQUESTS) => StatusCode::from_u16(OVERLOADED).unwrap_or(self.status),
            (_, status) => status,
        }
    }

    pub fn openai(self, api: Api) -> OpenAiError {
        let own = match self.status.as_u16() {
            429 => "rate_limit_error",
            424 | 500.. => "server_error",
            _ => "invalid_request_error",
        };
        let r#type = self.kind.filter(|_| api != Api::Responses).unwrap_or(own);
        OpenAiError { message: self.message, r#type, param: self.param, code: self.code }
    }

    pub fn anthropic(self) -> AnthropicErrorBody {
        let r#type = match self.status.as_u16() {
            401 => "authentication_error",
            404 => "not_found_error",
            408 => "timeout_error",
            413 => "request_too_large",
            429 => "overloaded_error",
            424 | 500.. => "api_error",
            _ => "invalid_request_error",
        };
        AnthropicErrorBody { r#type: "error", error: AnthropicError { r#type, message: self.message } }
    }
}

fn prompt_field(api: Api) -> &'static str {
    match api {
        Api::Tgi => "inputs",
        Api::Completions => "prompt",
        Api::Chat | Api::Messages => "messages",
        Api::Responses => "input",
    }
}

/// The pipeline's errors have TGI's names, and the chat core's have those of Chat Completions.
fn rename_fields(api: Api, message: String) -> String {
    let (prompt, top_logprobs) = (("inputs", prompt_field(api)), ("top_n_tokens", "top_logprobs"));
    let names: &[_] = match api {
        Api::Tgi => &[],
        Api::Chat => &[prompt, top_logprobs, ("max_new_tokens", "max_tokens")],
        Api::Completions => &[prompt, ("top_n_tokens", "logprobs"), ("max_new_tokens", "max_tokens")],
        Api::Responses => &[prompt, top_logprobs, ("max_new_tokens", "max_output_tokens"), ("messages", "input")],
        Api::Messages => &[prompt, ("max_new_tokens", "max_tokens"), ("stop", "stop_sequences")],
    };
    names
        .iter()
        .fold(message, |message, (ours, theirs)| message.replacen(&format!("`{ours}`"), &format!("`{theirs}`"), 1))
}

/// Every validation error quotes the field at fault before any other.
fn first_field(message: &str) -> Option<String> {
    let is_name = |word: &&str| word.chars().all(|char| char.is_ascii_alphanumeric() || "_.[]".contains(char));
    message.split('`').nth(1).filter(is_name).map(String::from)
}

/// Clients shorten a conversation when they find certain words in its error. litellm and pydantic-ai look for "this
/// model's maximum context length is", LangChain for "exceeds the context window", and Anthropic's clients for "prompt
/// is too long".
fn too_long(api: Api, error: &ValidationError, context: usize) -> Option<String> {
    let field = prompt_field(api);
    let lead =
        format!("This model's maximum context length is {context} tokens, and the request exceeds the context window");
    let (limit, given) = match error {
        _ if api == Api::Tgi => return None,
        ValidationError::InputLength { limit, given } => (limit, given.to_string()),
        ValidationError::InputLengthEstimate { limit, about } => (limit, format!("about {about}")),
        ValidationError::ItemLength { .. } => return Some(format!("{lead}: {error}")),
        ValidationError::TotalLength { input, new, .. } => {
            let answer = match api {
                Api::Responses => "`max_output_tokens`",
                Api::Chat => "`max_tokens` or `max_completion_tokens`",
                _ => "`max_tokens`",
            };
            return Some(format!("{lead}: `{field}` has {input} tokens, and {answer} asks for {new} more"));
        }
        _ => return None,
    };
    Some(match api {
        Api::Messages => format!("prompt is too long: {given} tokens > {limit} maximum. Shorten `{field}`"),
        _ => format!("{lead}: `{field}` must have at most {limit} tokens. Given: {given}"),
    })
}

/// On the routes that TGI has, its clients need `error` to be a string, and OpenAI's need an object.
fn needs_error_object(headers: &HeaderMap) -> bool {
    let agent = headers.get(header::USER_AGENT).and_then(|value| value.to_str().ok()).unwrap_or_default();
    headers.contains_key("x-stainless-lang") || OPENAI_USER_AGENTS.iter().any(|known| agent.contains(known))
}

pub async fn reshape(State(app): State<Arc<AppState>>, request: Request, next: Next) -> Response {
    let api = Api::of(&request);
    let as_object = match api {
        Api::Tgi => request.headers().contains_key("x-stainless-lang"),
        Api::Chat | Api::Completions => app.settings.openai_errors || needs_error_object(request.headers()),
        Api::Responses | Api::Messages => true,
    };
    let response = next.run(request).await;
    let in_own_words = api == Api::Chat && response.extensions().get::<Error>().is_some();
    if response.status().as_u16() < 400 || !(as_object || in_own_words) {
        return response;
    }
    let (mut parts, body) = response.into_parts();
    let error = match parts.extensions.remove::<Error>() {
        Some(error) => ApiError::new(&app, api, &error),
        None => ApiError::from_body(parts.status, &axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default()),
    };
    parts.status = error.status(api);
    parts.headers.remove(header::CONTENT_LENGTH);
    parts.headers.remove(header::CONTENT_TYPE);
    let body = match api {
        Api::Messages => Json(error.anthropic()).into_response(),
        _ if as_object => Json(OpenAiErrorBody { error: error.openai(api) }).into_response(),
        _ => Json(ErrorBody { error: error.message, error_type: error.kind.unwrap_or_default() }).into_response(),
    };
    (parts, body).into_response()
}

/// For the OpenAPI document: how `/v1/responses` can fail.
pub struct OpenAiErrors;

impl IntoResponses for OpenAiErrors {
    fn responses() -> BTreeMap<String, RefOr<openapi::Response>> {
        let own = [("404", "An earlier response or item is not stored"), ("429", "Too many requests are open")];
        documented("OpenAiErrorBody", &own)
    }
}

/// For the OpenAPI document: how `/v1/messages` can fail.
pub struct AnthropicErrors;

impl IntoResponses for AnthropicErrors {
    fn responses() -> BTreeMap<String, RefOr<openapi::Response>> {
        documented("AnthropicErrorBody", &[("529", "Too many requests are open")])
    }
}

fn documented(schema: &str, own: &[(&str, &str)]) -> BTreeMap<String, RefOr<openapi::Response>> {
    let shared = [
        ("400", "The request is invalid, or asks for something that is not supported"),
        ("401", "The API key is missing or wrong"),
        ("408", "The body came too slowly"),
        ("413", "The body or its answer is too large"),
        ("415", "The content type is not JSON"),
        ("500", "The request failed in the shard"),
    ];
    let response = |&(status, description): &(&str, &str)| {
        let content = Content::new(Some(Ref::from_schema_name(schema)));
        (status.into(), ResponseBuilder::new().description(description).content("application/json", content).into())
    };
    shared.iter().chain(own).map(response).collect()
}
