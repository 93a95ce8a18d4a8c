//! Continuous batching: decides what each step computes. A pure state machine: no I/O, no clock.
//!
//! Requests are served in order of arrival, and when pages run out the youngest is preempted. The cache holds
//! any one sequence, so the oldest always advances and none starves.

mod branch_points;
mod ngram;
mod page_pool;
mod page_tables;
mod running;
mod sequence;
#[cfg(test)]
mod simulation;
mod state_pool;
mod states;
mod step_budget;

use std::collections::VecDeque;

use page_pool::PagePool;
use running::RunningSequence;
use sequence::Sequence;
use states::StateCache;
use step_budget::{Chunk, StepBudget};

use crate::config::StateBudget;
use crate::types::proto::{CacheLayout, Output, RopeSwitch, Step, Token};
use crate::types::{FinishReason, Job, RequestId, SchedulerStats};

/// After a crash, each request that was in flight is a suspect, and generates so many tokens alone. A crash while
/// alone adds as much to its crash score. At twice that, so after two with no token between, the request fails.
const ISOLATION_TOKENS: usize = 3;
/// While a step has fewer tokens than a prefill chunk divided by this, reading the weights takes most of its time,
/// and drafted tokens are nearly free.
const DRAFT_BUDGET_DIVISOR: usize = 16;

#[derive(Clone)]
pub struct SchedulerConfig {
    pub layout: CacheLayout,
    pub pages: usize,
    /// For a model with recurrent layers.
    pub states: Option<StateBudget>,
    /// Prompt tokens in a step. Decoded tokens come on top.
    pub prefill_tokens: usize,
    pub max_rows: usize,
    /// Tokens with logits that a step may have beyond one a row: drafts, and prompts' logprobs.
    pub extra_logits: usize,
    /// The longest draft.
    pub speculate: usize,
    pub rope_switch: Option<RopeSwitch>,
}

impl SchedulerConfig {
    fn empty_state_cache(&self) -> Option<StateCache> {
        self.states.map(|budget| StateCache::new(budget, self.layout.page_tokens as usize))
    }

    fn max_running(&self) -> usize {
        self.states.map_or(self.max_rows, |states| self.max_rows.min(states.max_running()))
    }
}

#[derive(Debug)]
pub enum Event {
    /// Comes again after a preemption.
    Admitted {
        cached_tokens: usize,
    },
    Preempted,
    /// The prompt's logprobs from its second token on, just before the first generated token.
    PromptLogprobs(Vec<Token>),
    Token(Token, Option<FinishReason>),
    /// The one result of a job that is pooled, as the shard sent it.
    Pooled(Vec<u8>),
    Failed(String),
}

pub struct Scheduler {
    config: SchedulerConfig,
    pages: PagePool,
    states: Option<StateCache>,
    /// Both oldest first.
    waiting: VecDeque<Sequence>,
    running: Vec<RunningSequence>,
    /// While answers may not begin: the sequences that wait for that.
    held: Option<Vec<Sequence>>,
    next_run: u64,
    /// Steps with rows.
    sent: u64,
    completed: u64,
    /// Runs that the shard has yet to be told to forget.
    finished: Vec<u64>,
    evicted_assets: Vec<u64>,
    events: Vec<(RequestId, Event)>,
}

impl Scheduler {
    pub fn new(config: SchedulerConfig) -> Self {
        Self {
            pages: PagePool::new(config.pages),
            states: config.empty_state_cache(),
            config,
            waiting: VecDeque::new(),
            running: vec![],
            held: None,
            next_run: 0,
            sent: 0,
            completed: 0,
            finished: vec![],
            evicted_assets: vec![],
            events: vec![],
        }
    }

    pub fn add(&mut self, id: RequestId, job: Job) {
        self.receive(Sequence::new(id, job, self.config.speculate > 0));
    }

    /// While `holding`, only the sequences that run or have generated a token go on.
    pub fn hold(&mut self, holding: bool) {
        if !holding {
            self.held.take().into_iter().flatten().for_each(|sequence| self.receive(sequence));
        } else if self.held.is_none() {
            let has_begun = |sequence: &Sequence| sequence.tokens.len() > sequence.prompt_length;
            let (begun, held): (Vec<_>, _) = std::mem::take(&mut self.waiting).into_iter().partition(has_begun);
            (self.waiting, self.held) = (begun.into(), Some(held));
        }
    }

