//! The life of a request to embed, rerank or classify: its inputs are tokenized at once, and run a few at a time.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use futures_util::stream::{self, FuturesUnordered};
use futures_util::{Stream, StreamExt, TryStreamExt};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::generation::Generator;
use super::preprocessor::{PoolingConfig, Preprocessor};
use crate::assets::{AdapterHandle, LoadedAdapter};
use crate::engine::RequestHandle;
use crate::scheduler::Event;
use crate::telemetry::{RequestRecorder, metrics};
use crate::text::model_input::{InputBuilder, ModelInput, TextTokens};
use crate::types::proto::{PooledInput, Pooling};
use crate::types::{
    Account, Error, FinishReason, Job, PoolingInput, PoolingRequest, RequestStats, Task, ValidationError,
};

/// So many inputs are tokenized at a time, and then other requests get their turn at the workers.
const TOKENIZED_TOGETHER: usize = 64;
/// A request keeps the tokens of so many steps in the queue: two run, and one is ready. Whoever comes later waits
/// for those alone, however many inputs the request has.
const QUEUED_STEPS: usize = 3;
/// A request starts over so often if the weights are swapped while it is open.
const MAX_RERUNS: usize = 3;
/// Of an answer: each value as a float and as JSON in a buffer that grows by doubling, and what surrounds a label or
/// an input's result.
const VALUE_BYTES: usize = 32;
const ITEM_BYTES: usize = 192;

pub struct PoolingOutput {
    /// For each input: its embedding, or the logit of each label.
    pub vectors: Vec<Vec<f32>>,
    pub stats: RequestStats,
}

impl Generator {
    /// It counts as one request, whatever the number of its inputs.
    pub async fn pool(&self, route: &'static str, request: PoolingRequest) -> Result<PoolingOutput, Error> {
        let mut recorder = RequestRecorder::begin(route, request.adapter.as_deref());
        let output = self.run_request(request, recorder.received).await.map_err(|error| recorder.fail(error))?;
        recorder.succeed(&output.stats);
        Ok(output)
    }

    async fn run_request(&self, request: PoolingRequest, received: Instant) -> Result<PoolingOutput, Error> {
        let Preprocessor { adapters, validator, .. } = &*self.preprocessor;
        let (config, count) = (self.preprocessor.pooling_for(request.tasks)?, request.inputs.len());
        if count == 0 {
            return Err(ValidationError::Refused(format!("`{}` cannot be empty", request.field)).into());
        }
        validator.limits.pooled_inputs.check(&format!("the size of `{}`", request.field), count)?;
        let _place = self.take_place()?;
        let values = config.model.dimensions as usize * VALUE_BYTES;
        let labels: usize = config.model.labels.iter().map(|label| 2 * label.len() + ITEM_BYTES).sum();
        Account::current().charge_answer(count * (ITEM_BYTES + values + labels))?;
        let (adapter, label) =
            (adapters.acquire(request.adapter.as_deref())?, adapters.label(request.adapter.as_deref()));

        let (preprocessor, (sender, receiver)) =
            (self.preprocessor.with_text_of(adapter.as_ref()), unbounded_channel());
        let tokenized = preprocessor.tokenize_all(Arc::new(request), config.workers, sender);
        let (lengths, progress) = tokio::try_join!(tokenized, self.run_on_one_model(receiver, adapter, config))?;
        metrics::pooling_accepted(&lengths, label);
        let (now, queued) = (Instant::now(), progress.queued.unwrap_or(received));
        let admitted = progress.admitted.unwrap_or(queued);
        let stats = RequestStats {
            reason: FinishReason::Length,
            prompt_tokens: lengths.iter().sum(),
            cached_tokens: progress.cached_tokens,
            generated_tokens: 0,
            reasoning_tokens: 0,
            seed: None,
            total: now - received,
            validation: queued - received,
            queue: admitted - queued,
            inference: now - admitted,
        };
        Ok(PoolingOutput { vectors: progress.vectors, stats })
    }

