//! Reads a JSON body within the limits. As in TGI, a body that is not understood is refused in plain text.

use std::ops::ControlFlow;
use std::sync::Arc;

use axum::Json;
use axum::extract::{FromRequest, Request};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer};

use super::app::AppState;
use super::lenient_json;
use crate::config::{JsonSize, Limit, Limits};
use crate::telemetry::reject;
use crate::types::{Account, Error, ValidationError, walk_json};

/// A larger body is parsed away from the threads that stream.
const MAX_INLINE_BYTES: usize = 64 << 10;

/// The fields that take token ids, by route. They may be longer than any other list.
const TOKEN_FIELDS: [(&str, &str); 4] =
    [("/v1/completions", "prompt"), ("/detokenize", "tokens"), ("/v1/embeddings", "input"), ("/embed", "inputs")];

/// Answers and logs repeat these settings, a stream in every chunk. A model's name can be a path.
const NAMES: [&str; 3] = ["model", "adapter_id", "lora_name"];
const MAX_NAME_BYTES: usize = 4096;

/// serde's messages quote the value that they refuse, between the field's name and what was expected.
const MAX_QUOTED_CHARACTERS: usize = 400;

enum Refusal {
    Plain(StatusCode, String),
    Error(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

pub struct Body<T>(pub T);

impl<T: DeserializeOwned + Send + 'static> FromRequest<Arc<AppState>> for Body<T> {
    type Rejection = Response;

    async fn from_request(request: Request, app: &Arc<AppState>) -> Result<Self, Response> {
        Self::read(request, app).await.map_err(|refusal| match refusal {
            Refusal::Plain(status, message) => (status, message).into_response(),
            Refusal::Error(error) => reject("body", error).into_response(),
        })
    }
}

impl<T: DeserializeOwned + Send + 'static> Body<T> {
    async fn read(request: Request, app: &AppState) -> Result<Self, Refusal> {
        let limits = &app.settings.limits;
        let kind = request.headers().get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
        let kind = kind.unwrap_or_default().trim().to_ascii_lowercase();
        if kind != "application/json" && !kind.ends_with("+json") {
            let message = "Expected request with `Content-Type: application/json`";
            return Err(Refusal::Plain(StatusCode::UNSUPPORTED_MEDIA_TYPE, message.into()));
        }
        let token_field = TOKEN_FIELDS.iter().find(|(route, _)| *route == request.uri().path()).map(|(_, name)| *name);
        let late = |_| {
            let message = format!("The body did not arrive within {:?} (--client-timeout)", limits.client_timeout);
            Refusal::Plain(StatusCode::REQUEST_TIMEOUT, message)
        };
        let bytes = tokio::time::timeout(limits.client_timeout, receive(request, limits.body_bytes));
        let bytes = bytes.await.map_err(late)??;
        if bytes.len() <= MAX_INLINE_BYTES {
            return Self::parse(bytes, token_field, limits);
        }
        let preprocessor = &app.generator.preprocessor;
        preprocessor.on_worker(move |worker| Ok(Self::parse(bytes, token_field, &worker.validator.limits))).await?
    }

    fn parse(json: Vec<u8>, token_field: Option<&str>, limits: &Limits) -> Result<Self, Refusal> {
        let mut size = JsonSize::default();
        size.add(&json, token_field, limits);
        size.check_depth(limits).map_err(|deep| Refusal::Plain(StatusCode::BAD_REQUEST, deep.to_string()))?;
        size.admit(limits)?;
        check_names(&json).map_err(Error::from)?;
        let parsed = Json::from_bytes(&lenient_json::repair(json));
        parsed.map(|Json(body)| Self(body)).map_err(|wrong| Refusal::Plain(wrong.status(), shorten(wrong.body_text())))
    }
}

/// For a flattened field, whose errors would otherwise not say which value has the wrong type.
pub fn with_path<'de, D: Deserializer<'de>, T: Deserialize<'de>>(fields: D) -> Result<T, D::Error> {
    serde_path_to_error::deserialize(fields).map_err(de::Error::custom)
}

async fn receive(request: Request, limit: Limit) -> Result<Vec<u8>, Refusal> {
    let large = |large: ValidationError| Refusal::Plain(StatusCode::PAYLOAD_TOO_LARGE, large.to_string());
    let announced = request.headers().get(header::CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse().ok());
    limit.check("The body's size", announced.unwrap_or(0)).map_err(large)?;
    let (account, mut chunks) = (Account::current(), request.into_body().into_data_stream());
    // A body that finds no memory is still read to its end: a client that is cut off while it sends sees no status.
    let (mut kept, mut size) = (Ok(Vec::new()), 0);
    while let Some(chunk) = chunks.next().await {
        let broken = |error| Refusal::Plain(StatusCode::BAD_REQUEST, format!("The body cannot be read: {error}"));
        let chunk = chunk.map_err(broken)?;
        size += chunk.len();
        limit.check("The body's size", size).map_err(large)?;
        if let Ok(bytes) = &mut kept {
            match account.add_input(chunk.len()) {
                Ok(()) => bytes.extend_from_slice(&chunk),
                Err(error) => {
                    account.remove_input(bytes.len());
                    kept = Err(error);
                }
            }
        }
        // A compressed body gives many chunks without waiting for the socket.
        tokio::task::coop::consume_budget().await;
    }
    Ok(kept?)
}

fn check_names(json: &[u8]) -> Result<(), ValidationError> {
    let mut checked = Ok(());
    walk_json(json, |value, levels| {
        let bytes = value.len().saturating_sub("\"\"".len());
        let setting = (bytes > MAX_NAME_BYTES).then(|| lenient_json::setting(levels)).flatten();
        let Some(name) = NAMES.into_iter().find(|name| Some(name.as_bytes()) == setting) else {
            return ControlFlow::Continue(());
        };
        checked = Err(ValidationError::parameter(name, format!("at most {MAX_NAME_BYTES} bytes"), bytes));
        ControlFlow::Break(())
    });
    checked
}

fn shorten(message: String) -> String {
    let mut starts = message.char_indices().map(|(start, _)| start);
    match (starts.nth(MAX_QUOTED_CHARACTERS / 2), starts.nth_back(MAX_QUOTED_CHARACTERS / 2)) {
        (Some(head), Some(tail)) => format!("{}…{}", &message[..head], &message[tail..]),
        _ => message,
    }
}
