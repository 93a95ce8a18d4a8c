//! TGI's own routes: `/generate`, `/generate_stream` and `/`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::app::AppState;
use super::body::Body;
use super::response::{self, ErrorResponses, ServerEvent};
use super::response_format::ResponseFormat;
use crate::config::Limits;
use crate::pipeline::{Generation, GenerationOutput, TokenOutput, count};
use crate::telemetry::reject;
use crate::text::Tokenizer;
use crate::types::{Error, FinishReason, Parameters, Prompt, Request, RequestStats, ValidationError};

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
    grammar: Option<ResponseFormat>,
    pub adapter_id: Option<String>,
}

impl GenerateParameters {
    /// With the number of answers to generate.
    fn translate(self, limits: &Limits, streamed: bool) -> Result<(Parameters, usize), Error> {
        let sample = self.do_sample == Some(true)
            || self.temperature.is_some_and(|temperature| temperature != 1.0)
            || self.top_k.is_some()
            || self.top_p.is_some()
            || self.typical_p.is_some();
        let best_of = count("best_of", self.best_of, 1, None)?.unwrap_or(1);
        limits.best_of.check("`best_of`", best_of)?;
        // As in TGI, any temperature passes for sampling here, though one of 1 alone decodes greedily.
        let conflicts = [
            (!sample && self.temperature.is_none(), "greedy decoding"),
            (self.seed.is_some(), "`seed`"),
            (streamed, "streaming"),
        ];
        if let Some((_, conflict)) = conflicts.iter().find(|(present, _)| *present && best_of > 1) {
            return Err(ValidationError::incompatible("`best_of` above 1", conflict).into());
        }
        let wants_prompt_logprobs = self.decoder_input_details == Some(true);
        if wants_prompt_logprobs && streamed {
            return Err(ValidationError::incompatible("`decoder_input_details`", "streaming").into());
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
            wants_prompt_logprobs,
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
    fn of(output: &TokenOutput) -> Self {
        Self {
            id: output.token.id,
            text: output.token_text.clone(),
            logprob: output.token.logprob,
            special: output.special,
        }
    }

    fn top_of(output: &TokenOutput, tokenizer: &Tokenizer) -> Vec<Self> {
        let token =
            |id, logprob| Self { id, text: tokenizer.token_text(id), logprob, special: tokenizer.is_special(id) };
        output.token.top.iter().map(|candidate| token(candidate.id, candidate.logprob)).collect()
    }
}

#[derive(Serialize, ToSchema)]
struct PrefillToken {
    id: u32,
    text: String,
    logprob: Option<f32>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Ending)]
struct FinishDetails {
    finish_reason: &'static str,
    generated_tokens: usize,
    /// Null if greedy.
    seed: Option<u64>,
}

impl FinishDetails {
    fn of(stats: &RequestStats) -> Self {
        let finish_reason = match stats.reason {
            FinishReason::Length => "length",
            FinishReason::EosToken => "eos_token",
            FinishReason::StopSequence => "stop_sequence",
        };
        Self { finish_reason, generated_tokens: stats.generated_tokens, seed: stats.seed }
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = Generated)]
struct GenerateResponse {
    generated_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Details>,
}

#[derive(Serialize, ToSchema)]
struct Details {
    #[serde(flatten)]
    tokens: SequenceDetails,
    /// The answers that lost.
    #[serde(skip_serializing_if = "Option::is_none")]
    best_of_sequences: Option<Vec<BestOfSequence>>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Rival)]
struct BestOfSequence {
    generated_text: String,
    #[serde(flatten)]
    tokens: SequenceDetails,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Tokens)]
struct SequenceDetails {
    #[serde(flatten)]
    finish: FinishDetails,
    prefill: Vec<PrefillToken>,
    tokens: Vec<Token>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_tokens: Option<Vec<Vec<Token>>>,
}