    /// A swap waits only for the inputs that have begun, and two models' results cannot be compared.
    async fn run_on_one_model(
        &self,
        jobs: UnboundedReceiver<Job>,
        adapter: Option<AdapterHandle>,
        config: &PoolingConfig,
    ) -> Result<Progress, Error> {
        let adapter = match adapter {
            Some(handle) => Some(self.preprocessor.adapters.load(handle).await?),
            None => None,
        };
        let (mut version, mut kept) = (self.engine.flow().weight_version, Vec::new());
        let keep = |job: Job| {
            kept.push(job.clone());
            job
        };
        let mut progress =
            self.run_jobs(UnboundedReceiverStream::new(jobs).map(keep), adapter.as_ref(), config).await?;
        let mut reruns = 0;
        while self.engine.flow().weight_version != version {
            if reruns == MAX_RERUNS {
                let cause = "the weights are swapped more often than this request can finish; send fewer inputs";
                return Err(Error::Overloaded(cause.into()));
            }
            (version, reruns) = (self.engine.flow().weight_version, reruns + 1);
            progress = self.run_jobs(stream::iter(kept.iter().cloned()), adapter.as_ref(), config).await?;
        }
        Ok(progress)
    }

    async fn run_jobs(
        &self,
        mut jobs: impl Stream<Item = Job> + Unpin,
        adapter: Option<&LoadedAdapter>,
        config: &PoolingConfig,
    ) -> Result<Progress, Error> {
        // Short inputs are served first, so results come in any order.
        let (mut progress, mut open, mut open_tokens) = (Progress::default(), FuturesUnordered::new(), 0);
        while let Some(mut job) = jobs.next().await {
            progress.queued.get_or_insert_with(Instant::now);
            self.preprocessor.bind(&mut job, adapter);
            let (index, tokens) = (progress.vectors.len(), job.prompt.len());
            let assets = adapter.iter().map(|loaded| loaded.asset.clone()).collect();
            open.push(receive(index, tokens, self.engine.submit(job, assets, None)));
            progress.vectors.push(Vec::new());
            open_tokens += tokens;
            while open.len() > QUEUED_STEPS
                && (open_tokens > QUEUED_STEPS * config.step_tokens || open.len() > QUEUED_STEPS * config.step_rows)
                && let Some(result) = open.try_next().await?
            {
                open_tokens -= result.tokens;
                progress.add(result);
            }
        }
        while let Some(result) = open.try_next().await? {
            progress.add(result);
        }
        Ok(progress)
    }
}

struct InputResult {
    index: usize,
    tokens: usize,
    vector: Vec<f32>,
    /// When it first was, and with how many cached tokens.
    admitted: Option<(Instant, usize)>,
}

async fn receive(index: usize, tokens: usize, mut handle: RequestHandle) -> Result<InputResult, Error> {
    let mut admitted = None;
    loop {
        match handle.next().await {
            Some(Event::Pooled(bytes)) => {
                let vector = bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
                return Ok(InputResult { index, tokens, vector, admitted });
            }
            Some(Event::Admitted { cached_tokens }) => admitted = admitted.or(Some((Instant::now(), cached_tokens))),
            Some(Event::Preempted) => metrics::request_preempted(),
            Some(Event::Token(..) | Event::PromptLogprobs(_)) => {}
            Some(Event::Failed(cause)) => return Err(Error::Generation(format!("input {index}: {cause}"))),
            None => return Err(Error::Generation("the shard has stopped; the server's log says why".into())),
        }
    }
}

#[derive(Default)]
struct Progress {
    vectors: Vec<Vec<f32>>,
    queued: Option<Instant>,
    admitted: Option<Instant>,
    cached_tokens: usize,
}

impl Progress {
    fn add(&mut self, result: InputResult) {
        self.vectors[result.index] = result.vector;
        if let Some((admitted, cached_tokens)) = result.admitted {
            self.admitted = Some(self.admitted.map_or(admitted, |first| first.min(admitted)));
            self.cached_tokens += cached_tokens;
        }
    }
}

impl Preprocessor {
    pub fn task(&self) -> Task {
        Task::of(self.pooling.as_ref().map(|config| &config.model))
    }

