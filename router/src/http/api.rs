//! Which API a request speaks. That decides how it shows its key, and the shape of its errors.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use super::app::AppState;
use super::training::PRIVATE_GETS;
use crate::config::ApiKey;
use crate::types::Caller;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Api {
    /// Everything outside `/v1/`, and Cohere's route.
    Tgi,
    /// The OpenAI routes that TGI has too, whose statuses are TGI's: chat, and all the others.
    Chat,
    Completions,
    /// The OpenAI routes that TGI does not have.
    Responses,
    Messages,
}

impl Api {
    pub fn of(request: &Request) -> Self {
        let Some(route) = request.uri().path().strip_prefix("/v1/") else { return Self::Tgi };
        match route.split_once('/').map_or((route, false), |(first, _)| (first, true)) {
            ("messages", _) => Self::Messages,
            ("models", _) if is_anthropic_client(request.headers()) => Self::Messages,
            ("responses" | "embeddings", _) | ("models", true) => Self::Responses,
            ("rerank", _) => Self::Tgi,
            ("chat", _) => Self::Chat,
            _ => Self::Completions,
        }
    }
}

/// For `/v1/models`, which both OpenAI and Anthropic have.
pub fn is_anthropic_client(headers: &HeaderMap) -> bool {
    headers.contains_key("anthropic-version")
}

/// If the server has keys, every POST needs one. Most GETs stay open, for probes and scrapers.
fn needs_key(request: &Request) -> bool {
    request.method() == Method::POST || PRIVATE_GETS.contains(&request.uri().path())
}

pub async fn authorize(State(app): State<Arc<AppState>>, request: Request, next: Next) -> Response {
    let mut caller = Caller { request: app.requests.fetch_add(1, Ordering::Relaxed), ..Caller::default() };
    let keys = &app.settings.api_keys;
    if !keys.is_empty() && needs_key(&request) {
        let Some(key) = find_key(keys, &request) else { return StatusCode::UNAUTHORIZED.into_response() };
        (caller.key, caller.key_label) = (key, Some(keys[key].label.clone()));
    }
    caller.scope(next.run(request)).await
}

fn find_key(keys: &[ApiKey], request: &Request) -> Option<usize> {
    let header = |name: &str| request.headers().get(name)?.to_str().ok();
    let bearer = header(header::AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, given)| given);
    let anthropic = header("x-api-key").filter(|_| Api::of(request) == Api::Messages);
    let position = |given: &str| keys.iter().position(|key| given.as_bytes().ct_eq(key.secret.as_bytes()).into());
    bearer.into_iter().chain(anthropic).find_map(position)
}
