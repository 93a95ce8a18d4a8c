//! TGI's own routes: `/generate`, `/generate_stream`, `/` and `/tokenize`.

use std::ops::Range;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{App, reply};
use crate::error::{Error, Invalid};
use crate::generation::{Generation, Piece, Summary, refuse};
use crate::intake::Intake;
use crate::request::{FinishReason, Parameters, Prompt, Request};
use crate::text::Text;

#[derive(Deserialize)]
pub struct Body {
    inputs: String,
    parameters: Option<Wire>,
    /// Only `/` reads it.
    stream: Option<bool>,
}

/// Clients send explicit nulls, so every field is optional.
#[derive(Default, Deserialize)]
struct Wire {
    do_sample: Option<bool>,
    temperature: Option<f64>,
    top_k: Option<i64>,
    top_p: Option<f64>,
    typical_p: Option<f64>,
    repetition_penalty: Option<f64>,
    frequency_penalty: Option<f64>,
    seed: Option<u64>,
    max_new_tokens: Option<i64>,
    truncate: Option<i64>,
    top_n_tokens: Option<i64>,
    stop: Option<Vec<String>>,
    details: Option<bool>,
    return_full_text: Option<bool>,
    best_of: Option<i64>,
    decoder_input_details: Option<bool>,
    watermark: Option<bool>,
    grammar: Option<Value>,
    adapter_id: Option<String>,
}

impl Wire {
    fn parameters(self) -> Result<Parameters, Invalid> {
        Invalid::refuse_any([
            ("best_of", self.best_of.is_some_and(|count| count != 1)),
            ("decoder_input_details", self.decoder_input_details == Some(true)),
            ("watermark", self.watermark == Some(true)),
            ("grammar", self.grammar.is_some()),
        ])?;
        let shaped = self.temperature.is_some_and(|temperature| temperature != 1.0)
            || self.top_k.is_some()
            || self.top_p.is_some()
            || self.typical_p.is_some();
        Ok(Parameters {
            sample: self.do_sample == Some(true) || shaped,
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            typical_p: self.typical_p,
            repetition_penalty: self.repetition_penalty,
            frequency_penalty: self.frequency_penalty,
            seed: self.seed,
            max_new_tokens: self.max_new_tokens,
            truncate: self.truncate,
            top_n_tokens: self.top_n_tokens,
            stop: self.stop.unwrap_or_default(),
            keep_stop: true,
            adapter: self.adapter_id,
            ..Parameters::default()
        })
    }
}

#[derive(Serialize)]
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

#[derive(Serialize)]
struct Ending {
    finish_reason: &'static str,
    generated_tokens: usize,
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

#[derive(Serialize)]
struct Answer {
    generated_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Details>,
}

#[derive(Serialize)]
struct Details {
    #[serde(flatten)]
    ending: Ending,
    prefill: [Token; 0],
    tokens: Vec<Token>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_tokens: Vec<Vec<Token>>,
}

#[derive(Serialize)]
struct StreamEvent {
    index: usize,
    token: Token,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_tokens: Vec<Token>,
    generated_text: Option<String>,
    details: Option<StreamDetails>,
}

#[derive(Serialize)]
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
    /// Starts as the prompt, if the full text is wanted.
    text: String,
    started: Result<Generation, Error>,
}

impl Call {
    async fn start(app: Arc<App>, route: &'static str, body: Body, full_text: bool) -> Self {
        // As in TGI: without `parameters` a request samples, and with empty ones it is greedy.
        let wire = body.parameters.unwrap_or(Wire { do_sample: Some(true), ..Wire::default() });
        let (characters, details) = (body.inputs.chars().count(), wire.details == Some(true));
        let text = if wire.return_full_text.unwrap_or(full_text) { body.inputs.clone() } else { String::new() };
        let started = match wire.parameters() {
            Ok(parameters) => {
                app.generator.start(route, Request { prompt: Prompt::Text(body.inputs), parameters }).await
            }
            Err(invalid) => Err(refuse(route, invalid)),
        };
        Self { app, characters, details, text, started }
    }

