//! What OpenAI's chat and completions routes share.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::response::Response;
use axum::response::sse::Event;
use futures_util::{StreamExt, future::try_join_all, stream};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{App, reply};
use crate::error::{Error, Invalid};
use crate::generation::{Piece, Summary, refuse};
use crate::request::{FinishReason, Parameters, Prompt, Request};

#[derive(Deserialize)]
#[serde(untagged, expecting = "`stop` must be a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

#[derive(Deserialize)]
pub struct Common {
    model: Option<String>,
    adapter_id: Option<String>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    max_tokens: Option<i64>,
    max_completion_tokens: Option<i64>,
    temperature: Option<f64>,
    top_k: Option<i64>,
    top_p: Option<f64>,
    repetition_penalty: Option<f64>,
    frequency_penalty: Option<f64>,
    presence_penalty: Option<f64>,
    /// Any 64 bits, signed or not.
    seed: Option<serde_json::Number>,
    stop: Option<Stop>,
    ignore_eos: Option<bool>,
    n: Option<i64>,
    min_p: Option<f64>,
    min_tokens: Option<i64>,
    logit_bias: Option<Map<String, Value>>,
    response_format: Option<Value>,
}

impl Common {
    fn parameters(&self, top_n_tokens: Option<i64>) -> Result<Parameters, Invalid> {
        Invalid::refuse_any([
            ("n", self.n.is_some_and(|count| count != 1)),
            ("min_p", self.min_p.is_some_and(|share| share != 0.0)),
            ("min_tokens", self.min_tokens.is_some_and(|count| count != 0)),
            ("logit_bias", self.logit_bias.as_ref().is_some_and(|biases| !biases.is_empty())),
            ("response_format", self.response_format.as_ref().is_some_and(|format| format["type"] != "text")),
        ])?;
        let seed = self.seed.as_ref().map(|seed| {
            let bits = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
            bits.ok_or_else(|| Invalid::parameter("seed", "a 64-bit integer", seed))
        });
        Ok(Parameters {
            sample: self.temperature != Some(0.0),
            temperature: self.temperature.filter(|&temperature| temperature != 0.0),
            top_k: self.top_k.filter(|count| ![-1, 0].contains(count)),
            top_p: self.top_p.filter(|&share| share != 1.0),
            repetition_penalty: self.repetition_penalty,
            frequency_penalty: self.frequency_penalty,
            presence_penalty: self.presence_penalty,
            seed: seed.transpose()?,
            max_new_tokens: self.max_completion_tokens.or(self.max_tokens),
            top_n_tokens,
            ignore_eos: self.ignore_eos == Some(true),
            stop: match &self.stop {
                Some(Stop::One(stop)) => vec![stop.clone()],
                Some(Stop::Many(stops)) => stops.clone(),
                None => Vec::new(),
            },
            ..Parameters::default()
        })
    }
}

/// What differs between the two routes.
pub trait Dialect: Send + 'static {
    const ROUTE: &str;
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    /// Whether, unasked, each choice's last chunk has its usage, as in TGI.
    const USAGE_ON_LAST_CHUNK: bool;
    type Choice: Serialize;

    /// How many of the likeliest tokens to report.
    fn top_n_tokens(&self) -> Option<i64>;
    fn choice(&mut self, index: usize, pieces: &[Piece], streamed: bool) -> Self::Choice;
}

/// Of the choice that ends with `pieces`; `None` if it goes on.
pub fn finish_reason(pieces: &[Piece]) -> Option<&'static str> {
    let summary = pieces.last()?.summary.as_ref()?;
    Some(if summary.reason == FinishReason::Length { "length" } else { "stop" })
}

#[derive(Serialize)]
struct Heading {
    id: String,
    created: u64,
    model: String,
    system_fingerprint: &'static str,
}

#[derive(Serialize)]
struct Envelope<'a, Choice> {
    object: &'static str,
    #[serde(flatten)]
    heading: &'a Heading,
    choices: Vec<Choice>,
    usage: Option<Value>,
}

