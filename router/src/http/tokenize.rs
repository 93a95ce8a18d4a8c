//! `/tokenize` in TGI's form and in vLLM's, `/chat_tokenize` and `/detokenize`

use std::ops::Range;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::app::AppState;
use super::body::{Body, with_path};
use super::models::ServedModel;
use super::openai::chat_prompt::ChatPrompt;
use super::other_fields::OtherFields;
use super::response::{ErrorResponses, run_blocking};
use super::tgi::GenerateRequest;
use crate::pipeline::{Preprocessor, count};
use crate::types::{Error, Prompt};

/// Told apart by `inputs`, `prompt` or `messages`, in that order.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, try_from = "Map<String, Value>")]
pub enum TokenizeRequest {
    Tgi(Box<GenerateRequest>),
    Text(Box<VllmRequest<TextPrompt>>),
    Chat(Box<VllmRequest<ChatPrompt>>),
}

impl TryFrom<Map<String, Value>> for TokenizeRequest {
    type Error = serde_path_to_error::Error<serde_json::Error>;

    fn try_from(body: Map<String, Value>) -> Result<Self, Self::Error> {
        let field = ["inputs", "prompt", "messages"].into_iter().find(|field| body.contains_key(*field));
        match field {
            Some("prompt") => serde_path_to_error::deserialize(Value::from(body)).map(Self::Text),
            Some("messages") => serde_path_to_error::deserialize(Value::from(body)).map(Self::Chat),
            _ => serde_path_to_error::deserialize(Value::from(body)).map(Self::Tgi),
        }
    }
}

#[derive(Deserialize, ToSchema)]
pub struct TextPrompt {
    prompt: String,
}

#[derive(Deserialize, ToSchema)]
pub struct VllmRequest<P> {
    model: Option<String>,
    /// A LoRA adapter's name. It wins over `model`.
    adapter_id: Option<String>,
    /// By default they are added to a text, and not to a conversation.
    add_special_tokens: Option<bool>,
    return_token_strs: Option<bool>,
    #[serde(flatten, deserialize_with = "with_path", bound = "P: Deserialize<'de>")]
    prompt: P,
    /// Last, so that it gets only what the others leave.
    #[serde(flatten)]
    #[schema(ignore, value_type = Object)]
    other: OtherFields,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub enum Tokenized {
    Tgi(Vec<Span>),
    Vllm {
        count: usize,
        max_model_len: usize,
        tokens: Vec<u32>,
        /// As the vocabulary spells them.
        token_strs: Option<Vec<String>>,
    },
}

#[derive(Deserialize, ToSchema)]
pub struct ChatTokenizeRequest {
    model: Option<String>,
    /// A LoRA adapter's name. It wins over `model`.
    adapter_id: Option<String>,
    #[serde(flatten)]
    chat_prompt: ChatPrompt,
}

#[derive(Deserialize, ToSchema)]
pub struct DetokenizeRequest {
    model: Option<String>,
    /// A LoRA adapter's name. It wins over `model`.
    adapter_id: Option<String>,
    tokens: Vec<u32>,
}

#[derive(Serialize, ToSchema)]
pub struct Detokenized {
    prompt: String,
}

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

async fn spans(
    app: &AppState,
    preprocessor: &Arc<Preprocessor>,
    prompt: Prompt,
    special: Option<bool>,
    keep_last: Option<usize>,
) -> Result<TokenizedChat, Error> {
    // Images make this work for the shard, which only so many requests may ask for at once.
    let _place = app.model.vision.as_ref().map(|_| app.generator.take_place()).transpose()?;
    let special = special.unwrap_or(prompt.needs_special_tokens());
    let (inputs, _) = preprocessor.render(prompt).await?;
    let work = move |preprocessor: &Preprocessor| {
        let span = |(id, bytes): (u32, Range<usize>)| {
            let text = String::from_utf8_lossy(inputs.as_bytes().get(bytes.clone()).unwrap_or_default()).into();
            Span { id, text, start: bytes.start, stop: bytes.end }
        };
        let tokens =
            preprocessor.tokenizer.tokenize(&inputs, special, keep_last, preprocessor.validator.max_input_tokens)?;
        Ok(TokenizedChat { tokenize_response: tokens.into_iter().map(span).collect(), templated_text: inputs })
    };
    preprocessor.on_worker(work).await
}

/// An adapter may have a tokenizer and a template of its own.
fn preprocessor_of(app: &AppState, model: Option<&str>, adapter_id: Option<&str>) -> Result<Arc<Preprocessor>, Error> {
    Ok(app.generator.preprocessor.for_adapter(ServedModel::of(app, model, adapter_id)?.adapter.as_deref())?)
}

fn conversation(app: &AppState, chat: ChatPrompt) -> Result<Prompt, Error> {
    Ok(chat.translate()?.prepare(&app.generator)?.0.prompt)
}

impl<P> VllmRequest<P> {
    async fn answer(
        self,
        app: &AppState,
        to_prompt: impl FnOnce(P) -> Result<Prompt, Error>,
    ) -> Result<Tokenized, Error> {
        let preprocessor = preprocessor_of(app, self.model.as_deref(), self.adapter_id.as_deref())?;
        self.other.check(false, &app.logged_fields)?;
        let spans =
            spans(app, &preprocessor, to_prompt(self.prompt)?, self.add_special_tokens, None).await?.tokenize_response;
        let (tokens, tokenizer): (Vec<_>, _) = (spans.iter().map(|span| span.id).collect(), &preprocessor.tokenizer);
        let token_strs =
            (self.return_token_strs == Some(true)).then(|| tokens.iter().map(|&id| tokenizer.piece(id)).collect());
        Ok(Tokenized::Vllm { count: tokens.len(), max_model_len: app.budgets.total.tokens, tokens, token_strs })
    }
}

/// The tokens of a text or a conversation. `inputs` is answered in TGI's form, and `prompt` or `messages` in vLLM's
#[utoipa::path(post, path = "/tokenize", tag = "TGI", request_body = TokenizeRequest,
    responses((status = 200, body = Tokenized), ErrorResponses))]
