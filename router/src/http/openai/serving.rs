//! How a translated request to either OpenAI route is run and answered.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::response::Response;
use axum::response::sse::Event;
use futures_util::future::try_join_all;
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use serde_json::json;
use utoipa::ToSchema;

use super::fields::{CommonFields, PromptLogprobs};
use crate::http::app::AppState;
use crate::http::response;
use crate::pipeline::{Generation, GenerationOutput, TokenOutput, TokenizedPrompt, count};
use crate::telemetry::request_id;
use crate::types::{Account, Error, FinishReason, Parameters, Prompt, Request, RequestStats, ValidationError};

/// What differs between the two routes.
pub trait Endpoint: Send + Sync + 'static {
    const ROUTE: &str;
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    /// Whether, unasked, each choice's last chunk has its usage, as in TGI.
    const USAGE_ON_LAST_CHUNK: bool;
    type Choice: Serialize;
    /// What is kept of a choice between its chunks.
    type ChoiceState: Send;

    fn begin(&self, prompt: Arc<TokenizedPrompt>) -> Self::ChoiceState;
    /// `outputs` is never empty.
    fn choice(
        &self,
        index: usize,
        state: &mut Self::ChoiceState,
        outputs: &[TokenOutput],
        streamed: bool,
    ) -> Self::Choice;

    /// Those that stand beside the choices, not in each.
    fn shared_prompt_logprobs(&self, _answer: &GenerationOutput) -> Option<PromptLogprobs> {
        None
    }

    /// The `prompt_token_ids` that stand beside the choices too.
    fn shared_prompt_ids(&self, _prompt: &TokenizedPrompt) -> Option<Vec<u32>> {
        None
    }

    /// Whether the generated tokens are part of the answer.
    fn counts_tokens(&self) -> bool {
        true
    }
}

/// Of the choice that ends with `outputs`; `None` if it goes on.
pub fn finish_reason(outputs: &[TokenOutput]) -> Option<&'static str> {
    let stats = outputs.last()?.stats.as_ref()?;
    Some(if stats.reason == FinishReason::Length { "length" } else { "stop" })
}

#[derive(Clone, Serialize, ToSchema)]
#[schema(as = Heading)]
struct ResponseMetadata {
    id: String,
    created: u64,
    model: String,
    system_fingerprint: String,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Envelope)]
pub struct OpenAiResponse<Choice> {
    object: &'static str,
    #[serde(flatten)]
    metadata: ResponseMetadata,
    pub choices: Vec<Choice>,
    usage: Option<Usage>,
    /// In chat, if asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<PromptLogprobs>,
    /// In a whole chat answer, with `return_token_ids`.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
    completion_tokens_details: CompletionDetails,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
struct CompletionDetails {
    reasoning_tokens: usize,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
struct PromptDetails {
    cached_tokens: usize,
}

impl Usage {
    /// A prompt counts once, however many answers it has.
    fn add(&mut self, stats: &RequestStats, prompt: bool, generated: bool) {
        self.prompt_tokens += stats.prompt_tokens * usize::from(prompt);
        self.prompt_tokens_details.cached_tokens += stats.cached_tokens * usize::from(prompt);
        self.completion_tokens += stats.generated_tokens * usize::from(generated);
        self.completion_tokens_details.reasoning_tokens += stats.reasoning_tokens;
        self.total_tokens = self.prompt_tokens + self.completion_tokens;
    }
}

/// A translated body.
pub struct OpenAiRequest<D> {
    requests: Vec<Request>,
    stream: bool,
    responder: Responder<D>,
}

/// Turns its generations into the response.
struct Responder<D> {
    endpoint: D,
    metadata: ResponseMetadata,
    include_usage: bool,
    /// For each prompt: the answers that are generated, and the best of them that are given.
    generated: usize,
    given: usize,
}

impl<D: Endpoint> OpenAiRequest<D> {
    /// `prompts` is never empty.
    pub fn new(
        app: &AppState,
        common: CommonFields,
        endpoint: D,
        prompts: Vec<Prompt>,
        parameters: Parameters,
        best_of: Option<i64>,
    ) -> Result<Self, Error> {
        let (limits, stream) = (&app.settings.limits, common.stream == Some(true));
        let given = count("n", common.n, 1, None)?.unwrap_or(1);
        // Clients send 1, its default, beside any `n`.
        let generated = count("best_of", best_of.filter(|&count| count != 1), given, None)?.unwrap_or(given);
        limits.choices.check("`n` or `best_of`", generated)?;
        app.generator.check_capacity(generated * prompts.len())?;
        if stream && generated > given {
            return Err(ValidationError::incompatible("`best_of`", "streaming").into());
        }
        // Before they are copied for each prompt.
        if prompts.len() > 1 {
            app.generator.preprocessor.for_adapter(parameters.adapter.as_deref())?.validator.check(&parameters)?;
            let stops: usize = parameters.stop.iter().map(String::len).sum();
            Account::current().charge(prompts.len() * (stops + size_of_val(&*parameters.logit_bias)))?;
        }
        let label = app.settings.docker_label.as_deref().unwrap_or("native");
        let metadata = ResponseMetadata {
            id: format!("{}-{}", D::ID_PREFIX, request_id::current()),
            created: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
            model: common.model(app)?.name,
            system_fingerprint: format!("{}-{label}", env!("CARGO_PKG_VERSION")),
        };
        let include_usage = common.stream_options.is_some_and(|options| options.include_usage == Some(true));
        let requests = prompts.into_iter().map(|prompt| Request { prompt, parameters: parameters.clone() }).collect();
        Ok(Self { requests, stream, responder: Responder { endpoint, metadata, include_usage, generated, given } })
    }

