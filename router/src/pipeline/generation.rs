//! One request's life: admission, validation, and then its tokens as text.

use std::sync::Arc;
use std::time::Instant;

use super::answer_size;
use super::places::{Place, Places};
use super::preprocessor::{LoadedRequest, Preprocessor, TokenizedPrompt};
use crate::assets::UsageGuard;
use crate::config::Limit;
use crate::engine::{Engine, RequestHandle};
use crate::grammar::GrammarState;
use crate::scheduler::Event;
use crate::telemetry::{RequestRecorder, metrics};
use crate::text::reasoning::{ReasoningParser, Split};
use crate::text::{Detokenizer, StopMatcher, Tokenizer};
use crate::types::proto::Token;
use crate::types::{Account, Caller, Error, FinishReason, Request, RequestStats, ValidationError};

pub struct Generator {
    pub engine: Arc<Engine>,
    pub preprocessor: Arc<Preprocessor>,
    places: Arc<Places>,
    /// For one request.
    max_answers: usize,
}

/// One generated token.
pub struct TokenOutput {
    pub token: Token,
    pub special: bool,
    /// The whole characters that this token completes; for a special token, its own text.
    pub token_text: String,
    /// What to add to the answer: without special tokens, and without what may yet turn out to be a stop string.
    pub text: String,
    /// In a chat, the two parts of `text`. `answer` has the special tokens that mark tool calls.
    pub reasoning: String,
    pub answer: String,
    /// On the first token, if asked for: the prompt from its second token on, with logprobs.
    pub prompt_logprobs: Vec<Token>,
    /// The stop string that this token completes.
    pub stop: Option<String>,
    /// On the last token.
    pub stats: Option<RequestStats>,
}

/// A generation that has ended.
pub struct GenerationOutput {
    pub prompt: Arc<TokenizedPrompt>,
    /// Never empty.
    pub outputs: Vec<TokenOutput>,
    pub stats: RequestStats,
}

impl GenerationOutput {
    pub fn text(&self) -> String {
        self.outputs.iter().map(|output| output.text.as_str()).collect()
    }

    /// The tokens that a response may have to serialize.
    pub fn total_tokens(answers: &[Self]) -> usize {
        answers.iter().map(|answer| answer.prompt.tokens.len() + answer.outputs.len()).sum()
    }

    /// Puts the answers with the highest mean logprob first.
    pub fn rank(answers: &mut [Self]) {
        let mean = |answer: &Self| {
            answer.outputs.iter().map(|output| output.token.logprob).sum::<f32>() / answer.outputs.len() as f32
        };
        answers.sort_by(|a, b| mean(b).total_cmp(&mean(a)));
    }
}

impl Generator {
    pub fn new(engine: Arc<Engine>, preprocessor: Preprocessor, places: Arc<Places>, max_answers: usize) -> Self {
        Self { engine, preprocessor: Arc::new(preprocessor), places, max_answers }
    }

    /// The current HTTP request's place among those of `--max-concurrent-requests`.
    pub fn take_place(&self) -> Result<Arc<Place>, Error> {
        self.places.take(Caller::current())
    }

    /// More than could ever fit is a validation error: after a 429, the client would retry forever.
    pub fn check_capacity(&self, answers: usize) -> Result<(), ValidationError> {
        let limit = Limit { max: self.max_answers, flag: "--max-concurrent-requests" };
        limit.check("the number of answers", answers)
    }

