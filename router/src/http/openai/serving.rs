//! OpenAI's dialect: how a translated body, of either route, is run and answered.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::response::Response;
use axum::response::sse::Event;
use futures_util::future::try_join_all;
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use serde_json::json;
use utoipa::ToSchema;

use super::fields::Common;
use crate::http::app::App;
use crate::http::response;
use crate::pipeline::{Answer, Generation, Opening, Piece, count};
use crate::types::{Error, FinishReason, Invalid, Parameters, Prompt, Request, Summary};

/// What differs between the two routes.
pub trait Dialect: Send + Sync + 'static {
    const ROUTE: &str;
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    /// Whether, unasked, each choice's last chunk has its usage, as in TGI.
    const USAGE_ON_LAST_CHUNK: bool;
    type Choice: Serialize;
    /// What is kept of a choice between its chunks.
    type Progress: Send;

    fn begin(&self, opening: Arc<Opening>) -> Self::Progress;
    /// `pieces` are never none.
    fn choice(&self, index: usize, progress: &mut Self::Progress, pieces: &[Piece], streamed: bool) -> Self::Choice;

    /// Whether the generated tokens are part of the answer.
    fn counts_tokens(&self) -> bool {
        true
    }
}

/// Of the choice that ends with `pieces`; `None` if it goes on.
pub fn finish_reason(pieces: &[Piece]) -> Option<&'static str> {
    let summary = pieces.last()?.summary.as_ref()?;
    Some(if summary.reason == FinishReason::Length { "length" } else { "stop" })
}

#[derive(Clone, Serialize, ToSchema)]
struct Heading {
    id: String,
    created: u64,
    model: String,
    system_fingerprint: String,
}

#[derive(Serialize, ToSchema)]
pub struct Envelope<Choice> {
    object: &'static str,
    #[serde(flatten)]
    heading: Heading,
    pub choices: Vec<Choice>,
    usage: Option<Usage>,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
struct PromptDetails {
    cached_tokens: usize,
}

impl Usage {
    /// A prompt counts once, however many answers it has.
    fn add(&mut self, summary: &Summary, prompt: bool, generated: bool) {
        self.prompt_tokens += summary.prompt_tokens * usize::from(prompt);
        self.prompt_tokens_details.cached_tokens += summary.cached_tokens * usize::from(prompt);
        self.completion_tokens += summary.generated_tokens * usize::from(generated);
        self.total_tokens = self.prompt_tokens + self.completion_tokens;
    }
}

/// A translated body.
pub struct Ask<D> {
    requests: Vec<Request>,
    stream: bool,
    wording: Wording<D>,
}

/// How its generations become the reply.
struct Wording<D> {
    dialect: D,
    heading: Heading,
    include_usage: bool,
    /// For each prompt: the answers that are generated, and the best of them that are given.
    generated: usize,
    given: usize,
}

impl<D: Dialect> Ask<D> {
    /// `prompts` are never none.
    pub fn new(
        app: &App,
        common: Common,
        dialect: D,
        prompts: Vec<Prompt>,
        parameters: Parameters,
        best_of: Option<i64>,
    ) -> Result<Self, Error> {
        let (limits, stream) = (&app.settings.limits, common.stream == Some(true));
        let given = count("n", common.n, 1, None)?.unwrap_or(1);
        // Clients send 1, its default, beside any `n`.
        let generated = count("best_of", best_of.filter(|&count| count != 1), given, None)?.unwrap_or(given);
        limits.choices.check("`n` or `best_of`", generated)?;
        app.generator.could_hold(generated * prompts.len())?;
        if stream && generated > given {
            return Err(Invalid::together("`best_of`", "streaming").into());
        }
        // Before they are copied for each prompt.
        if prompts.len() > 1 {
            app.generator.intake.validator.check(&parameters)?;
        }
        let label = app.settings.docker_label.as_deref().unwrap_or("native");
        let heading = Heading {
            id: format!("{}-{:032x}", D::ID_PREFIX, rand::random::<u128>()),
            created: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
            model: common.model.filter(|model| model != "tgi").unwrap_or_else(|| app.settings.model_id.clone()),
            system_fingerprint: format!("{}-{label}", env!("CARGO_PKG_VERSION")),
        };
        let include_usage = common.stream_options.is_some_and(|options| options.include_usage == Some(true));
        let requests = prompts.into_iter().map(|prompt| Request { prompt, parameters: parameters.clone() }).collect();
        Ok(Self { requests, stream, wording: Wording { dialect, heading, include_usage, generated, given } })
    }