    /// The requests that a hold lets go on.
    pub fn unheld(&self) -> impl Iterator<Item = RequestId> {
        self.running.iter().map(|run| &run.sequence).chain(&self.waiting).map(|sequence| sequence.id)
    }

    fn receive(&mut self, mut sequence: Sequence) {
        if let Some(held) = &mut self.held {
            return held.push(sequence);
        }
        if let Some(states) = &mut self.states {
            sequence.update_rope_length(self.config.rope_switch);
            states.note_prompt(&mut sequence);
        }
        self.enqueue(sequence);
    }

    /// Frees the request's pages at once. Steps in flight run before any that could reuse them.
    pub fn cancel(&mut self, id: RequestId) {
        self.waiting.retain(|sequence| sequence.id != id);
        self.held.iter_mut().for_each(|held| held.retain(|sequence| sequence.id != id));
        if let Some(index) = self.running.iter().position(|run| run.sequence.id == id) {
            self.end(index);
        }
    }

    pub fn fail(&mut self, id: RequestId, cause: String) {
        self.cancel(id);
        self.events.push((id, Event::Failed(cause)));
    }

    /// For a new shard, which has nothing in its cache. What the old one died under becomes suspect.
    pub fn reset_after_crash(&mut self) {
        let completed = std::mem::replace(&mut self.completed, self.sent);
        let alone = self.running.iter().filter(|run| run.last_step > completed).count() == 1;
        for RunningSequence { mut sequence, last_step, .. } in std::mem::take(&mut self.running) {
            if last_step > completed {
                (sequence.isolated_tokens, sequence.crash_score) =
                    (ISOLATION_TOKENS, sequence.crash_score + if alone { ISOLATION_TOKENS } else { 0 });
            }
            match sequence.crash_score < 2 * ISOLATION_TOKENS {
                true => self.enqueue(sequence),
                false => {
                    self.fail(sequence.id, "the shard dies whenever it runs this request; its log says how".into())
                }
            }
        }
        self.pages = PagePool::new(self.config.pages);
        self.states = self.config.empty_state_cache();
        self.states.iter_mut().for_each(|states| self.waiting.iter_mut().for_each(|next| states.note_prompt(next)));
        self.finished.clear();
    }

    /// Has the next step tell the shard to free an adapter or an image.
    pub fn evict_asset(&mut self, id: u64) {
        self.evicted_assets.push(id);
    }

    /// The next step, which may be asked for before the last one's result is in.
    pub fn schedule(&mut self) -> Option<Step> {
        let mut budget = StepBudget::new(self.config.prefill_tokens, self.config.extra_logits, self.draft_budget());
        if self.waits_to_draft(budget.draft_tokens) {
            return None;
        }
        let suspect = self.isolate_suspect();
        let (mut step, mut index, mut admitting) = (Step::default(), suspect.unwrap_or(0), suspect.is_none());
        // The running sequences, oldest first, and then waiting ones for as long as they can be admitted.
        while index < self.running.len() || (admitting && self.admit_next(&budget)) {
            let chunk = budget.next_chunk(&self.running[index], self.config.rope_switch);
            if chunk.tokens > 0 {
                if self.running[index].allocate(chunk.tokens, &mut self.pages, self.states.as_mut()) {
                    self.add_row(index, &chunk, &mut budget, &mut step);
                } else {
                    admitting = false;
                    if self.preempt_for(index) {
                        continue;
                    }
                }
            }
            budget.prefill_tokens -= chunk.prefill_cost;
            index += 1;
        }
        self.finish_step(step)
    }

