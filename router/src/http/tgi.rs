//! TGI's own routes: `/generate`, `/generate_stream` and `/`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::app::App;
use super::body::Body;
use super::response::{self, Refusals, ServerEvent};
use super::response_format::Format;
use crate::config::Limits;
use crate::pipeline::{Answer, Generation, Piece, count};
use crate::telemetry::refuse;
use crate::text::Text;
use crate::types::{Error, FinishReason, Invalid, Parameters, Prompt, Request, Summary};

#[derive(Deserialize, ToSchema)]
pub struct GenerateRequest {
    /// For a vision model, `![](URL)` is an image.
    #[schema(example = "The capital of France is")]
    pub inputs: String,
    /// Without them a request samples; with empty ones it is greedy.
    pub parameters: Option<GenerateParameters>,
    /// Only `/` reads it.
    stream: Option<bool>,
}

// Clients send explicit nulls, so every field is optional.
#[derive(Default, Deserialize, ToSchema)]
pub struct GenerateParameters {
    do_sample: Option<bool>,
    temperature: Option<f64>,
    top_k: Option<i64>,
    top_p: Option<f64>,
    typical_p: Option<f64>,
    repetition_penalty: Option<f64>,
    frequency_penalty: Option<f64>,
    seed: Option<u64>,
    /// By default, to the end of the context.
    #[schema(example = 20)]
    max_new_tokens: Option<i64>,
    /// Keep only so many of the prompt's last tokens.
    pub truncate: Option<i64>,
    top_n_tokens: Option<i64>,
    stop: Option<Vec<String>>,
    details: Option<bool>,
    return_full_text: Option<bool>,
    /// Generate so many answers, and give the one with the highest mean logprob.
    best_of: Option<i64>,
    /// Give the prompt's tokens and logprobs, in `details.prefill`.
    decoder_input_details: Option<bool>,
    watermark: Option<bool>,
    grammar: Option<Format>,
    adapter_id: Option<String>,
}

impl GenerateParameters {
    /// With the number of answers to generate.
    fn translate(self, limits: &Limits, streamed: bool) -> Result<(Parameters, usize), Invalid> {
        let sample = self.do_sample == Some(true)
            || self.temperature.is_some_and(|temperature| temperature != 1.0)
            || self.top_k.is_some()
            || self.top_p.is_some()
            || self.typical_p.is_some();
        let best_of = count("best_of", self.best_of, 1, None)?.unwrap_or(1);
        limits.best_of.check("`best_of`", best_of)?;
        let obstacles = [(!sample, "greedy decoding"), (self.seed.is_some(), "`seed`"), (streamed, "streaming")];
        if let Some((_, obstacle)) = obstacles.iter().find(|(present, _)| *present && best_of > 1) {
            return Err(Invalid::together("`best_of` above 1", obstacle));
        }
        let score_prompt = self.decoder_input_details == Some(true);
        if score_prompt && streamed {
            return Err(Invalid::together("`decoder_input_details`", "streaming"));
        }
        let parameters = Parameters {
            sample,
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            typical_p: self.typical_p,
            repetition_penalty: self.repetition_penalty,
            frequency_penalty: self.frequency_penalty,
            watermark: self.watermark == Some(true),
            grammar: self.grammar.map_or(Ok(None), |format| format.grammar(limits))?.map(Arc::new),
            seed: self.seed,
            max_new_tokens: self.max_new_tokens,
            truncate: self.truncate,
            top_n_tokens: self.top_n_tokens,
            score_prompt,
            stop: self.stop.unwrap_or_default(),
            keep_stop: true,
            adapter: self.adapter_id,
            ..Parameters::default()
        };
        Ok((parameters, best_of))
    }
}

#[derive(Serialize, ToSchema)]
struct Token {
    id: u32,
    text: String,
    logprob: f32,
    special: bool,
}

impl Token {
    fn of(piece: &Piece) -> Self {
        Self {
            id: piece.token.id,
            text: piece.token_text.clone(),
            logprob: piece.token.logprob,
            special: piece.special,
        }
    }

