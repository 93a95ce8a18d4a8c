//! Reads a JSON body within the limits. As in TGI, a body that is not understood is refused in plain text.

use std::sync::Arc;

use axum::Json;
use axum::extract::{FromRequest, Request};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::app::AppState;
use crate::config::Limit;
use crate::types::Error;

/// A larger body is parsed away from the threads that stream.
const MAX_INLINE_BYTES: usize = 64 << 10;

type BodyError = (StatusCode, String);

pub struct Body<T>(pub T);

impl<T: DeserializeOwned + Send + 'static> FromRequest<Arc<AppState>> for Body<T> {
    type Rejection = Response;

    async fn from_request(request: Request, app: &Arc<AppState>) -> Result<Self, Response> {
        Self::read(request, app).await.map_err(|refusal| match refusal {
            (StatusCode::TOO_MANY_REQUESTS, why) => Error::Overloaded(why).into_response(),
            plain => plain.into_response(),
        })
    }
}

impl<T: DeserializeOwned + Send + 'static> Body<T> {
    async fn read(request: Request, app: &AppState) -> Result<Self, BodyError> {
        let limits = &app.settings.limits;
        let kind = request.headers().get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
        let kind = kind.unwrap_or_default().trim().to_ascii_lowercase();
        if kind != "application/json" && !kind.ends_with("+json") {
            let message = "Expected request with `Content-Type: application/json`";
            return Err((StatusCode::UNSUPPORTED_MEDIA_TYPE, message.into()));
        }
        let late = |_| {
            let message = format!("The body did not arrive within {:?} (--client-timeout)", limits.client_timeout);
            (StatusCode::REQUEST_TIMEOUT, message)
        };
        let (bytes, _room) =
            tokio::time::timeout(limits.client_timeout, receive(request, limits.body_bytes, &app.bodies))
                .await
                .map_err(late)??;
        let (small, depth) = (bytes.len() <= MAX_INLINE_BYTES, limits.json_depth);
        let parse = move || {
            depth.check_depth(&bytes).map_err(|deep| (StatusCode::BAD_REQUEST, deep.to_string()))?;
            Json::from_bytes(&bytes).map(|Json(body)| Self(body)).map_err(|wrong| (wrong.status(), wrong.body_text()))
        };
        if small {
            return parse();
        }
        let parsed = app.generator.preprocessor.on_worker(move |_| Ok(parse())).await;
        parsed.map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))?
    }
}

async fn receive(
    request: Request,
    limit: Limit,
    room: &Semaphore,
) -> Result<(Vec<u8>, Option<SemaphorePermit<'_>>), BodyError> {
    let check =
        |size| limit.check("The body's size", size).map_err(|large| (StatusCode::PAYLOAD_TOO_LARGE, large.to_string()));
    let announced = request.headers().get(header::CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse().ok());
    let (mut bytes, mut chunks) = (Vec::new(), request.into_body().into_data_stream());
    check(announced.unwrap_or(0))?;
    let mut taken = None;
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| (StatusCode::BAD_REQUEST, format!("The body broke off: {error}")))?;
        check(bytes.len() + chunk.len())?;
        if bytes.len() + chunk.len() > MAX_INLINE_BYTES {
            let full = |_| (StatusCode::TOO_MANY_REQUESTS, "too many large bodies are being read at once".into());
            let permit = room.try_acquire_many(chunk.len() as u32).map_err(full)?;
            match &mut taken {
                Some(taken) => SemaphorePermit::merge(taken, permit),
                None => taken = Some(permit),
            }
        }
        bytes.extend_from_slice(&chunk);
    }
    Ok((bytes, taken))
}