    /// Processes the result of a step with rows. What it holds for runs that have ended since is dropped.
    pub fn complete(&mut self, outputs: Vec<Output>) {
        self.completed += 1;
        for output in outputs {
            let Some(index) = self.running.iter().position(|run| run.id == output.sequence) else { continue };
            let run = &mut self.running[index];
            let id = run.sequence.id;
            if let Some(error) = output.error {
                self.fail(id, error);
                continue;
            }
            if let Some(vector) = output.pooled {
                self.events.push((id, Event::Pooled(vector)));
                self.end(index);
                continue;
            }
            run.prompt_logprobs.extend(output.prompt_logprobs);
            let Some(accepted) = output.tokens.len().checked_sub(1) else { continue };
            if run.sequence.needs_prompt_logprobs() {
                self.events.push((id, Event::PromptLogprobs(std::mem::take(&mut run.prompt_logprobs))));
            }
            (run.in_flight, run.computed) = (run.in_flight - 1, run.computed + accepted);
            let mut over = false;
            for token in output.tokens {
                if !over {
                    let finish = run.sequence.push(token.id);
                    over = finish.is_some();
                    self.events.push((id, Event::Token(token, finish)));
                }
            }
            run.cache_full_pages(self.config.layout.page_tokens as usize, &mut self.pages);
            run.settle_states(self.states.as_mut());
            if over {
                self.end(index);
            } else if run.sequence.crosses_rope_switch(run.sequence.tokens.len(), self.config.rope_switch) {
                self.preempt(index);
            }
        }
    }

    /// Unless the run has ended.
    pub fn request_of(&self, run: u64) -> Option<RequestId> {
        self.running.iter().find(|running| running.id == run).map(|run| run.sequence.id)
    }

    pub fn events(&mut self) -> impl Iterator<Item = (RequestId, Event)> {
        self.events.drain(..)
    }

    pub fn stats(&self) -> SchedulerStats {
        let sequences = || self.running.iter().map(|run| &run.sequence);
        let states = self.states.as_ref().map(|states| &states.pool);
        let page_usage = self.pages.held() as f64 / self.config.pages.max(1) as f64;
        SchedulerStats {
            waiting: self.waiting.len() + self.held.as_ref().map_or(0, Vec::len),
            running: self.running.len(),
            running_tokens: sequences().map(|sequence| sequence.tokens.len()).sum(),
            max_running_tokens: sequences().map(|sequence| sequence.max_length).sum(),
            held_pages: self.pages.held(),
            held_states: states.map_or(0, |pool| pool.held()),
            checkpoints: states.map_or(0, |pool| pool.checkpoints()),
            kv_cache_usage: states.map_or(page_usage, |pool| page_usage.max(pool.usage())),
        }
    }

    pub fn has_suspects(&self) -> bool {
        self.suspect().is_some() || self.waiting.iter().any(Sequence::is_suspect)
    }

    /// It is the youngest that runs, as nothing is admitted after it.
    fn suspect(&self) -> Option<usize> {
        self.running.iter().position(|run| run.sequence.is_suspect())
    }

    /// A suspect runs alone, so that another crash shows whose it is. Admits one if it is next in line.
    fn isolate_suspect(&mut self) -> Option<usize> {
        if self.suspect().is_none() && self.waiting.front().is_some_and(Sequence::is_suspect) {
            self.admit();
        }
        self.suspect()
    }

    /// A draft starts from the last token, so a sequence that has one is worth waiting for.
    fn waits_to_draft(&self, draft_tokens: usize) -> bool {
        let has_draft = |run: &RunningSequence| !run.sequence.draft(draft_tokens, self.config.rope_switch).is_empty();
        self.running.iter().any(|run| run.in_flight > 0 && has_draft(run))
    }

    /// For the drafts of all rows of the next step. There is none while anything waits or is in prefill.
    fn draft_budget(&self) -> usize {
        let SchedulerConfig { prefill_tokens, extra_logits, speculate, .. } = self.config;
        let busy = !self.waiting.is_empty() || self.running.iter().any(|run| run.remaining() > 1);
        let cheap = (prefill_tokens / DRAFT_BUDGET_DIVISOR).max(speculate + 1).min(prefill_tokens);
        if speculate == 0 || busy { 0 } else { cheap.saturating_sub(self.running.len()).min(extra_logits) }
    }

