//! `/v1/completions`

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::fields::{CommonFields, Ids, PromptLogprobs, TokenFormatter};
use super::serving::{Endpoint, OpenAiRequest, OpenAiResponse, finish_reason};
use crate::http::app::AppState;
use crate::http::body::{Body, with_path};
use crate::http::other_fields::OtherFields;
use crate::http::response::{ErrorResponses, ServerEvent};
use crate::pipeline::{TokenOutput, TokenizedPrompt};
use crate::telemetry::reject;
use crate::text::{Detokenizer, Tokenizer};
use crate::types::proto::Token;
use crate::types::{Error, MediaKind, Prompt, ValidationError};

#[derive(Deserialize, ToSchema)]
#[serde(untagged, try_from = "Box<RawValue>")]
enum Prompts {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<u32>),
    TokenLists(Vec<Vec<u32>>),
}

/// serde's own way to try each form would first copy every token id to 32 bytes.
impl TryFrom<Box<RawValue>> for Prompts {
    type Error = &'static str;

    fn try_from(json: Box<RawValue>) -> Result<Self, Self::Error> {
        let json = json.get();
        (serde_json::from_str(json).map(Self::Text))
            .or_else(|_| serde_json::from_str(json).map(Self::Texts))
            .or_else(|_| serde_json::from_str(json).map(Self::Tokens))
            .or_else(|_| serde_json::from_str(json).map(Self::TokenLists))
            .map_err(|_| "`prompt` must be a string, a list of token ids, or a list of either")
    }
}

#[derive(Deserialize, ToSchema)]
pub struct CompletionRequest {
    prompt: Prompts,
    /// URLs, one for each of the model's own image placeholders in the prompt.
    images: Option<Vec<String>>,
    /// Likewise for its video placeholders.
    videos: Option<Vec<String>>,
    /// How many of the likeliest tokens to give beside each one's own logprob.
    logprobs: Option<i64>,
    /// Put the prompt before the answer, with its logprobs if those are asked for.
    echo: Option<bool>,
    /// Generate so many answers, and give the `n` with the highest mean logprob.
    best_of: Option<i64>,
    /// Refused.
    suffix: Option<String>,
    #[serde(flatten, deserialize_with = "with_path")]
    common: CommonFields,
    /// Last, so that it gets only what the others leave.
    #[serde(flatten)]
    #[schema(ignore, value_type = Object)]
    other: OtherFields,
}

#[derive(Serialize, ToSchema)]
struct CompletionChoice {
    index: usize,
    text: String,
    logprobs: Option<CompletionLogprobs>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs>,
    #[serde(flatten)]
    ids: Ids,
}

/// A prompt's first token has null for its logprobs.
#[derive(Default, Serialize, ToSchema)]
struct CompletionLogprobs {
    tokens: Vec<String>,
    /// As wide as in `top_logprobs`, with which evaluators compare them.
    token_logprobs: Vec<Option<f64>>,
    #[schema(value_type = Vec<Option<Object>>)]
    top_logprobs: Vec<Option<Map<String, Value>>>,
    text_offset: Vec<usize>,
}

struct Completions {
    formatter: TokenFormatter,
    logprobs: bool,
    top_n: usize,
    echo: bool,
    prompt_only: bool,
}

struct ChoiceState {
    /// Until the first chunk.
    prompt: Option<Arc<TokenizedPrompt>>,
    tokenizer: Arc<Tokenizer>,
    characters: usize,
}

impl Completions {
    fn push_logprob(
        &self,
        logprobs: &mut CompletionLogprobs,
        tokenizer: &Tokenizer,
        token_text: String,
        token: Option<&Token>,
        offset: usize,
    ) {
        let top = |token: &Token| {
            let mut top = Map::new();
            // Two tokens may have the same text; the likelier stays.
            for candidate in token.top.iter().take(self.top_n) {
                top.entry(self.formatter.other(candidate.id, tokenizer)).or_insert(candidate.logprob.into());
            }
            top
        };
        logprobs.tokens.push(token_text);
        logprobs.token_logprobs.push(token.map(|token| token.logprob.into()));
        logprobs.top_logprobs.push(token.map(top));
        logprobs.text_offset.push(offset);
    }

    /// The prompt's text. `prompt_logprobs` start at its second token.
    fn echo(&self, prompt: &TokenizedPrompt, prompt_logprobs: &[Token], logprobs: &mut CompletionLogprobs) -> String {
        let tokenizer = &prompt.tokenizer;
        let (mut detokenizer, mut decoded, mut offset) = (Detokenizer::new(tokenizer.clone(), &[]), String::new(), 0);
        let prompt_logprobs =
            std::iter::once(None).chain(prompt_logprobs.iter().map(Some)).chain(std::iter::repeat(None));
        for (index, (&id, score)) in prompt.tokens.iter().zip(prompt_logprobs).enumerate() {
            // A BOS that the tokenizer has added is no part of a text that was given.
            let is_added = index == 0
                && tokenizer.is_special(id)
                && !prompt.text.is_empty()
                && !prompt.text.starts_with(&tokenizer.token_text(id));
            let decoded_token = if is_added { String::new() } else { detokenizer.push(id) };
            if self.logprobs {
                self.push_logprob(logprobs, tokenizer, self.formatter.other(id, tokenizer), score, offset);
            }
            offset += decoded_token.chars().count();
            decoded += &decoded_token;
        }
        if prompt.text.is_empty() { decoded + &detokenizer.flush() } else { prompt.text.clone() }
    }
}

