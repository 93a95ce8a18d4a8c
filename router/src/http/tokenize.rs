//! `/tokenize` and `/chat_tokenize`

use std::ops::Range;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Serialize;
use utoipa::ToSchema;

use super::app::App;
use super::body::Body;
use super::openai::chat_prompt::Talk;
use super::response::Refusals;
use super::tgi::GenerateRequest;
use crate::pipeline::{Intake, count};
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

async fn spans(app: &App, prompt: Prompt, keep_last: Option<usize>) -> Result<TokenizedChat, Error> {
    // Images make this work for the shard, which only so many requests may ask for at once.
    let _place = app.model.vision.as_ref().map(|_| app.generator.places(1)).transpose()?;
    let special = prompt.needs_special_tokens();
    let (inputs, _) = app.generator.intake.spell_out(prompt).await?;
    let work = move |intake: &Intake| {
        let span = |(id, bytes): (u32, Range<usize>)| {
            let text = String::from_utf8_lossy(inputs.as_bytes().get(bytes.clone()).unwrap_or_default()).into();
            Span { id, text, start: bytes.start, stop: bytes.end }
        };
        let tokens = intake.text.tokenize(&inputs, special, keep_last, intake.validator.max_input_tokens)?;
        Ok(TokenizedChat { tokenize_response: tokens.into_iter().map(span).collect(), templated_text: inputs })
    };
    app.generator.intake.on_worker(work).await
}

/// A text's tokens
#[utoipa::path(post, path = "/tokenize", tag = "TGI", request_body = GenerateRequest,
    responses((status = 200, body = Vec<Span>), Refusals))]
pub async fn tokenize(
    State(app): State<Arc<App>>,
    Body(body): Body<GenerateRequest>,
) -> Result<Json<Vec<Span>>, Error> {
    let truncate = count("truncate", body.parameters.and_then(|wire| wire.truncate), 1, None)?;
    Ok(Json(spans(&app, Prompt::Text(body.inputs), truncate).await?.tokenize_response))
}

/// A conversation's text under the chat template, and its tokens
#[utoipa::path(post, path = "/chat_tokenize", tag = "TGI", request_body = Talk,
    responses((status = 200, body = TokenizedChat), Refusals))]
pub async fn chat_tokenize(State(app): State<Arc<App>>, Body(talk): Body<Talk>) -> Result<Json<TokenizedChat>, Error> {
    Ok(Json(spans(&app, Prompt::Chat(talk.translate(&app.settings.limits)?.0), None).await?))
}
