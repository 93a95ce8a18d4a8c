//! What the dialects' replies share: errors, timing headers and event streams.

use std::convert::Infallible;
use std::time::Duration;

use axum::Json;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use serde_json::{Value, json};

use super::App;
use crate::error::Error;
use crate::generation::{Generation, Piece, Summary};

impl Error {
    pub(super) fn status_and_type(&self) -> (StatusCode, &'static str) {
        match self {
            Self::Validation(_) => (StatusCode::UNPROCESSABLE_ENTITY, "validation"),
            Self::Template(_) => (StatusCode::UNPROCESSABLE_ENTITY, "template_error"),
            Self::Overloaded(_) => (StatusCode::TOO_MANY_REQUESTS, "overloaded"),
            Self::Generation(_) => (StatusCode::FAILED_DEPENDENCY, "generation"),
        }
    }

    pub(super) fn body(&self) -> Value {
        json!({"error": self.to_string(), "error_type": self.status_and_type().1})
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.status_and_type().0, Json(self.body())).into_response()
    }
}

/// The headers of every generating route, for a prompt of so many `characters`.
pub fn compute_headers(app: &App, characters: usize) -> HeaderMap {
    let mut headers = HeaderMap::new();
    let device = if app.model.device == "cpu" { "cpu" } else { "gpu+optimized" };
    headers.insert("x-compute-type", HeaderValue::from_static(device));
    headers.insert("x-compute-characters", characters.into());
    headers
}

pub fn whole(mut headers: HeaderMap, summary: &Summary, body: impl Serialize) -> Response {
    let milliseconds = |time: Duration| HeaderValue::from(time.as_millis() as u64);
    if let Ok(seconds) = summary.total.as_secs_f64().to_string().parse() {
        headers.insert("x-compute-time", seconds);
    }
    headers.insert("x-total-time", milliseconds(summary.total));
    headers.insert("x-validation-time", milliseconds(summary.validation));
    headers.insert("x-queue-time", milliseconds(summary.queue));
    headers.insert("x-inference-time", milliseconds(summary.inference));
    headers.insert("x-time-per-token", milliseconds(summary.per_token()));
    headers.insert("x-prompt-tokens", summary.prompt_tokens.into());
    headers.insert("x-generated-tokens", summary.generated_tokens.into());
    (headers, Json(body)).into_response()
}

/// A generation's pieces, or the error that kept it from starting.
pub fn pieces(started: Result<Generation, Error>) -> impl Stream<Item = Result<Piece, Error>> + Send {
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

pub fn streamed(mut headers: HeaderMap, events: impl Stream<Item = Event> + Send + 'static) -> Response {
    headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
    (headers, Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::default())).into_response()
}