impl Endpoint for Completions {
    const ROUTE: &str = "/v1/completions";
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    const USAGE_ON_LAST_CHUNK: bool = true;
    type Choice = CompletionChoice;
    type ChoiceState = ChoiceState;

    fn begin(&self, prompt: Arc<TokenizedPrompt>) -> ChoiceState {
        ChoiceState { tokenizer: prompt.tokenizer.clone(), prompt: Some(prompt), characters: 0 }
    }

    fn counts_tokens(&self) -> bool {
        !self.prompt_only
    }

    fn choice(
        &self,
        index: usize,
        state: &mut ChoiceState,
        outputs: &[TokenOutput],
        _streamed: bool,
    ) -> CompletionChoice {
        let (mut logprobs, mut text, prompt) = (CompletionLogprobs::default(), String::new(), state.prompt.take());
        if let Some(prompt) = prompt.as_ref().filter(|_| self.echo) {
            text = self.echo(prompt, &outputs[0].prompt_logprobs, &mut logprobs);
            state.characters = text.chars().count();
        }
        let generated = if self.prompt_only { &[] } else { outputs };
        for output in generated {
            if self.logprobs {
                let chosen = self.formatter.chosen(output);
                self.push_logprob(&mut logprobs, &state.tokenizer, chosen, Some(&output.token), state.characters);
                state.characters += if output.special { 0 } else { output.token_text.chars().count() };
            }
            text += &output.text;
        }
        CompletionChoice {
            index,
            text,
            logprobs: self.logprobs.then_some(logprobs),
            finish_reason: finish_reason(outputs),
            prompt_logprobs: self.formatter.prompt_logprobs(&outputs[0], &state.tokenizer),
            ids: self.formatter.ids(prompt.as_deref(), generated),
        }
    }
}

impl CompletionRequest {
    fn translate(self, app: &AppState) -> Result<OpenAiRequest<Completions>, Error> {
        let Self { prompt, images, videos, logprobs, echo, best_of, suffix, mut common, other } = self;
        if suffix.is_some_and(|suffix| !suffix.is_empty()) {
            return Err(Error::Suffix);
        }
        let mut prompts: Vec<Prompt> = match prompt {
            Prompts::Text(text) => vec![Prompt::Text(text)],
            Prompts::Texts(texts) => texts.into_iter().map(Prompt::Text).collect(),
            Prompts::Tokens(tokens) => vec![Prompt::Tokens(tokens)],
            Prompts::TokenLists(lists) => lists.into_iter().map(Prompt::Tokens).collect(),
        };
        other.check(prompts.iter().any(Prompt::needs_special_tokens), &app.logged_fields)?;
        app.settings.limits.prompts.check("the number of prompts", prompts.len()).map_err(Error::BatchSize)?;
        let images = images.into_iter().flatten().map(|url| (MediaKind::Image, url));
        let urls: Vec<_> = images.chain(videos.into_iter().flatten().map(|url| (MediaKind::Video, url))).collect();
        match prompts.len() {
            0 => return Err(ValidationError::Empty.into()),
            _ if urls.is_empty() => {}
            1 => prompts = vec![Prompt::WithImages(Box::new(prompts.remove(0)), urls)],
            _ => return Err(ValidationError::incompatible("`images` or `videos`", "several prompts").into()),
        }

        let mut parameters = app.generator.preprocessor.with_defaults(common.parameters(app, logprobs)?)?;
        let echo = echo == Some(true);
        let top_n = logprobs.and_then(|count| usize::try_from(count).ok()).unwrap_or(0);
        if echo && logprobs.is_some() {
            parameters.wants_prompt_logprobs = true;
            parameters.prompt_top_n = parameters.prompt_top_n.max(Some(top_n));
        }
        parameters.wants_prompt_text |= echo;
        // A job makes at least one token, which is then left out.
        let prompt_only = echo && parameters.max_new_tokens == Some(0);
        if prompt_only {
            parameters.max_new_tokens = Some(1);
        }
        let endpoint =
            Completions { formatter: common.formatter(), logprobs: logprobs.is_some(), top_n, echo, prompt_only };
        OpenAiRequest::new(app, common, endpoint, prompts, parameters, best_of)
    }
}

/// OpenAI's completions
#[utoipa::path(post, path = "/v1/completions", tag = "OpenAI", request_body = CompletionRequest, responses(
    (status = 200, content((OpenAiResponse<CompletionChoice> = "application/json"), (ServerEvent = "text/event-stream"))),
    ErrorResponses,
))]
pub async fn complete(
    State(app): State<Arc<AppState>>,
    Body(body): Body<CompletionRequest>,
) -> Result<Response, Error> {
    body.translate(&app).map_err(|error| reject(Completions::ROUTE, error))?.respond(&app).await
}
