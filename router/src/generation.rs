//! One request's life: admission, validation, then its tokens as text, and at the end one log line.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tracing::{info, warn};

use crate::adapters::User;
use crate::engine::{Engine, Ticket};
use crate::error::Error;
use crate::intake::{Intake, Ready};
use crate::metrics;
use crate::proto::Token;
use crate::request::{FinishReason, Request};
use crate::scheduler::Event;
use crate::text::{Detokenizer, StopMatcher, Text};

pub struct Generator {
    pub engine: Arc<Engine>,
    pub intake: Arc<Intake>,
    max_open: usize,
    open: Arc<Semaphore>,
}

/// One generated token.
pub struct Piece {
    pub token: Token,
    pub special: bool,
    /// The whole characters that this token completes; a special token's own spelling.
    pub token_text: String,
    /// What to add to the answer: without special tokens, and without what may yet turn out to be a stop string.
    pub text: String,
    /// On the last piece.
    pub summary: Option<Summary>,
}

#[derive(Clone)]
pub struct Summary {
    pub reason: FinishReason,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    /// `None` if greedy.
    pub seed: Option<u64>,
    pub total: Duration,
    pub validation: Duration,
    pub queue: Duration,
    pub inference: Duration,
}

impl Summary {
    /// Of requests that ran side by side: the slowest one's times, and everyone's tokens. There is at least one.
    pub fn of_all(summaries: &[Self]) -> Self {
        let slowest = summaries.iter().fold(&summaries[0], |a, b| if a.total >= b.total { a } else { b });
        Self {
            prompt_tokens: summaries.iter().map(|summary| summary.prompt_tokens).sum(),
            generated_tokens: summaries.iter().map(|summary| summary.generated_tokens).sum(),
            ..slowest.clone()
        }
    }

    pub fn per_token(&self) -> Duration {
        self.inference / self.generated_tokens.max(1) as u32
    }
}

/// Writes a request's one log line and counts it, also when its future is dropped.
struct Outcome {
    route: &'static str,
    received: Instant,
    recorded: bool,
}

impl Outcome {
    fn begin(route: &'static str) -> Self {
        metrics::request_received();
        Self { route, received: Instant::now(), recorded: false }
    }

    fn succeed(&mut self, summary: &Summary) {
        self.recorded = true;
        metrics::request_succeeded(summary);
        info!(
            route = self.route,
            total_time = ?summary.total,
            validation_time = ?summary.validation,
            queue_time = ?summary.queue,
            inference_time = ?summary.inference,
            time_per_token = ?summary.per_token(),
            seed = ?summary.seed,
            prompt_tokens = summary.prompt_tokens,
            cached_tokens = summary.cached_tokens,
            generated_tokens = summary.generated_tokens,
            "Success"
        );
    }

    fn fail(&mut self, error: Error) -> Error {
        self.recorded = true;
        metrics::request_failed(Some(&error));
        // Quoted and escaped: it may hold the user's text.
        warn!(route = self.route, total_time = ?self.received.elapsed(), error = ?error.to_string(), "Failure");
        error
    }
}

impl Drop for Outcome {
    fn drop(&mut self) {
        if !self.recorded {
            metrics::request_failed(None);
            info!(route = self.route, total_time = ?self.received.elapsed(), "Cancelled");
        }
    }
}

/// Logs and counts a request that its dialect could not translate.
pub fn refuse(route: &'static str, error: impl Into<Error>) -> Error {
    Outcome::begin(route).fail(error.into())
}

impl Generator {
    pub fn new(engine: Arc<Engine>, intake: Intake, max_open: usize) -> Self {
        Self { engine, intake: Arc::new(intake), max_open, open: Arc::new(Semaphore::new(max_open)) }
    }

    /// One of the places of `--max-concurrent-requests`.
    pub fn place(&self) -> Result<OwnedSemaphorePermit, Error> {
        self.open.clone().try_acquire_owned().map_err(|_| Error::Overloaded(self.max_open))
    }