    pub async fn respond(self, app: &App) -> Result<Response, Error> {
        let headers =
            response::compute_headers(app, self.requests.iter().map(|request| request.prompt.characters()).sum());
        if !self.stream {
            let (body, summary) = self.answer(app).await?;
            return Ok(response::whole(headers, &summary, body));
        }
        // A request that cannot start gets its status even if it asked for a stream: OpenAI's clients retry on 429.
        let generations = start::<D>(app, self.requests, self.wording.generated).await?;
        Ok(response::streamed(headers, self.wording.events(generations)))
    }

    /// The whole body; and the slowest answer's times, with the tokens of all.
    pub async fn answer(self, app: &App) -> Result<(Envelope<D::Choice>, Summary), Error> {
        let Wording { dialect, heading, generated, given, .. } = self.wording;
        let generations = start::<D>(app, self.requests, generated).await?;
        let mut answers = try_join_all(generations.into_iter().map(Generation::finish)).await?;
        let (mut usage, mut choices, mut slowest) = (Usage::default(), Vec::new(), answers[0].summary.clone());
        response::wording(Answer::size_of(&answers), || {
            for answers in answers.chunks_mut(generated) {
                for (index, Answer { summary, .. }) in answers.iter().enumerate() {
                    usage.add(summary, index == 0, dialect.counts_tokens());
                    if summary.total > slowest.total {
                        slowest = summary.clone();
                    }
                }
                if generated > given {
                    Answer::rank(answers);
                }
                for Answer { opening, pieces, .. } in &answers[..given] {
                    choices.push(dialect.choice(choices.len(), &mut dialect.begin(opening.clone()), pieces, false));
                }
            }
        });
        (slowest.prompt_tokens, slowest.generated_tokens) = (usage.prompt_tokens, usage.completion_tokens);
        Ok((Envelope { object: D::OBJECT, heading, choices, usage: Some(usage) }, slowest))
    }
}

async fn start<D: Dialect>(app: &App, requests: Vec<Request>, each: usize) -> Result<Vec<Generation>, Error> {
    let started = requests.into_iter().map(|request| app.generator.start(D::ROUTE, request, each));
    Ok(try_join_all(started).await?.into_iter().flatten().collect())
}

impl<D: Dialect> Wording<D> {
    fn events(self, generations: Vec<Generation>) -> impl Stream<Item = Event> + Send {
        let mut progress: Vec<_> = generations.iter().map(|each| self.dialect.begin(each.opening.clone())).collect();
        let (mut total, mut open) = (Usage::default(), generations.len());
        let numbered = |(index, generation)| response::pieces(Ok(generation)).map(move |piece| (index, piece)).boxed();
        let pieces = stream::select_all(generations.into_iter().enumerate().map(numbered));
        let events = pieces.flat_map(move |(index, piece)| {
            let chunk = |choices, usage| {
                Some(response::event(&Envelope {
                    object: D::CHUNK_OBJECT,
                    heading: self.heading.clone(),
                    choices,
                    usage,
                }))
            };
            let events = match piece {
                Ok(piece) => {
                    let mut own = None;
                    if let Some(summary) = &piece.summary {
                        open -= 1;
                        total.add(summary, index % self.generated == 0, self.dialect.counts_tokens());
                        own.insert(Usage::default()).add(summary, true, self.dialect.counts_tokens());
                    }
                    let choice = response::wording(piece.scores.len(), || {
                        self.dialect.choice(index, &mut progress[index], &[piece], true)
                    });
                    let first = chunk(vec![choice], own.filter(|_| D::USAGE_ON_LAST_CHUNK && !self.include_usage));
                    [first, if self.include_usage && open == 0 { chunk(vec![], Some(total)) } else { None }]
                }
                Err(error) => [Some(error_event(&error)), None],
            };
            stream::iter(events.into_iter().flatten())
        });
        events.chain(stream::iter([Event::default().data("[DONE]")]))
    }
}

fn error_event(error: &Error) -> Event {
    let (message, status) = (error.to_string(), error.status().as_u16());
    response::event(&json!({"error": {"message": message, "http_status_code": status}, "error_type": error.kind()}))
}