fn usage(summaries: &[Summary]) -> Value {
    let sum = |count: fn(&Summary) -> usize| summaries.iter().map(count).sum::<usize>();
    json!({
        "prompt_tokens": sum(|summary| summary.prompt_tokens),
        "completion_tokens": sum(|summary| summary.generated_tokens),
        "total_tokens": sum(|summary| summary.prompt_tokens + summary.generated_tokens),
        "prompt_tokens_details": {"cached_tokens": sum(|summary| summary.cached_tokens)},
    })
}

/// Answers with one choice for each of `prompts`, which are never none.
pub async fn respond<D: Dialect>(
    app: Arc<App>,
    common: Common,
    mut dialect: D,
    prompts: Result<Vec<Prompt>, Invalid>,
) -> Result<Response, Error> {
    let translated = prompts.and_then(|prompts| Ok((prompts, common.parameters(dialect.top_n_tokens())?)));
    let (prompts, mut parameters) = translated.map_err(|invalid| refuse(D::ROUTE, invalid))?;
    // Any other `model` is the base: clients have to send something, and send "tgi" or "dummy".
    parameters.adapter =
        common.adapter_id.or(common.model.clone().filter(|name| app.generator.intake.adapters.ever_had(name)));
    let headers = reply::compute_headers(&app, prompts.iter().map(Prompt::characters).sum());
    let heading = Heading {
        id: format!("{}-{:032x}", D::ID_PREFIX, rand::random::<u128>()),
        created: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
        model: common.model.filter(|model| model != "tgi").unwrap_or_else(|| app.settings.model_id.clone()),
        system_fingerprint: concat!(env!("CARGO_PKG_VERSION"), "-native"),
    };
    let requests = prompts.into_iter().map(|prompt| Request { prompt, parameters: parameters.clone() });
    // A request that cannot start gets its status even if it asked for a stream: OpenAI's clients retry on 429.
    let generations = try_join_all(requests.map(|request| app.generator.start(D::ROUTE, request))).await?;

    if common.stream != Some(true) {
        let answers = try_join_all(generations.into_iter().map(|generation| generation.finish())).await?;
        let (pieces, summaries): (Vec<_>, Vec<_>) = answers.into_iter().unzip();
        let choices = pieces.iter().enumerate().map(|(index, pieces)| dialect.choice(index, pieces, false)).collect();
        let body = Envelope { object: D::OBJECT, heading: &heading, choices, usage: Some(usage(&summaries)) };
        return Ok(reply::whole(headers, &Summary::of_all(&summaries), body));
    }

    let include_usage = common.stream_options.is_some_and(|options| options.include_usage == Some(true));
    let (count, mut summaries) = (generations.len(), Vec::new());
    let numbered = |(index, generation)| reply::pieces(Ok(generation)).map(move |piece| (index, piece)).boxed();
    let events =
        stream::select_all(generations.into_iter().enumerate().map(numbered)).flat_map(move |(index, piece)| {
            let chunk =
                |choices, usage| reply::event(&Envelope { object: D::CHUNK_OBJECT, heading: &heading, choices, usage });
            stream::iter(
                match piece {
                    Ok(piece) => {
                        summaries.extend(piece.summary.clone());
                        let own_usage = piece.summary.clone().filter(|_| D::USAGE_ON_LAST_CHUNK && !include_usage);
                        let choice = dialect.choice(index, &[piece], true);
                        let total =
                            (include_usage && summaries.len() == count).then(|| chunk(vec![], Some(usage(&summaries))));
                        [Some(chunk(vec![choice], own_usage.map(|summary| usage(&[summary])))), total]
                    }
                    Err(error) => [Some(error_event(&error)), None],
                }
                .into_iter()
                .flatten(),
            )
        });
    Ok(reply::streamed(headers, events.chain(stream::iter([Event::default().data("[DONE]")]))))
}

fn error_event(error: &Error) -> Event {
    let (status, kind) = error.status_and_type();
    reply::event(
        &json!({"error": {"message": error.to_string(), "http_status_code": status.as_u16()}, "error_type": kind}),
    )
}
