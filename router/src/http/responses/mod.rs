//! OpenAI's Responses API: `/v1/responses`

mod input;
mod output;
mod request;

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;

use self::output::{ResponseObject, ResponseWriter};
use self::request::ResponsesRequest;
use super::app::AppState;
use super::body::Body;
use super::dialect::{self, Writer};
use super::errors::OpenAiErrors;
use super::response::ServerEvent;
use crate::telemetry::reject;
use crate::types::Error;

/// OpenAI's Responses API
#[utoipa::path(post, path = "/v1/responses", tag = "OpenAI", request_body = ResponsesRequest, responses(
    (status = 200, content((ResponseObject = "application/json"), (ServerEvent = "text/event-stream"))),
    OpenAiErrors,
))]
pub async fn responses(
    State(app): State<Arc<AppState>>,
    Body(body): Body<ResponsesRequest>,
) -> Result<Response, Error> {
    let streamed = body.shared.stream == Some(true);
    let (request, writer) = body.translate(&app).map_err(|error| reject(ResponseWriter::ROUTE, error))?;
    dialect::respond(&app, request, streamed, writer).await
}
