//! `/v1/completions`

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::fields::{Common, Ids, Speller};
use super::serving::{Ask, Dialect, Envelope, finish_reason};
use crate::http::app::App;
use crate::http::body::Body;
use crate::http::response::{Refusals, ServerEvent};
use crate::pipeline::{Opening, Piece};
use crate::telemetry::refuse;
use crate::text::Detokenizer;
use crate::types::proto::Token;
use crate::types::{Error, Invalid, Prompt};

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "`prompt` must be a string, a list of token ids, or a list of either")]
enum Prompts {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<u32>),
    TokenLists(Vec<Vec<u32>>),
}

#[derive(Deserialize, ToSchema)]
pub struct CompletionRequest {
    prompt: Prompts,
    /// URLs, one for each of the model's own image placeholders in the prompt.
    images: Option<Vec<String>>,
    /// How many of the likeliest tokens to give beside each one's own logprob.
    logprobs: Option<i64>,
    /// Put the prompt before the answer, with its logprobs if those are asked for.
    echo: Option<bool>,
    /// Generate so many answers, and give the `n` with the highest mean logprob.
    best_of: Option<i64>,
    /// Refused.
    suffix: Option<String>,
    #[serde(flatten)]
    common: Common,
}

#[derive(Serialize, ToSchema)]
struct CompletionChoice {
    index: usize,
    text: String,
    logprobs: Option<CompletionLogprobs>,
    finish_reason: Option<&'static str>,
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
    speller: Speller,
    logprobs: bool,
    echo: bool,
    prompt_only: bool,
}

struct Progress {
    /// Until the first chunk.
    opening: Option<Arc<Opening>>,
    characters: usize,
}

impl Completions {
    fn note(&self, logprobs: &mut CompletionLogprobs, spelled: String, token: Option<&Token>, offset: usize) {
        let top = |token: &Token| {
            let mut top = Map::new();
            // Two tokens may be spelled alike; the likelier stays.
            for candidate in &token.top {
                top.entry(self.speller.other(candidate.id)).or_insert(candidate.logprob.into());
            }
            top
        };
        logprobs.tokens.push(spelled);
        logprobs.token_logprobs.push(token.map(|token| token.logprob.into()));
        logprobs.top_logprobs.push(token.map(top));
        logprobs.text_offset.push(offset);
    }

    /// The prompt's text. `scores` are of its tokens but the first.
    fn echo(&self, opening: &Opening, scores: &[Token], logprobs: &mut CompletionLogprobs) -> String {
        let text = &self.speller.text;
        let (mut detokenizer, mut decoded, mut offset) = (Detokenizer::new(text.clone(), &[]), String::new(), 0);
        let scores = std::iter::once(None).chain(scores.iter().map(Some)).chain(std::iter::repeat(None));
        for (index, (&id, score)) in opening.tokens.iter().zip(scores).enumerate() {
            // A BOS that the tokenizer has added is no part of a text that was given.
            let is_added = index == 0
                && text.is_special(id)
                && !opening.text.is_empty()
                && !opening.text.starts_with(&text.spell(id));
            let piece = if is_added { String::new() } else { detokenizer.push(id) };
            if self.logprobs {
                self.note(logprobs, self.speller.other(id), score, offset);
            }
            offset += piece.chars().count();
            decoded += &piece;
        }
        if opening.text.is_empty() { decoded + &detokenizer.flush() } else { opening.text.clone() }
    }
}

impl Dialect for Completions {
    const ROUTE: &str = "/v1/completions";
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    const USAGE_ON_LAST_CHUNK: bool = true;
    type Choice = CompletionChoice;
    type Progress = Progress;

    fn begin(&self, opening: Arc<Opening>) -> Progress {
        Progress { opening: Some(opening), characters: 0 }
    }

    fn counts_tokens(&self) -> bool {
        !self.prompt_only
    }

    fn choice(&self, index: usize, progress: &mut Progress, pieces: &[Piece], _streamed: bool) -> CompletionChoice {
        let (mut logprobs, mut text, opening) = (CompletionLogprobs::default(), String::new(), progress.opening.take());
        if let Some(opening) = opening.as_ref().filter(|_| self.echo) {
            text = self.echo(opening, &pieces[0].scores, &mut logprobs);
            progress.characters = text.chars().count();
        }
        let said = if self.prompt_only { &[] } else { pieces };
        for piece in said {
            if self.logprobs {
                self.note(&mut logprobs, self.speller.chosen(piece), Some(&piece.token), progress.characters);
                progress.characters += if piece.special { 0 } else { piece.token_text.chars().count() };
            }
            text += &piece.text;
        }
        CompletionChoice {
            index,
            text,
            logprobs: self.logprobs.then_some(logprobs),
            finish_reason: finish_reason(pieces),
            ids: self.speller.ids(opening.as_deref(), said),
        }
    }
}

impl CompletionRequest {
    fn translate(self, app: &App) -> Result<Ask<Completions>, Error> {
        let Self { prompt, images, logprobs, echo, best_of, suffix, mut common } = self;
        if suffix.is_some_and(|suffix| !suffix.is_empty()) {
            return Err(Error::Suffix);
        }
        let mut prompts: Vec<Prompt> = match prompt {
            Prompts::Text(text) => vec![Prompt::Text(text)],
            Prompts::Texts(texts) => texts.into_iter().map(Prompt::Text).collect(),
            Prompts::Tokens(tokens) => vec![Prompt::Tokens(tokens)],
            Prompts::TokenLists(lists) => lists.into_iter().map(Prompt::Tokens).collect(),
        };
        app.settings.limits.prompts.check("the number of prompts", prompts.len()).map_err(Error::BatchSize)?;
        match (prompts.len(), images.filter(|urls| !urls.is_empty())) {
            (0, _) => return Err(Invalid::Empty.into()),
            (1, Some(urls)) => prompts = vec![Prompt::Marked(Box::new(prompts.remove(0)), urls)],
            (_, Some(_)) => return Err(Invalid::together("`images`", "several prompts").into()),
            (_, None) => {}
        }

        let (mut parameters, echo) = (common.parameters(app, logprobs)?, echo == Some(true));
        parameters.score_prompt = echo && logprobs.is_some();
        // A job makes at least one token, which is then left out.
        let prompt_only = echo && parameters.max_new_tokens == Some(0);
        if prompt_only {
            parameters.max_new_tokens = Some(1);
        }
        let dialect = Completions { speller: common.speller(app), logprobs: logprobs.is_some(), echo, prompt_only };
        Ask::new(app, common, dialect, prompts, parameters, best_of)
    }
}

/// OpenAI's completions
#[utoipa::path(post, path = "/v1/completions", tag = "OpenAI", request_body = CompletionRequest, responses(
    (status = 200, content((Envelope<CompletionChoice> = "application/json"), (ServerEvent = "text/event-stream"))),
    Refusals,
))]
pub async fn complete(State(app): State<Arc<App>>, Body(body): Body<CompletionRequest>) -> Result<Response, Error> {
    body.translate(&app).map_err(|error| refuse(Completions::ROUTE, error))?.respond(&app).await
}