    /// Starts `count` answers to one prompt, with consecutive seeds.
    pub async fn start(&self, route: &'static str, request: Request, count: usize) -> Result<Vec<Generation>, Error> {
        let mut first = RequestRecorder::begin(route, request.parameters.adapter.as_deref());
        self.check_capacity(count).map_err(|error| first.fail(error.into()))?;
        let place = self.take_place().map_err(|error| first.fail(error))?;
        let (adapter_name, keep_special) = (request.parameters.adapter.clone(), request.parameters.keep_special);
        let wants_prompt_text = request.parameters.wants_prompt_text;
        let validated = self.preprocessor.validate(request).await.map_err(|error| first.fail(error))?;
        let queued = Instant::now();
        let LoadedRequest { job, output_config, assets, adapter } =
            self.preprocessor.load(validated).await.map_err(|error| first.fail(error))?;
        let (account, echoed) =
            (Account::current(), if wants_prompt_text { output_config.prompt.text.len() } else { 0 });
        account.charge(count * answer_size::initial_bytes(&job, echoed)).map_err(|error| first.fail(error))?;
        let siblings: Vec<_> = (1..count).map(|_| first.sibling()).collect();
        let (tokenizer, adapter) = (&output_config.prompt.tokenizer, adapter.map(Arc::new));
        let begin = |(index, recorder): (u64, RequestRecorder)| {
            metrics::request_accepted(&job, self.preprocessor.adapters.label(adapter_name.as_deref()));
            let mut job = job.clone();
            job.sampling.seed = job.sampling.seed.wrapping_add(index);
            let constraint = output_config.constraint.clone().map(GrammarState::new);
            Generation {
                detokenizer: Detokenizer::new(tokenizer.clone(), &job.prompt),
                tokenizer: tokenizer.clone(),
                prompt: output_config.prompt.clone(),
                stops: output_config.stops.clone(),
                stop_token_ids: output_config.stop_token_ids.clone(),
                reasoning: output_config.opening.map(|opening| ReasoningParser::new(opening.format, opening.start)),
                markers: output_config.markers.clone(),
                unsent_markers: Vec::new(),
                min_tokens: job.sampling.min_tokens as usize,
                keep_special,
                generated_tokens: 0,
                account: account.clone(),
                kept_token_bytes: answer_size::kept_token_bytes(job.sampling.top_n as usize),
                seed: (job.sampling.temperature > 0.0).then_some(job.sampling.seed),
                eos_ids: job.eos_ids.clone(),
                queued,
                admitted: None,
                last_token: None,
                handle: self.engine.submit(job, assets.clone(), constraint),
                place: Some((place.clone(), adapter.clone())),
                recorder,
            }
        };
        Ok((0..).zip([first].into_iter().chain(siblings)).map(begin).collect())
    }
}

/// A request in progress. Dropping it cancels the request.
pub struct Generation {
    pub prompt: Arc<TokenizedPrompt>,
    handle: RequestHandle,
    tokenizer: Arc<Tokenizer>,
    detokenizer: Detokenizer,
    stops: StopMatcher,
    stop_token_ids: Vec<u32>,
    /// In a chat. What ends an answer does not end the reasoning.
    reasoning: Option<ReasoningParser>,
    markers: Vec<u32>,
    /// The text of markers that is yet to be taken out of a `TokenOutput::text`.
    unsent_markers: Vec<String>,
    min_tokens: usize,
    keep_special: bool,
    generated_tokens: usize,
    account: Account,
    kept_token_bytes: usize,
    seed: Option<u64>,
    eos_ids: Vec<u32>,
    queued: Instant,
    /// When first admitted, and with how many tokens from the prefix cache.
    admitted: Option<(Instant, usize)>,
    last_token: Option<Instant>,
    /// Held until the last token.
    place: Option<(Arc<Place>, Option<Arc<UsageGuard>>)>,
    recorder: RequestRecorder,
}

impl Generation {
    /// The next token; `None` after the last, or after an error.
    pub async fn next(&mut self) -> Option<Result<TokenOutput, Error>> {
        self.place.as_ref()?;
        let mut prompt_logprobs = Vec::new();
        let failure = loop {
            match self.handle.next().await {
                Some(Event::Token(token, finish)) => {
                    return Some(Ok(self.process_token(token, finish, prompt_logprobs)));
                }
                Some(Event::PromptLogprobs(logprobs)) => prompt_logprobs = logprobs,
                Some(Event::Admitted { cached_tokens }) => {
                    self.admitted.get_or_insert((Instant::now(), cached_tokens));
                }
                Some(Event::Preempted) => metrics::request_preempted(),
                Some(Event::Pooled(_)) => break "the shard gave a vector".into(),
                Some(Event::Failed(cause)) => break cause,
                None => break "the shard has stopped; the server's log says why".into(),
            }
        };
        self.place = None;
        Some(Err(self.recorder.fail(Error::Generation(failure))))
    }

    /// The same for a reader that keeps so many `bytes` of each token. The answer fails when memory runs out.
    pub async fn next_kept(&mut self, bytes: usize) -> Option<Result<TokenOutput, Error>> {
        self.place.as_ref()?;
        if let Err(error) = self.account.charge_answer(bytes) {
            self.handle.cancel();
            self.place = None;
            return Some(Err(self.recorder.fail(error)));
        }
        self.next().await
    }