    pub async fn start(&self, route: &'static str, request: Request) -> Result<Generation, Error> {
        let mut outcome = Outcome::begin(route);
        let place = self.place().map_err(|error| outcome.fail(error))?;
        let accepted = self.intake.accept(request).await.map_err(|error| outcome.fail(error))?;
        metrics::request_accepted(&accepted.job);
        let queued = Instant::now();
        let Ready { job, stops, pins, adapter } =
            self.intake.load(accepted).await.map_err(|error| outcome.fail(error))?;
        Ok(Generation {
            detokenizer: Detokenizer::new(self.intake.text.clone(), &job.prompt),
            text: self.intake.text.clone(),
            stops,
            prompt_tokens: job.prompt.len(),
            generated_tokens: 0,
            seed: (job.sampling.temperature > 0.0).then_some(job.sampling.seed),
            eos_ids: job.eos_ids.clone(),
            queued,
            admitted: None,
            ticket: self.engine.submit(job, pins),
            permit: Some((place, adapter)),
            outcome,
        })
    }
}

/// A request in progress. Dropping it cancels the request.
pub struct Generation {
    ticket: Ticket,
    text: Arc<Text>,
    detokenizer: Detokenizer,
    stops: StopMatcher,
    prompt_tokens: usize,
    generated_tokens: usize,
    seed: Option<u64>,
    eos_ids: Vec<u32>,
    queued: Instant,
    /// When first admitted, and with how many tokens from the prefix cache.
    admitted: Option<(Instant, usize)>,
    /// Held until the last piece.
    permit: Option<(OwnedSemaphorePermit, Option<User>)>,
    outcome: Outcome,
}

impl Generation {
    /// The next piece; `None` after the last, or after an error.
    pub async fn next(&mut self) -> Option<Result<Piece, Error>> {
        self.permit.as_ref()?;
        let failure = loop {
            match self.ticket.next().await {
                Some(Event::Token(token, finish)) => return Some(Ok(self.piece(token, finish))),
                Some(Event::Admitted { cached_tokens }) => {
                    self.admitted.get_or_insert((Instant::now(), cached_tokens));
                }
                Some(Event::Preempted) => metrics::request_preempted(),
                Some(Event::Failed(cause)) => break cause,
                None => break "the shard has stopped; the server's log says why".into(),
            }
        };
        self.permit = None;
        Some(Err(self.outcome.fail(Error::Generation(failure))))
    }

    /// All pieces, and their summary.
    pub async fn finish(mut self) -> Result<(Vec<Piece>, Summary), Error> {
        let mut pieces = Vec::new();
        while let Some(piece) = self.next().await.transpose()? {
            let summary = piece.summary.clone();
            pieces.push(piece);
            if let Some(summary) = summary {
                return Ok((pieces, summary));
            }
        }
        Err(Error::Generation("the answer has already been read".into()))
    }

    fn piece(&mut self, token: Token, finish: Option<FinishReason>) -> Piece {
        self.generated_tokens += 1;
        let special = self.text.is_special(token.id) || self.eos_ids.contains(&token.id);
        let mut decoded = if special { String::new() } else { self.detokenizer.push(token.id) };
        if finish.is_some() {
            decoded += &self.detokenizer.flush();
        }
        let (mut text, mut stopped) = self.stops.push(&decoded);
        let token_text = if special { self.text.spell(token.id) } else { decoded };
        stopped |= special && self.stops.is_stop(&token_text);
        if stopped {
            self.ticket.cancel();
        }
        // TGI's order of reasons. But where the stop string is cut off, the length did not end the answer.
        let reason = match finish {
            Some(FinishReason::Length) if stopped && !self.stops.keeps_stop() => Some(FinishReason::StopSequence),
            _ => finish.or(stopped.then_some(FinishReason::StopSequence)),
        };
        if reason.is_some() {
            text += &self.stops.flush();
        }
        Piece { token, special, token_text, text, summary: reason.map(|reason| self.conclude(reason)) }
    }

    fn conclude(&mut self, reason: FinishReason) -> Summary {
        self.permit = None;
        let (now, (admitted, cached_tokens)) = (Instant::now(), self.admitted.unwrap_or((self.queued, 0)));
        let summary = Summary {
            reason,
            prompt_tokens: self.prompt_tokens,
            cached_tokens,
            generated_tokens: self.generated_tokens,
            seed: self.seed,
            total: now - self.outcome.received,
            validation: self.queued - self.outcome.received,
            queue: admitted - self.queued,
            inference: now - admitted,
        };
        self.outcome.succeed(&summary);
        summary
    }
}
