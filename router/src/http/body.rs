//! Reads a JSON body within the limits. As in TGI, a body that is not understood is refused in plain text.

use std::sync::Arc;

use axum::Json;
use axum::extract::{FromRequest, Request};
use axum::http::{StatusCode, header};
use futures_util::StreamExt;
use serde::de::DeserializeOwned;

use super::App;
use crate::limits::Limit;

/// A larger body is parsed away from the threads that stream.
const PARSED_IN_PLACE: usize = 64 << 10;

pub type Refusal = (StatusCode, String);

pub struct Body<T>(pub T);

impl<T: DeserializeOwned + Send + 'static> FromRequest<Arc<App>> for Body<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, Refusal> {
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
        let bytes =
            tokio::time::timeout(limits.client_timeout, read(request, limits.body_bytes)).await.map_err(late)??;
        let (small, depth) = (bytes.len() <= PARSED_IN_PLACE, limits.json_depth);
        let parse = move || {
            depth.check_depth(&bytes).map_err(|deep| (StatusCode::BAD_REQUEST, deep.to_string()))?;
            Json::from_bytes(&bytes).map(|Json(body)| Self(body)).map_err(|wrong| (wrong.status(), wrong.body_text()))
        };
        if small {
            return parse();
        }
        let parsed = app.generator.intake.on_worker(move |_| Ok(parse())).await;
        parsed.map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))?
    }
}

async fn read(request: Request, limit: Limit) -> Result<Vec<u8>, Refusal> {
    let check =
        |size| limit.check("The body's size", size).map_err(|large| (StatusCode::PAYLOAD_TOO_LARGE, large.to_string()));
    let announced = request.headers().get(header::CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse().ok());
    let (mut bytes, mut chunks) = (Vec::new(), request.into_body().into_data_stream());
    check(announced.unwrap_or(0))?;
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| (StatusCode::BAD_REQUEST, format!("The body broke off: {error}")))?;
        check(bytes.len() + chunk.len())?;
        bytes.extend_from_slice(&chunk);
    }
    Ok(bytes)
}