pub async fn tokenize(State(app): State<Arc<AppState>>, Body(body): Body<TokenizeRequest>) -> Result<Response, Error> {
    let tokenized = match body {
        TokenizeRequest::Tgi(body) => {
            let truncate = count("truncate", body.parameters.as_ref().and_then(|wire| wire.truncate), 1, None)?;
            let adapter = body.parameters.and_then(|wire| wire.adapter_id);
            let preprocessor = app.generator.preprocessor.for_adapter(adapter.as_deref())?;
            Tokenized::Tgi(
                spans(&app, &preprocessor, Prompt::Text(body.inputs), None, truncate).await?.tokenize_response,
            )
        }
        TokenizeRequest::Text(body) => body.answer(&app, |text| Ok(Prompt::Text(text.prompt))).await?,
        TokenizeRequest::Chat(body) => body.answer(&app, |chat| conversation(&app, chat)).await?,
    };
    let tokens = match &tokenized {
        Tokenized::Tgi(spans) => spans.len(),
        Tokenized::Vllm { count, .. } => *count,
    };
    Ok(run_blocking(tokens, || Json(tokenized).into_response()))
}

/// The text of tokens, special ones included
#[utoipa::path(post, path = "/detokenize", tag = "TGI", request_body = DetokenizeRequest,
    responses((status = 200, body = Detokenized), ErrorResponses))]
pub async fn detokenize(
    State(app): State<Arc<AppState>>,
    Body(DetokenizeRequest { model, adapter_id, tokens }): Body<DetokenizeRequest>,
) -> Result<Json<Detokenized>, Error> {
    let preprocessor = preprocessor_of(&app, model.as_deref(), adapter_id.as_deref())?;
    let work = move |Preprocessor { tokenizer, validator, .. }: &Preprocessor| {
        validator.check_tokens("tokens", tokens.iter().copied())?;
        Ok(Detokenized { prompt: tokenizer.detokenize(&tokens, validator.max_input_tokens)? })
    };
    Ok(Json(preprocessor.on_worker(work).await?))
}

/// A conversation's text under the chat template, and its tokens
#[utoipa::path(post, path = "/chat_tokenize", tag = "TGI", request_body = ChatTokenizeRequest,
    responses((status = 200, body = TokenizedChat), ErrorResponses))]
pub async fn chat_tokenize(
    State(app): State<Arc<AppState>>,
    Body(ChatTokenizeRequest { model, adapter_id, chat_prompt }): Body<ChatTokenizeRequest>,
) -> Result<Response, Error> {
    let preprocessor = preprocessor_of(&app, model.as_deref(), adapter_id.as_deref())?;
    let tokenized = spans(&app, &preprocessor, conversation(&app, chat_prompt)?, None, None).await?;
    Ok(run_blocking(tokenized.tokenize_response.len(), || Json(tokenized).into_response()))
}