    pub async fn finish(mut self) -> Result<GenerationOutput, Error> {
        let mut outputs = Vec::new();
        while let Some(output) = self.next_kept(self.kept_token_bytes).await.transpose()? {
            let stats = output.stats.clone();
            outputs.push(output);
            if let Some(stats) = stats {
                return Ok(GenerationOutput { prompt: self.prompt.clone(), outputs, stats });
            }
        }
        Err(Error::Generation("the answer has already been read".into()))
    }

    fn process_token(
        &mut self,
        token: Token,
        mut finish: Option<FinishReason>,
        prompt_logprobs: Vec<Token>,
    ) -> TokenOutput {
        let now = Instant::now();
        match self.last_token.replace(now) {
            Some(before) => metrics::next_token(now - before),
            None => metrics::first_token(now - self.recorder.received),
        }
        self.generated_tokens += 1;
        self.recorder.count_token();
        let is_answering = !self.reasoning.as_ref().is_some_and(ReasoningParser::is_reasoning);
        let is_stop_token = is_answering && self.stop_token_ids.contains(&token.id);
        if is_stop_token {
            self.handle.cancel();
            finish = finish.or(Some(FinishReason::EosToken));
        }
        let ends = is_stop_token || self.eos_ids.contains(&token.id);
        let special = ends || (self.tokenizer.is_special(token.id) && !self.keep_special);
        let is_text = !special || (!ends && self.markers.contains(&token.id));
        let mut decoded = if is_text { self.detokenizer.push(token.id) } else { String::new() };
        let may_stop = self.generated_tokens > self.min_tokens;
        let special_text = special.then(|| self.tokenizer.token_text(token.id));
        let mut stopped =
            may_stop && is_answering && special_text.as_ref().is_some_and(|text| self.stops.is_stop(text));
        if finish.is_some() {
            decoded += &self.detokenizer.flush();
        }
        let given = if stopped && finish.is_none() { "" } else { &decoded };
        let Split { reasoning, mut answer, skipped } = match &mut self.reasoning {
            Some(parser) => parser.push(given, finish.is_some() || stopped),
            None => Split { answer: given.into(), ..Split::default() },
        };
        if may_stop {
            let matched;
            (answer, matched) = self.stops.push(&answer);
            stopped |= matched;
        }
        if stopped {
            self.handle.cancel();
        }
        // TGI's order of reasons. But where the stop string is cut off, the length did not end the answer.
        let reason = match finish {
            Some(FinishReason::Length) if stopped && !self.stops.keeps_stop() => Some(FinishReason::StopSequence),
            _ => finish.or(stopped.then_some(FinishReason::StopSequence)),
        };
        if reason.is_some() {
            answer += &self.stops.flush();
        }
        let (mut text, token_text) = (skipped + &answer, special_text.unwrap_or(decoded));
        if special && is_text {
            self.unsent_markers.push(token_text.clone());
        }
        // A marker may have been held back for a few tokens.
        self.unsent_markers
            .retain(|marker| text.find(marker).map(|at| text.replace_range(at..at + marker.len(), "")).is_none());
        TokenOutput {
            stop: stopped.then(|| self.stops.matched().unwrap_or(&token_text).into()),
            token,
            special,
            token_text,
            text,
            reasoning,
            answer,
            prompt_logprobs,
            stats: reason.map(|reason| self.record_finish(reason)),
        }
    }

    fn record_finish(&mut self, reason: FinishReason) -> RequestStats {
        self.place = None;
        let (now, (admitted, cached_tokens)) = (Instant::now(), self.admitted.unwrap_or((self.queued, 0)));
        let stats = RequestStats {
            reason,
            prompt_tokens: self.prompt.tokens.len(),
            cached_tokens,
            generated_tokens: self.generated_tokens,
            reasoning_tokens: self.reasoning.as_ref().map_or(0, ReasoningParser::tokens),
            seed: self.seed,
            total: now - self.recorder.received,
            validation: self.queued - self.recorder.received,
            queue: admitted - self.queued,
            inference: now - admitted,
        };
        self.recorder.succeed(&stats);
        stats
    }
}
