//! What the APIs' responses share: errors, timing headers and event streams.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use utoipa::openapi::{Content, ObjectBuilder, Ref, RefOr, ResponseBuilder, Type};
use utoipa::{IntoResponses, ToSchema, openapi};

use super::app::AppState;
use crate::pipeline::{Generation, TokenOutput};
use crate::types::{Error, RequestStats, ValidationError};

const MAX_INLINE_TOKENS: usize = 512;

#[derive(Serialize, ToSchema)]
pub struct ErrorBody {
    pub error: String,
    pub error_type: &'static str,
}

/// One server-sent event. Its data is JSON; on the completions routes, the last one's is `[DONE]`.
#[derive(Serialize, ToSchema)]
pub struct ServerEvent {
    pub data: String,
}

impl Error {
    pub(super) fn status(&self) -> StatusCode {
        match self {
            Self::Overloaded(_) => StatusCode::TOO_MANY_REQUESTS,
            Self::Generation(_) => StatusCode::FAILED_DEPENDENCY,
            Self::Validation(ValidationError::NotFound { .. }) => StatusCode::NOT_FOUND,
            Self::Validation(ValidationError::TooLarge(_)) => StatusCode::PAYLOAD_TOO_LARGE,
            _ => StatusCode::UNPROCESSABLE_ENTITY,
        }
    }

    pub(super) fn body(&self) -> ErrorBody {
        ErrorBody { error: self.to_string(), error_type: self.kind() }
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let again = matches!(self, Self::Overloaded(_)).then_some([(header::RETRY_AFTER, "1")]);
        let body = Json(self.body());
        // For `errors::reshape`.
        (self.status(), again, Extension(self), body).into_response()
    }
}

/// For the OpenAPI document: how any POST can fail.
pub struct ErrorResponses;

impl IntoResponses for ErrorResponses {
    fn responses() -> BTreeMap<String, RefOr<openapi::Response>> {
        const JSON: &str = "application/json";
        const TEXT: &str = "text/plain";
        let content = |kind| match kind {
            JSON => Content::new(Some(Ref::from_schema_name("ErrorBody"))),
            _ => Content::new(Some(ObjectBuilder::new().schema_type(Type::String))),
        };
        let refusals: [(_, _, &[_]); 8] = [
            ("400", "The body is not JSON, or is nested too deeply", &[TEXT]),
            ("401", "The API key is missing or wrong", &[JSON]),
            ("408", "The body came too slowly", &[TEXT]),
            ("413", "The body or its answer is too large", &[JSON, TEXT]),
            ("415", "The content type is not JSON, or the encoding is unknown", &[JSON, TEXT]),
            ("422", "A value is invalid; in plain text, the body has the wrong shape", &[JSON, TEXT]),
            ("424", "The request failed in the shard", &[JSON]),
            ("429", "Too many requests are open", &[JSON]),
        ];
        let response = |(status, description, kinds): (&str, &str, &[&'static str])| {
            let described = ResponseBuilder::new().description(description);
            (
                status.into(),
                kinds.iter().fold(described, |response, &kind| response.content(kind, content(kind))).into(),
            )
        };
        refusals.into_iter().map(response).collect()
    }
}

/// The headers of every generating route, for a prompt of so many `characters`.
pub fn compute_headers(app: &AppState, characters: usize) -> HeaderMap {
    let mut headers = HeaderMap::new();
    let device = HeaderValue::from_static(if app.model.device == "cpu" { "cpu" } else { "gpu+optimized" });
    let given = app.settings.compute_type.as_ref().and_then(|name| name.parse().ok());
    headers.insert("x-compute-type", given.unwrap_or(device));
    headers.insert("x-compute-characters", characters.into());
    headers
}

/// Runs `work`, which serializes so many `tokens`. For many, this thread first hands its tasks to another.
pub fn run_blocking<T>(tokens: usize, work: impl FnOnce() -> T) -> T {
    if tokens > MAX_INLINE_TOKENS { tokio::task::block_in_place(work) } else { work() }
}

pub fn json(mut headers: HeaderMap, stats: &RequestStats, body: impl Serialize) -> Response {
    headers.extend(timing_headers(stats));
    run_blocking(stats.prompt_tokens + stats.generated_tokens, || (headers, Json(body)).into_response())
}

pub fn timing_headers(stats: &RequestStats) -> HeaderMap {
    let mut headers = HeaderMap::new();
    let milliseconds = |time: Duration| HeaderValue::from(time.as_millis() as u64);
    if let Ok(seconds) = stats.total.as_secs_f64().to_string().parse() {
        headers.insert("x-compute-time", seconds);
    }
    headers.insert("x-total-time", milliseconds(stats.total));
    headers.insert("x-validation-time", milliseconds(stats.validation));
    headers.insert("x-queue-time", milliseconds(stats.queue));
    headers.insert("x-inference-time", milliseconds(stats.inference));
    headers.insert("x-time-per-token", milliseconds(stats.per_token()));
    headers.insert("x-prompt-tokens", stats.prompt_tokens.into());
    headers.insert("x-generated-tokens", stats.generated_tokens.into());
    headers
}

/// A generation's tokens, or the error that kept it from starting.
pub fn token_stream(started: Result<Generation, Error>) -> impl Stream<Item = Result<TokenOutput, Error>> + Send {
    stream::unfold(Some(started), |state| async {
        match state? {
            Ok(mut generation) => Some((generation.next().await?, Some(Ok(generation)))),
            Err(error) => Some((Err(error), None)),
        }
    })
}

pub fn event(data: &impl Serialize) -> Event {
    // Our own types, which always serialize.
    Event::default().data(serde_json::to_string(data).unwrap_or_default())
}

pub fn sse(mut headers: HeaderMap, events: impl Stream<Item = Event> + Send + 'static) -> Response {
    headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
    (headers, Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::default())).into_response()
}
