//! Anthropic's Messages API: `/v1/messages` and `/v1/messages/count_tokens`

mod input;
mod output;
mod request;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use serde::Serialize;
use utoipa::ToSchema;

use self::output::{MessageObject, MessageWriter};
use self::request::MessagesRequest;
use super::app::AppState;
use super::body::Body;
use super::dialect::{self, Writer};
use super::errors::AnthropicErrors;
use super::response::ServerEvent;
use crate::chat;
use crate::telemetry::reject;
use crate::types::Error;

/// Anthropic's Messages API
#[utoipa::path(post, path = "/v1/messages", tag = "Anthropic", request_body = MessagesRequest, responses(
    (status = 200, content((MessageObject = "application/json"), (ServerEvent = "text/event-stream"))),
    AnthropicErrors,
))]
pub async fn messages(State(app): State<Arc<AppState>>, Body(body): Body<MessagesRequest>) -> Result<Response, Error> {
    let streamed = body.shared.stream == Some(true);
    let model = body.shared.model(&app).map_err(|error| reject(MessageWriter::ROUTE, error))?;
    let writer = MessageWriter::new(app.clone(), model.name, body.max_tokens, body.omits_thinking());
    let request = body.translate(&app).map_err(|error| reject(MessageWriter::ROUTE, error))?;
    dialect::respond(&app, request, streamed, writer).await
}

#[derive(Serialize, ToSchema)]
pub struct TokenCount {
    input_tokens: usize,
}

/// The length of a conversation's prompt, even if that is too long for the model
#[utoipa::path(post, path = "/v1/messages/count_tokens", tag = "Anthropic", request_body = MessagesRequest,
    responses((status = 200, body = TokenCount), AnthropicErrors))]
pub async fn count_tokens(
    State(app): State<Arc<AppState>>,
    Body(body): Body<MessagesRequest>,
) -> Result<Json<TokenCount>, Error> {
    Ok(Json(TokenCount { input_tokens: chat::count_tokens(&app.generator, body.translate(&app)?).await? }))
}