    /// Gives the sequence at `index` its row, with a draft if the budget and the free pages allow one.
    fn add_row(&mut self, index: usize, chunk: &Chunk, budget: &mut StepBudget, step: &mut Step) {
        let SchedulerConfig { layout, speculate, rope_switch, .. } = &self.config;
        let run = &mut self.running[index];
        let may_draft = run.is_decoding() && run.in_flight == 0;
        let max_draft = if may_draft { budget.draft_tokens.min(*speculate) } else { 0 };
        let mut draft = run.sequence.draft(max_draft, *rope_switch).to_vec();
        if !run.tables.grow(run.computed + chunk.tokens + draft.len(), &mut self.pages) {
            draft.clear();
        }
        budget.extra_logits -= chunk.extra_logits;
        let row = run.advance(chunk.tokens, draft, self.sent + 1, self.states.as_mut());
        budget.draft_tokens -= row.draft.len();
        step.awaits_masks |= row.sample && run.sequence.constrained;
        step.rows.push(row);
        run.cache_full_pages(layout.page_tokens as usize, &mut self.pages);
    }

    /// Adds what the shard can forget. `None` if there is nothing to send.
    fn finish_step(&mut self, mut step: Step) -> Option<Step> {
        self.sent += u64::from(!step.rows.is_empty());
        if let Some(states) = self.states.as_mut().filter(|_| !step.rows.is_empty()) {
            // What the runs let go of now, this step may still read.
            step.freed_states = states.finish_step();
            self.running.iter_mut().for_each(|run| run.settle_states(Some(states)));
        }
        step.finished = std::mem::take(&mut self.finished);
        step.evicted_assets = std::mem::take(&mut self.evicted_assets);
        (step != Step::default()).then_some(step)
    }

    /// Admits a sequence to join the others in this step. A suspect waits for a step of its own.
    fn admit_next(&mut self, budget: &StepBudget) -> bool {
        budget.prefill_tokens > 0 && self.waiting.front().is_some_and(|next| !next.is_suspect()) && self.admit()
    }

    /// Starts the oldest waiting sequence, if all that it has to compute will fit.
    fn admit(&mut self) -> bool {
        let SchedulerConfig { layout, prefill_tokens, rope_switch, .. } = &self.config;
        let has_row = self.running.len() < self.config.max_running();
        let Some(sequence) = self.waiting.front_mut().filter(|_| has_row) else { return false };
        sequence.update_rope_length(*rope_switch);
        let (length, tables) = (
            sequence.tokens.len(),
            sequence.find_prefix(layout, &self.pages, self.states.as_ref().map(|states| &states.pool)),
        );
        let held_by_others = tables.held().filter(|&page| !self.pages.is_evictable(page)).count();
        if layout.peak_pages(length, *prefill_tokens) > self.pages.available() + held_by_others {
            return false;
        }
        let states = match self.states.as_mut().map(|states| states.admit(sequence, tables.capacity())) {
            Some(None) => return false,
            states => states.flatten(),
        };
        let Some(sequence) = self.waiting.pop_front() else { return false };
        tables.acquire(&mut self.pages);
        self.events.push((sequence.id, Event::Admitted { cached_tokens: tables.capacity() }));
        self.running.push(RunningSequence::new(self.next_run, sequence, tables, states));
        self.next_run += 1;
        true
    }

    /// Frees pages for the sequence at `index` by preempting the youngest, which has no row in this step yet.
    /// False if that is this very sequence and it has a token in flight, which would be lost.
    fn preempt_for(&mut self, index: usize) -> bool {
        let youngest = self.running.len() - 1;
        if youngest == index && self.running[index].in_flight > 0 {
            return false;
        }
        self.preempt(youngest);
        true
    }

    fn preempt(&mut self, index: usize) {
        let sequence = self.end(index);
        self.events.push((sequence.id, Event::Preempted));
        self.enqueue(sequence);
    }

    fn enqueue(&mut self, sequence: Sequence) {
        let place = self.waiting.partition_point(|other| other.id < sequence.id);
        self.waiting.insert(place, sequence);
    }

    fn end(&mut self, index: usize) -> Sequence {
        let run = self.running.remove(index);
        self.finished.extend(run.started.then_some(run.id));
        run.tables.release(&mut self.pages);
        if let Some((cache, states)) = self.states.as_mut().zip(run.states) {
            cache.release(states);
        }
        run.sequence
    }
}