    async fn whole<T: Serialize>(self, wrap: fn(Answer) -> T) -> Result<Response, Error> {
        let Self { app, characters, details, mut text, started } = self;
        let (pieces, summary) = started?.finish().await?;
        text.extend(pieces.iter().map(|piece| piece.text.as_str()));
        let tops = pieces.iter().map(|piece| Token::top_of(piece, &app.generator.intake.text));
        let details = details.then(|| Details {
            ending: Ending::of(&summary),
            prefill: [],
            tokens: pieces.iter().map(Token::of).collect(),
            top_tokens: tops.filter(|top| !top.is_empty()).collect(),
        });
        let answer = wrap(Answer { generated_text: text, details });
        Ok(reply::whole(reply::compute_headers(&app, characters), &summary, answer))
    }

    /// Errors are events too: the status is 200 regardless.
    fn streamed(self) -> Response {
        let Self { app, characters, details, mut text, started } = self;
        let headers = reply::compute_headers(&app, characters);
        let events = reply::pieces(started).enumerate().map(move |(index, piece)| {
            let piece = match piece {
                Ok(piece) => piece,
                Err(error) => return reply::event(&error.body()),
            };
            text += &piece.text;
            let summary = piece.summary.as_ref();
            reply::event(&StreamEvent {
                index: index + 1,
                token: Token::of(&piece),
                top_tokens: Token::top_of(&piece, &app.generator.intake.text),
                generated_text: summary.map(|_| std::mem::take(&mut text)),
                details: summary
                    .filter(|_| details)
                    .map(|summary| StreamDetails { ending: Ending::of(summary), input_length: summary.prompt_tokens }),
            })
        });
        reply::streamed(headers, events)
    }
}

pub async fn generate(State(app): State<Arc<App>>, Json(body): Json<Body>) -> Result<Response, Error> {
    Call::start(app, "/generate", body, false).await.whole(|answer| answer).await
}

pub async fn generate_stream(State(app): State<Arc<App>>, Json(body): Json<Body>) -> Response {
    Call::start(app, "/generate_stream", body, false).await.streamed()
}

/// `/` stands in for the hub's text-generation pipeline, which repeats the prompt and answers with a list.
pub async fn either(State(app): State<Arc<App>>, Json(body): Json<Body>) -> Result<Response, Error> {
    let full_text = app.model.pipeline_tag.as_deref().is_none_or(|tag| tag == "text-generation");
    let stream = body.stream == Some(true);
    let call = Call::start(app, "/", body, full_text).await;
    if stream { Ok(call.streamed()) } else { call.whole(|answer| [answer]).await }
}

#[derive(Serialize)]
pub struct Span {
    id: u32,
    text: String,
    start: usize,
    stop: usize,
}

/// The tokens of a prompt, with the bytes that each one covers in the text that comes second.
pub async fn spans(app: &App, prompt: Prompt, keep_last: Option<usize>) -> Result<(Vec<Span>, String), Error> {
    // Images make this work for the shard, which only so many requests may ask for at once.
    let _place = app.model.vision.as_ref().map(|_| app.generator.place()).transpose()?;
    let special = !matches!(prompt, Prompt::Chat(_));
    let (inputs, _) = app.generator.intake.spell_out(prompt).await?;
    let work = move |intake: &Intake| {
        let span = |(id, bytes): (u32, Range<usize>)| {
            let text = String::from_utf8_lossy(inputs.as_bytes().get(bytes.clone()).unwrap_or_default()).into();
            Span { id, text, start: bytes.start, stop: bytes.end }
        };
        let tokens = intake.text.tokenize(&inputs, special, keep_last, intake.limits.max_input_tokens)?;
        Ok((tokens.into_iter().map(span).collect(), inputs))
    };
    app.generator.intake.on_worker(work).await
}

pub async fn tokenize(State(app): State<Arc<App>>, Json(body): Json<Body>) -> Result<Json<Vec<Span>>, Error> {
    let truncate = crate::validation::count("truncate", body.parameters.and_then(|wire| wire.truncate), 1, None)?;
    Ok(Json(spans(&app, Prompt::Text(body.inputs), truncate).await?.0))
}