impl SequenceDetails {
    fn of(GenerationOutput { prompt, outputs, stats }: &GenerationOutput, prefill: bool) -> Self {
        let tokenizer = &prompt.tokenizer;
        let logprobs = std::iter::once(None).chain(outputs[0].prompt_logprobs.iter().map(|token| Some(token.logprob)));
        let tokens = prompt.tokens.iter().zip(logprobs).filter(|_| prefill);
        let tops = || outputs.iter().map(|output| Token::top_of(output, tokenizer)).collect();
        Self {
            finish: FinishDetails::of(stats),
            prefill: tokens
                .map(|(&id, logprob)| PrefillToken { id, text: tokenizer.token_text(id), logprob })
                .collect(),
            tokens: outputs.iter().map(Token::of).collect(),
            top_tokens: (!outputs[0].token.top.is_empty()).then(tops),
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
    finish: FinishDetails,
    input_length: usize,
}

/// A request under way, and what its response is to hold.
struct GenerateCall {
    app: Arc<AppState>,
    characters: usize,
    details: bool,
    prefill: bool,
    /// Starts as the prompt, if the full text is wanted.
    text: String,
    started: Result<Vec<Generation>, Error>,
}

impl GenerateCall {
    async fn start(
        app: Arc<AppState>,
        route: &'static str,
        body: GenerateRequest,
        full_text: bool,
        streamed: bool,
    ) -> Self {
        let wire = body.parameters.unwrap_or(GenerateParameters { do_sample: Some(true), ..Default::default() });
        let (characters, prefill) = (body.inputs.chars().count(), wire.decoder_input_details == Some(true));
        let details = prefill || wire.details == Some(true);
        let full_text = wire.return_full_text.unwrap_or(full_text);
        let text = if full_text { body.inputs.clone() } else { String::new() };
        let started = match wire.translate(&app.settings.limits, streamed) {
            Ok((mut parameters, count)) => {
                parameters.wants_prompt_text = full_text;
                app.generator.start(route, Request { prompt: Prompt::Text(body.inputs), parameters }, count).await
            }
            Err(invalid) => Err(reject(route, invalid)),
        };
        Self { app, characters, details, prefill, text, started }
    }

    async fn answer(self) -> Result<(GenerateResponse, RequestStats), Error> {
        let Self { details, prefill, text, started, .. } = self;
        let mut candidates = try_join_all(started?.into_iter().map(Generation::finish)).await?;
        GenerationOutput::rank(&mut candidates);
        let (size, best) = (GenerationOutput::total_tokens(&candidates), candidates.remove(0));
        let tokens = |answer| SequenceDetails::of(answer, prefill);
        let best_of_sequence =
            |answer| BestOfSequence { tokens: tokens(answer), generated_text: text.clone() + &answer.text() };
        let details = details.then(|| {
            response::run_blocking(size, || Details {
                tokens: tokens(&best),
                best_of_sequences: (!candidates.is_empty()).then(|| candidates.iter().map(best_of_sequence).collect()),
            })
        });
        Ok((GenerateResponse { generated_text: text + &best.text(), details }, best.stats))
    }

    async fn respond<T: Serialize>(self, wrap: fn(GenerateResponse) -> T) -> Result<Response, Error> {
        let headers = response::compute_headers(&self.app, self.characters);
        let (generated, stats) = self.answer().await?;
        Ok(response::json(headers, &stats, wrap(generated)))
    }

    /// Errors are events too: the status is 200 regardless.
    fn streamed(self) -> Response {
        let Self { app, characters, details, mut text, started, .. } = self;
        let headers = response::compute_headers(&app, characters);
        let tokenizer =
            started.as_ref().map_or(&app.generator.preprocessor.tokenizer, |one| &one[0].prompt.tokenizer).clone();
        let events =
            response::token_stream(started.map(|mut one| one.remove(0))).enumerate().map(move |(index, output)| {
                let output = match output {
                    Ok(output) => output,
                    Err(error) => return response::event(&error.body()),
                };
                text += &output.text;
                let stats = output.stats.as_ref();
                response::event(&StreamEvent {
                    index: index + 1,
                    token: Token::of(&output),
                    top_tokens: Some(Token::top_of(&output, &tokenizer)).filter(|top| !top.is_empty()),
                    generated_text: stats.map(|_| std::mem::take(&mut text)),
                    details: stats.filter(|_| details).map(|stats| StreamDetails {
                        finish: FinishDetails::of(stats),
                        input_length: stats.prompt_tokens,
                    }),
                })
            });
        response::sse(headers, events)
    }
}

/// What `/generate` would give as `generated_text`.
pub async fn text(app: Arc<AppState>, route: &'static str, body: GenerateRequest) -> Result<String, Error> {
    Ok(GenerateCall::start(app, route, body, false, false).await.answer().await?.0.generated_text)
}

/// Generate text
#[utoipa::path(post, path = "/generate", tag = "TGI", request_body = GenerateRequest,
    responses((status = 200, body = GenerateResponse), ErrorResponses))]
pub async fn generate(State(app): State<Arc<AppState>>, Body(body): Body<GenerateRequest>) -> Result<Response, Error> {
    GenerateCall::start(app, "/generate", body, false, false).await.respond(|answer| answer).await
}

/// Generate text, with an event for each token
#[utoipa::path(post, path = "/generate_stream", tag = "TGI", request_body = GenerateRequest, responses(
    (status = 200, description = "Each event's data is a StreamEvent or an ErrorBody", body = ServerEvent, content_type = "text/event-stream"),
    ErrorResponses,
))]
pub async fn generate_stream(State(app): State<Arc<AppState>>, Body(body): Body<GenerateRequest>) -> Response {
    GenerateCall::start(app, "/generate_stream", body, false, true).await.streamed()
}

/// Stands in for the hub's text-generation pipeline, which repeats the prompt and answers with a list
#[utoipa::path(post, path = "/", operation_id = "either", tag = "TGI", request_body = GenerateRequest, responses(
    (status = 200, content((Vec<GenerateResponse> = "application/json"), (ServerEvent = "text/event-stream"))),
    ErrorResponses,
))]
pub async fn compat_generate(
    State(app): State<Arc<AppState>>,
    Body(body): Body<GenerateRequest>,
) -> Result<Response, Error> {
    let full_text = app.model.pipeline_tag.as_deref().is_none_or(|tag| tag == "text-generation");
    let stream = body.stream == Some(true);
    let call = GenerateCall::start(app, "/", body, full_text, stream).await;
    if stream { Ok(call.streamed()) } else { call.respond(|answer| [answer]).await }
}