    fn top_of(piece: &Piece, text: &Text) -> Vec<Self> {
        let token = |id, logprob| Self { id, text: text.spell(id), logprob, special: text.is_special(id) };
        piece.token.top.iter().map(|candidate| token(candidate.id, candidate.logprob)).collect()
    }
}

#[derive(Serialize, ToSchema)]
struct PrefillToken {
    id: u32,
    text: String,
    logprob: Option<f32>,
}

#[derive(Serialize, ToSchema)]
struct Ending {
    finish_reason: &'static str,
    generated_tokens: usize,
    /// Null if greedy.
    seed: Option<u64>,
}

impl Ending {
    fn of(summary: &Summary) -> Self {
        let finish_reason = match summary.reason {
            FinishReason::Length => "length",
            FinishReason::EosToken => "eos_token",
            FinishReason::StopSequence => "stop_sequence",
        };
        Self { finish_reason, generated_tokens: summary.generated_tokens, seed: summary.seed }
    }
}

#[derive(Serialize, ToSchema)]
struct Generated {
    generated_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Details>,
}

#[derive(Serialize, ToSchema)]
struct Details {
    #[serde(flatten)]
    tokens: Tokens,
    /// The answers that lost.
    #[serde(skip_serializing_if = "Option::is_none")]
    best_of_sequences: Option<Vec<Rival>>,
}

#[derive(Serialize, ToSchema)]
struct Rival {
    generated_text: String,
    #[serde(flatten)]
    tokens: Tokens,
}

#[derive(Serialize, ToSchema)]
struct Tokens {
    #[serde(flatten)]
    ending: Ending,
    prefill: Vec<PrefillToken>,
    tokens: Vec<Token>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_tokens: Option<Vec<Vec<Token>>>,
}