    pub async fn respond(self, app: &AppState) -> Result<Response, Error> {
        let headers =
            response::compute_headers(app, self.requests.iter().map(|request| request.prompt.characters()).sum());
        if !self.stream {
            let (body, stats) = self.answer(app).await?;
            return Ok(response::json(headers, &stats, body));
        }
        // A request that cannot start gets its status even if it asked for a stream: OpenAI's clients retry on 429.
        let generations = start::<D>(app, self.requests, self.responder.generated).await?;
        Ok(response::sse(headers, self.responder.events(generations)))
    }

    /// The whole body; and the slowest answer's times, with the tokens of all.
    pub async fn answer(self, app: &AppState) -> Result<(OpenAiResponse<D::Choice>, RequestStats), Error> {
        let Responder { endpoint, metadata, generated, given, .. } = self.responder;
        let generations = start::<D>(app, self.requests, generated).await?;
        let mut answers = try_join_all(generations.into_iter().map(Generation::finish)).await?;
        let (mut usage, mut choices, mut slowest) = (Usage::default(), Vec::new(), answers[0].stats.clone());
        let prompt_logprobs = response::run_blocking(GenerationOutput::total_tokens(&answers), || {
            for answers in answers.chunks_mut(generated) {
                for (index, GenerationOutput { stats, .. }) in answers.iter().enumerate() {
                    usage.add(stats, index == 0, endpoint.counts_tokens());
                    if stats.total > slowest.total {
                        slowest = stats.clone();
                    }
                }
                if generated > given {
                    GenerationOutput::rank(answers);
                }
                for GenerationOutput { prompt, outputs, .. } in &answers[..given] {
                    choices.push(endpoint.choice(choices.len(), &mut endpoint.begin(prompt.clone()), outputs, false));
                }
            }
            endpoint.shared_prompt_logprobs(&answers[0])
        });
        (slowest.prompt_tokens, slowest.generated_tokens) = (usage.prompt_tokens, usage.completion_tokens);
        let prompt_token_ids = endpoint.shared_prompt_ids(&answers[0].prompt);
        Ok((
            OpenAiResponse {
                object: D::OBJECT,
                metadata,
                choices,
                usage: Some(usage),
                prompt_logprobs,
                prompt_token_ids,
            },
            slowest,
        ))
    }
}

async fn start<D: Endpoint>(app: &AppState, requests: Vec<Request>, each: usize) -> Result<Vec<Generation>, Error> {
    let started = requests.into_iter().map(|request| app.generator.start(D::ROUTE, request, each));
    Ok(try_join_all(started).await?.into_iter().flatten().collect())
}

impl<D: Endpoint> Responder<D> {
    fn events(self, generations: Vec<Generation>) -> impl Stream<Item = Event> + Send {
        let mut state: Vec<_> = generations.iter().map(|each| self.endpoint.begin(each.prompt.clone())).collect();
        let (mut total, mut open) = (Usage::default(), generations.len());
        let numbered =
            |(index, generation)| response::token_stream(Ok(generation)).map(move |output| (index, output)).boxed();
        let outputs = stream::select_all(generations.into_iter().enumerate().map(numbered));
        let events = outputs.flat_map(move |(index, output)| {
            let chunk = |choices, usage| {
                Some(response::event(&OpenAiResponse {
                    object: D::CHUNK_OBJECT,
                    metadata: self.metadata.clone(),
                    choices,
                    usage,
                    prompt_logprobs: None,
                    prompt_token_ids: None,
                }))
            };
            let events = match output {
                Ok(output) => {
                    let mut own = None;
                    if let Some(stats) = &output.stats {
                        open -= 1;
                        total.add(stats, index % self.generated == 0, self.endpoint.counts_tokens());
                        own.insert(Usage::default()).add(stats, true, self.endpoint.counts_tokens());
                    }
                    let choice = response::run_blocking(output.prompt_logprobs.len(), || {
                        self.endpoint.choice(index, &mut state[index], &[output], true)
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
