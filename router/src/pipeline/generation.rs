//! One request's life: admission, validation, and then its tokens as text.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::preprocessor::{Intake, Opening, Ready};
use crate::assets::User;
use crate::config::Limit;
use crate::engine::{Engine, Ticket};
use crate::grammar::Constraint;
use crate::scheduler::Event;
use crate::telemetry::{Outcome, metrics};
use crate::text::{Detokenizer, StopMatcher, Text};
use crate::types::proto::Token;
use crate::types::{Error, FinishReason, Invalid, Request, Summary};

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
    /// On the first piece, if asked for: the prompt from its second token on, with logprobs.
    pub scores: Vec<Token>,
    /// On the last piece.
    pub summary: Option<Summary>,
}

/// A generation that has ended.
pub struct Answer {
    pub opening: Arc<Opening>,
    /// Never empty.
    pub pieces: Vec<Piece>,
    pub summary: Summary,
}

impl Answer {
    pub fn text(&self) -> String {
        self.pieces.iter().map(|piece| piece.text.as_str()).collect()
    }

    /// The tokens that a reply may have to spell.
    pub fn size_of(answers: &[Self]) -> usize {
        answers.iter().map(|answer| answer.opening.tokens.len() + answer.pieces.len()).sum()
    }

    /// Puts the answers with the highest mean logprob first.
    pub fn rank(answers: &mut [Self]) {
        let mean = |answer: &Self| {
            answer.pieces.iter().map(|piece| piece.token.logprob).sum::<f32>() / answer.pieces.len() as f32
        };
        answers.sort_by(|a, b| mean(b).total_cmp(&mean(a)));
    }
}

impl Generator {
    pub fn new(engine: Arc<Engine>, intake: Intake, max_open: usize) -> Self {
        Self { engine, intake: Arc::new(intake), max_open, open: Arc::new(Semaphore::new(max_open)) }
    }

    /// So many of the places of `--max-concurrent-requests`.
    pub fn places(&self, count: usize) -> Result<OwnedSemaphorePermit, Error> {
        self.could_hold(count)?;
        let full =
            |_| Error::Overloaded(format!("the {} places of --max-concurrent-requests are taken", self.max_open));
        self.open.clone().try_acquire_many_owned(count as u32).map_err(full)
    }

    /// To call it overload would have the client try again forever.
    pub fn could_hold(&self, answers: usize) -> Result<(), Invalid> {
        let limit = Limit { most: self.max_open, flag: "--max-concurrent-requests" };
        limit.check("the number of answers", answers)
    }

    /// Starts `count` answers to one prompt, with consecutive seeds.
    pub async fn start(&self, route: &'static str, request: Request, count: usize) -> Result<Vec<Generation>, Error> {
        let mut first = Outcome::begin(route);
        let mut places = self.places(count).map_err(|error| first.fail(error))?;
        let (adapter_name, keep_special) = (request.parameters.adapter.clone(), request.parameters.keep_special);
        let accepted = self.intake.accept(request).await.map_err(|error| first.fail(error))?;
        let queued = Instant::now();
        let Ready { job, rules, residents, adapter } =
            self.intake.load(accepted).await.map_err(|error| first.fail(error))?;
        let siblings: Vec<_> = (1..count).map(|_| first.sibling()).collect();
        let (text, adapter) = (&self.intake.text, adapter.map(Arc::new));
        let begin = |(index, outcome): (u64, Outcome)| {
            metrics::request_accepted(&job, self.intake.adapters.label(adapter_name.as_deref()));
            let mut job = job.clone();
            job.sampling.seed = job.sampling.seed.wrapping_add(index);
            let constraint = rules.grammar.clone().map(|matcher| Constraint::new(matcher, rules.grammar_begins_after));
            Generation {
                detokenizer: Detokenizer::new(text.clone(), &job.prompt),
                text: text.clone(),
                opening: rules.opening.clone(),
                stops: rules.stops.clone(),
                min_tokens: job.sampling.min_tokens as usize,
                keep_special,
                generated_tokens: 0,
                seed: (job.sampling.temperature > 0.0).then_some(job.sampling.seed),
                eos_ids: job.eos_ids.clone(),
                queued,
                admitted: None,
                last_token: None,
                ticket: self.engine.submit(job, residents.clone(), constraint),
                permit: places.split(1).map(|place| (place, adapter.clone())),
                outcome,
            }
        };
        Ok((0..).zip([first].into_iter().chain(siblings)).map(begin).collect())
    }
}

/// A request in progress. Dropping it cancels the request.
pub struct Generation {
    pub opening: Arc<Opening>,
    ticket: Ticket,
    text: Arc<Text>,
    detokenizer: Detokenizer,
    stops: StopMatcher,
    min_tokens: usize,
    keep_special: bool,
    generated_tokens: usize,
    seed: Option<u64>,
    eos_ids: Vec<u32>,
    queued: Instant,
    /// When first admitted, and with how many tokens from the prefix cache.
    admitted: Option<(Instant, usize)>,
    last_token: Option<Instant>,
    /// Held until the last piece.
    permit: Option<(OwnedSemaphorePermit, Option<Arc<User>>)>,
    outcome: Outcome,
}

impl Generation {
    /// The next piece; `None` after the last, or after an error.
    pub async fn next(&mut self) -> Option<Result<Piece, Error>> {
        self.permit.as_ref()?;
        let mut scores = Vec::new();
        let failure = loop {
            match self.ticket.next().await {
                Some(Event::Token(token, finish)) => return Some(Ok(self.piece(token, finish, scores))),
                Some(Event::Scored(prompt)) => scores = prompt,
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

    pub async fn finish(mut self) -> Result<Answer, Error> {
        let mut pieces = Vec::new();
        while let Some(piece) = self.next().await.transpose()? {
            let summary = piece.summary.clone();
            pieces.push(piece);
            if let Some(summary) = summary {
                return Ok(Answer { opening: self.opening.clone(), pieces, summary });
            }
        }
        Err(Error::Generation("the answer has already been read".into()))
    }

    fn piece(&mut self, token: Token, finish: Option<FinishReason>, scores: Vec<Token>) -> Piece {
        let now = Instant::now();
        match self.last_token.replace(now) {
            Some(before) => metrics::next_token(now - before),
            None => metrics::first_token(now - self.outcome.received),
        }
        self.generated_tokens += 1;
        let special = self.eos_ids.contains(&token.id) || (self.text.is_special(token.id) && !self.keep_special);
        let mut decoded = if special { String::new() } else { self.detokenizer.push(token.id) };
        if finish.is_some() {
            decoded += &self.detokenizer.flush();
        }
        let may_stop = self.generated_tokens > self.min_tokens;
        let (mut text, mut stopped) = if may_stop { self.stops.push(&decoded) } else { (decoded.clone(), false) };
        let token_text = if special { self.text.spell(token.id) } else { decoded };
        stopped |= special && may_stop && self.stops.is_stop(&token_text);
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
        Piece { token, special, token_text, text, scores, summary: reason.map(|reason| self.conclude(reason)) }
    }

    fn conclude(&mut self, reason: FinishReason) -> Summary {
        self.permit = None;
        let (now, (admitted, cached_tokens)) = (Instant::now(), self.admitted.unwrap_or((self.queued, 0)));
        let summary = Summary {
            reason,
            prompt_tokens: self.opening.tokens.len(),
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