impl Tokens {
    fn of(Answer { opening, pieces, summary }: &Answer, prefill: bool, text: &Text) -> Self {
        let logprobs = std::iter::once(None).chain(pieces[0].scores.iter().map(|token| Some(token.logprob)));
        let prompt = opening.tokens.iter().zip(logprobs).filter(|_| prefill);
        let tops = || pieces.iter().map(|piece| Token::top_of(piece, text)).collect();
        Self {
            ending: Ending::of(summary),
            prefill: prompt.map(|(&id, logprob)| PrefillToken { id, text: text.spell(id), logprob }).collect(),
            tokens: pieces.iter().map(Token::of).collect(),
            top_tokens: (!pieces[0].token.top.is_empty()).then(tops),
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct StreamEvent {
    index: usize,
    token: Token,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_tokens: Option<Vec<Token>>,
    generated_text: Option<String>,
    details: Option<StreamDetails>,
}

#[derive(Serialize, ToSchema)]
struct StreamDetails {
    #[serde(flatten)]
    ending: Ending,
    input_length: usize,
}

/// A request under way, and how to word its answer.
struct Call {
    app: Arc<App>,
    characters: usize,
    details: bool,
    prefill: bool,
    /// Starts as the prompt, if the full text is wanted.
    text: String,
    started: Result<Vec<Generation>, Error>,
}

impl Call {
    async fn start(app: Arc<App>, route: &'static str, body: GenerateRequest, full_text: bool, streamed: bool) -> Self {
        let wire = body.parameters.unwrap_or(GenerateParameters { do_sample: Some(true), ..Default::default() });
        let (characters, prefill) = (body.inputs.chars().count(), wire.decoder_input_details == Some(true));
        let details = prefill || wire.details == Some(true);
        let text = if wire.return_full_text.unwrap_or(full_text) { body.inputs.clone() } else { String::new() };
        let started = match wire.translate(&app.settings.limits, streamed) {
            Ok((parameters, count)) => {
                app.generator.start(route, Request { prompt: Prompt::Text(body.inputs), parameters }, count).await
            }
            Err(invalid) => Err(refuse(route, invalid)),
        };
        Self { app, characters, details, prefill, text, started }
    }

    async fn answer(self) -> Result<(Generated, Summary), Error> {
        let Self { app, details, prefill, text, started, .. } = self;
        let mut rivals = try_join_all(started?.into_iter().map(Generation::finish)).await?;
        Answer::rank(&mut rivals);
        let (size, best) = (Answer::size_of(&rivals), rivals.remove(0));
        let tokens = |answer| Tokens::of(answer, prefill, &app.generator.intake.text);
        let rival = |answer| Rival { tokens: tokens(answer), generated_text: text.clone() + &answer.text() };
        let details = details.then(|| {
            response::wording(size, || Details {
                tokens: tokens(&best),
                best_of_sequences: (!rivals.is_empty()).then(|| rivals.iter().map(rival).collect()),
            })
        });
        Ok((Generated { generated_text: text + &best.text(), details }, best.summary))
    }

    async fn whole<T: Serialize>(self, wrap: fn(Generated) -> T) -> Result<Response, Error> {
        let headers = response::compute_headers(&self.app, self.characters);
        let (generated, summary) = self.answer().await?;
        Ok(response::whole(headers, &summary, wrap(generated)))
    }

    /// Errors are events too: the status is 200 regardless.
    fn streamed(self) -> Response {
        let Self { app, characters, details, mut text, started, .. } = self;
        let headers = response::compute_headers(&app, characters);
        let events = response::pieces(started.map(|mut one| one.remove(0))).enumerate().map(move |(index, piece)| {
            let piece = match piece {
                Ok(piece) => piece,
                Err(error) => return response::event(&error.body()),
            };
            text += &piece.text;
            let summary = piece.summary.as_ref();
            response::event(&StreamEvent {
                index: index + 1,
                token: Token::of(&piece),
                top_tokens: Some(Token::top_of(&piece, &app.generator.intake.text)).filter(|top| !top.is_empty()),
                generated_text: summary.map(|_| std::mem::take(&mut text)),
                details: summary
                    .filter(|_| details)
                    .map(|summary| StreamDetails { ending: Ending::of(summary), input_length: summary.prompt_tokens }),
            })
        });
        response::streamed(headers, events)
    }
}

/// What `/generate` would give as `generated_text`.
pub async fn text(app: Arc<App>, route: &'static str, body: GenerateRequest) -> Result<String, Error> {
    Ok(Call::start(app, route, body, false, false).await.answer().await?.0.generated_text)
}

/// Generate text
#[utoipa::path(post, path = "/generate", tag = "TGI", request_body = GenerateRequest,
    responses((status = 200, body = Generated), Refusals))]
pub async fn generate(State(app): State<Arc<App>>, Body(body): Body<GenerateRequest>) -> Result<Response, Error> {
    Call::start(app, "/generate", body, false, false).await.whole(|answer| answer).await
}

/// Generate text, with an event for each token
#[utoipa::path(post, path = "/generate_stream", tag = "TGI", request_body = GenerateRequest, responses(
    (status = 200, description = "Each event's data is a StreamEvent or an ErrorBody", body = ServerEvent, content_type = "text/event-stream"),
    Refusals,
))]
pub async fn generate_stream(State(app): State<Arc<App>>, Body(body): Body<GenerateRequest>) -> Response {
    Call::start(app, "/generate_stream", body, false, true).await.streamed()
}

/// Stands in for the hub's text-generation pipeline, which repeats the prompt and answers with a list
#[utoipa::path(post, path = "/", tag = "TGI", request_body = GenerateRequest, responses(
    (status = 200, content((Vec<Generated> = "application/json"), (ServerEvent = "text/event-stream"))),
    Refusals,
))]
pub async fn either(State(app): State<Arc<App>>, Body(body): Body<GenerateRequest>) -> Result<Response, Error> {
    let full_text = app.model.pipeline_tag.as_deref().is_none_or(|tag| tag == "text-generation");
    let stream = body.stream == Some(true);
    let call = Call::start(app, "/", body, full_text, stream).await;
    if stream { Ok(call.streamed()) } else { call.whole(|answer| [answer]).await }
}
