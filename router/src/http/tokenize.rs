//! `/tokenize` and `/chat_tokenize`

use std::ops::Range;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Serialize;
use utoipa::ToSchema;

use super::app::AppState;
use super::body::Body;
use super::openai::chat_prompt::ChatPrompt;
use super::response::ErrorResponses;
use super::tgi::GenerateRequest;
use crate::pipeline::{Preprocessor, count};
use crate::types::{Error, Prompt};

/// A token, and the bytes of the text that it covers.
#[derive(Serialize, ToSchema)]
pub struct Span {
    id: u32,
    text: String,
    start: usize,
    stop: usize,
}

#[derive(Serialize, ToSchema)]
pub struct TokenizedChat {
    tokenize_response: Vec<Span>,
    templated_text: String,
}

async fn spans(app: &AppState, prompt: Prompt, keep_last: Option<usize>) -> Result<TokenizedChat, Error> {
    // Images make this work for the shard, which only so many requests may ask for at once.
    let _permit = app.model.vision.as_ref().map(|_| app.generator.acquire_permits(1)).transpose()?;
    let special = prompt.needs_special_tokens();
    let (inputs, _) = app.generator.preprocessor.render(prompt).await?;
    let work = move |preprocessor: &Preprocessor| {
        let span = |(id, bytes): (u32, Range<usize>)| {
            let text = String::from_utf8_lossy(inputs.as_bytes().get(bytes.clone()).unwrap_or_default()).into();
            Span { id, text, start: bytes.start, stop: bytes.end }
        };
        let tokens =
            preprocessor.tokenizer.tokenize(&inputs, special, keep_last, preprocessor.validator.max_input_tokens)?;
        Ok(TokenizedChat { tokenize_response: tokens.into_iter().map(span).collect(), templated_text: inputs })
    };
    app.generator.preprocessor.on_worker(work).await
}

/// A text's tokens
#[utoipa::path(post, path = "/tokenize", tag = "TGI", request_body = GenerateRequest,
    responses((status = 200, body = Vec<Span>), ErrorResponses))]
pub async fn tokenize(
    State(app): State<Arc<AppState>>,
    Body(body): Body<GenerateRequest>,
) -> Result<Json<Vec<Span>>, Error> {
    let truncate = count("truncate", body.parameters.and_then(|wire| wire.truncate), 1, None)?;
    Ok(Json(spans(&app, Prompt::Text(body.inputs), truncate).await?.tokenize_response))
}

/// A conversation's text under the chat template, and its tokens
#[utoipa::path(post, path = "/chat_tokenize", tag = "TGI", request_body = ChatPrompt,
    responses((status = 200, body = TokenizedChat), ErrorResponses))]
pub async fn chat_tokenize(
    State(app): State<Arc<AppState>>,
    Body(chat_prompt): Body<ChatPrompt>,
) -> Result<Json<TokenizedChat>, Error> {
    let (request, _) = chat_prompt.translate()?.prepare(&app.generator)?;
    Ok(Json(spans(&app, request.prompt, None).await?))
}