    /// Refuses a request by a route for other `tasks` than the model's.
    pub fn pooling_for(&self, tasks: &[Task]) -> Result<&PoolingConfig, ValidationError> {
        let config = self.pooling.as_deref().filter(|_| tasks.contains(&self.task()));
        config.ok_or_else(|| ValidationError::Refused(self.task().refusal()))
    }

    /// Gives each input's length. This runs far ahead of the model, so an invalid input fails its request early.
    async fn tokenize_all(
        self: &Arc<Self>,
        request: Arc<PoolingRequest>,
        workers: usize,
        jobs: UnboundedSender<Job>,
    ) -> Result<Vec<usize>, Error> {
        let count = request.inputs.len();
        let parts = stream::iter((0..count).step_by(TOKENIZED_TOGETHER)).map(|first| {
            let (request, inputs) = (request.clone(), first..count.min(first + TOKENIZED_TOGETHER));
            self.on_worker(move |preprocessor| preprocessor.jobs(&request, inputs))
        });
        let (mut parts, mut lengths) = (parts.buffered(workers), Vec::with_capacity(count));
        while let Some(part) = parts.next().await {
            for job in part? {
                lengths.push(job.prompt.len());
                // The receiver is only dropped together with this future.
                let _ = jobs.send(job);
            }
        }
        Ok(lengths)
    }

    fn jobs(&self, request: &PoolingRequest, inputs: Range<usize>) -> Result<Vec<Job>, Error> {
        let (model, field) = (&self.pooling_for(request.tasks)?.model, request.field);
        let limit = request.truncate.unwrap_or(usize::MAX).min(self.validator.max_input_tokens);
        let builder = InputBuilder::new(&self.tokenizer, model, prompt(model, request)?, (limit, request.side))?;
        let skipped = builder.skipped_tokens()?;
        let mut shared: Option<(&Arc<str>, TextTokens)> = None;
        let job = |index: usize| {
            let (input, skipped) = match &request.inputs[index] {
                PoolingInput::Tokens(_) if request.prompt_name.is_some() => {
                    return Err(ValidationError::incompatible("`prompt_name`", "token ids").into());
                }
                PoolingInput::Tokens(tokens) => (builder.tokens(tokens), 0),
                PoolingInput::Text(text, second) => {
                    let first = match shared.take() {
                        Some((before, tokens)) if Arc::ptr_eq(before, text) => tokens,
                        _ => builder.first(text)?,
                    };
                    let (_, first) = shared.insert((text, first));
                    (builder.build((text, second.as_deref()), first, request.second_limit)?, skipped)
                }
            };
            let ModelInput { mut tokens, token_types, whole_length } = input;
            if tokens.len() > limit || (whole_length > limit && request.truncate.is_none()) {
                return Err(ValidationError::ItemLength { field, index, limit, given: whole_length }.into());
            }
            self.validator.check_tokens(field, tokens.iter().copied())?;
            // A decoder's classifier reads the last token that is not padding.
            while tokens.len() > 1 && tokens.last() == model.trailing_padding.as_ref() {
                tokens.pop();
            }
            if tokens.len() <= skipped {
                return Err(ValidationError::Refused(format!("`{field}[{index}]` has no tokens of its own")).into());
            }
            Account::current()
                .charge(size_of::<Job>() + size_of::<u32>() * (tokens.capacity() + token_types.capacity()))?;
            let pooled = Some(PooledInput { token_types, skipped_tokens: skipped as u32 });
            let (priority, indivisible) = (request.priority, model.whole_inputs);
            Ok(Job { prompt: tokens, max_new_tokens: 1, priority, pooled, indivisible, ..Job::default() })
        };
        inputs.map(job).collect()
    }
}

fn prompt<'a>(model: &'a Pooling, request: &PoolingRequest) -> Result<&'a str, ValidationError> {
    let Some(name) = request.prompt_name.as_ref().or(model.default_prompt.as_ref()) else { return Ok("") };
    model.prompts.get(name).map(String::as_str).ok_or_else(|| {
        let mut known: Vec<_> = model.prompts.keys().collect();
        known.sort();
        ValidationError::parameter("prompt_name", format!("one of the model's: {known:?}"), format!("{name:.64?}"))
    })
}
