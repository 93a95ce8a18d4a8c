//! Continuous batching: decides what each step computes. A pure state machine: no I/O, no clock.
//!
//! `queue` says who gets the next place in the batch, and `step_plan` how many tokens each running sequence gets. Both
//! bound how often anything is passed over. When pages run out the youngest sequence is preempted, and the cache holds
//! any one sequence. So the oldest always advances, and none starves.

mod admission;
mod average;
mod branch_points;
mod config;
mod draft_cost;
mod ngram;
mod pace;
mod page_pool;
mod page_tables;
mod queue;
mod running;
mod sequence;
#[cfg(test)]
mod simulation;
mod state_pool;
mod states;
mod step_plan;

use std::collections::{BTreeMap, VecDeque};

pub use config::SchedulerConfig;
use draft_cost::DraftCost;
use page_pool::PagePool;
use queue::Queue;
use running::RunningSequence;
use sequence::Sequence;
use states::StateCache;
use step_plan::StepPlanner;

use crate::types::proto::{Step, StepResult, Token};
use crate::types::{FinishReason, Job, RequestId, SchedulerStats};

/// After a crash, each request that was in flight is a suspect, and generates so many tokens alone. A crash while
/// alone adds as much to its crash score. At twice that, so after two with no token between, the request fails.
const ISOLATION_TOKENS: usize = 3;
/// While a step has fewer tokens than a prefill chunk divided by this, reading the weights takes most of its time,
/// and drafted tokens are nearly free.
const DRAFT_BUDGET_DIVISOR: usize = 16;

#[derive(Debug)]
pub enum Event {
    /// With its first row. Comes again after a preemption.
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

/// A step with rows, whose result has not come back.
struct SentStep {
    tokens: usize,
    samples: bool,
    /// Whether it leaves drafts to the shard, so that `tokens` is only a bound.
    leaves_drafts: bool,
}

pub struct Scheduler {
    config: SchedulerConfig,
    pages: PagePool,
    states: Option<StateCache>,
    planner: StepPlanner,
    draft_cost: DraftCost,
    waiting: Queue,
    /// Waiting too, and ahead of all others.
    suspects: BTreeMap<RequestId, Sequence>,
    /// In the order of admission.
    running: Vec<RunningSequence>,
    /// While answers may not begin: the sequences that wait for that.
    held: Option<BTreeMap<RequestId, Sequence>>,
    next_run: u64,
    /// Steps with rows.
    sent: u64,
    in_flight: VecDeque<SentStep>,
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
            planner: StepPlanner::new(&config),
            draft_cost: DraftCost::default(),
            config,
            waiting: Queue::default(),
            suspects: BTreeMap::new(),
            running: vec![],
            held: None,
            next_run: 0,
            sent: 0,
            in_flight: VecDeque::new(),
            finished: vec![],
            evicted_assets: vec![],
            events: vec![],
        }
    }

    pub fn add(&mut self, id: RequestId, job: Job) {
        self.receive(Sequence::new(id, job));
    }

    /// While `holding`, only the sequences that run, are suspects or have generated a token go on.
    pub fn hold(&mut self, holding: bool) {
        if !holding {
            self.held.take().into_iter().flatten().for_each(|(_, sequence)| self.receive(sequence));
        } else if self.held.is_none() {
            let new: Vec<_> = self.waiting.iter().filter(|next| !next.has_begun()).map(|next| next.id).collect();
            self.held = Some(new.into_iter().filter_map(|id| Some((id, self.waiting.remove(id)?))).collect());
        }
    }

    /// The requests that a hold lets go on.
    pub fn unheld(&self) -> impl Iterator<Item = RequestId> {
        let running = self.running.iter().map(|run| &run.sequence);
        running.chain(self.suspects.values()).chain(self.waiting.iter()).map(|sequence| sequence.id)
    }

    fn receive(&mut self, mut sequence: Sequence) {
        if let Some(held) = &mut self.held {
            return drop(held.insert(sequence.id, sequence));
        }
        if let Some(states) = &mut self.states {
            sequence.update_rope_length(self.config.rope_switch);
            states.note_prompt(&mut sequence);
        }
        self.enqueue(sequence);
    }

    /// Frees the request's pages at once. Steps in flight run before any that could reuse them.
    pub fn cancel(&mut self, id: RequestId) {
        self.waiting.remove(id);
        self.suspects.remove(&id);
        self.held.iter_mut().for_each(|held| drop(held.remove(&id)));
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
        let completed = self.sent - self.in_flight.drain(..).len() as u64;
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
        if let Some(states) = &mut self.states {
            self.suspects.values_mut().chain(self.waiting.iter_mut()).for_each(|next| states.note_prompt(next));
        }
        self.finished.clear();
    }

    /// Has the next step tell the shard to free an adapter or an image.
    pub fn evict_asset(&mut self, id: u64) {
        self.evicted_assets.push(id);
    }

    /// The next step, which may be asked for before the last one's result is in.
    pub fn schedule(&mut self) -> Option<Step> {
        self.start_proposers();
        if self.waits_to_draft() || self.waits_for_arrivals() {
            return None;
        }
        self.admit_waiting();
        loop {
            let running = self.running.len();
            let plan = self.planner.plan(&self.running, &self.config, self.sent + 1);
            let step = self.fill_step(&plan);
            // The plan may have had tokens only for sequences that were then preempted.
            if !step.rows.is_empty() || self.running.len() == running {
                return self.finish_step(step);
            }
        }
    }

    /// Gives each running sequence a row of its planned tokens. The oldest get their pages first.
    fn fill_step(&mut self, plan: &[usize]) -> Step {
        let (mut step, mut draft_tokens, mut index) = (Step::default(), self.draft_budget(), 0);
        let share = self.draft_model_share(draft_tokens);
        while let Some(run) = self.running.get_mut(index) {
            if plan[index] > 0 {
                if run.allocate(plan[index], &mut self.pages, self.states.as_mut()) {
                    self.add_row(index, plan[index], &mut draft_tokens, share, &mut step);
                } else if self.preempt_for(index) {
                    continue;
                }
            }
            index += 1;
        }
        step
    }

    /// Processes the result of a step with rows. What it holds for runs that have ended since is dropped.
    pub fn complete(&mut self, result: StepResult) {
        match self.in_flight.pop_front() {
            Some(step) if step.leaves_drafts => self.draft_cost.step_done(result.draft_cost),
            Some(step) => self.planner.pace.step_done(step.tokens, result.forward_seconds + result.sample_seconds),
            None => {}
        }
        for output in result.outputs {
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
        let sequences = || self.running.iter().filter(|run| run.started).map(|run| &run.sequence);
        let (running, held) = (sequences().count(), self.held.as_ref().map_or(0, BTreeMap::len));
        let states = self.states.as_ref().map(|states| &states.pool);
        let page_usage = self.pages.held() as f64 / self.config.pages.max(1) as f64;
        SchedulerStats {
            waiting: self.waiting.len() + self.suspects.len() + held + self.running.len() - running,
            running,
            running_tokens: sequences().map(|sequence| sequence.tokens.len()).sum(),
            max_running_tokens: sequences().map(|sequence| sequence.max_length).sum(),
            held_pages: self.pages.held(),
            held_states: states.map_or(0, |pool| pool.held()),
            checkpoints: states.map_or(0, |pool| pool.checkpoints()),
            kv_cache_usage: states.map_or(page_usage, |pool| page_usage.max(pool.usage())),
        }
    }

    pub fn has_suspects(&self) -> bool {
        !self.suspects.is_empty() || self.running.iter().any(|run| run.sequence.is_suspect())
    }

    /// An n-gram index takes time and memory for each token, so only the few sequences that may draft get one.
    fn start_proposers(&mut self) {
        if self.draft_budget() > 0 {
            let sequences = self.running.iter_mut().map(|run| &mut run.sequence);
            let may_draft = |sequence: &&mut Sequence| self.config.drafts_under_grammars || !sequence.constrained;
            sequences.filter(may_draft).for_each(Sequence::start_proposer);
        }
    }

    /// A draft starts from the last token, so a sequence that has one is worth waiting for.
    fn waits_to_draft(&self) -> bool {
        let draft_tokens = self.draft_budget();
        let (share, switch) = (self.draft_model_share(draft_tokens), self.config.rope_switch);
        let has_draft = |run: &RunningSequence| {
            run.room_for_draft_model(share, switch) > 0 || !run.sequence.draft(draft_tokens, switch).is_empty()
        };
        self.running.iter().any(|run| run.in_flight > 0 && has_draft(run))
    }

    /// Beside a step that is one large chunk, the shard's wait for the next is nothing. Sent ahead, that next one
    /// would double the wait of a request that arrives meanwhile.
    fn waits_for_arrivals(&self) -> bool {
        let is_large_chunk = |step: &SentStep| !step.samples && step.tokens >= self.config.half_chunk();
        self.config.token_gap.is_limited() && self.in_flight.back().is_some_and(is_large_chunk)
    }

    /// For the drafts of all rows of the next step. There is none while anything waits or is in prefill.
    fn draft_budget(&self) -> usize {
        let SchedulerConfig { prefill_tokens, extra_logits, speculate, .. } = self.config;
        let busy =
            !self.waiting.is_empty() || !self.suspects.is_empty() || self.running.iter().any(|run| run.remaining() > 1);
        let cheap = (prefill_tokens / DRAFT_BUDGET_DIVISOR).max(speculate + 1).min(prefill_tokens);
        if speculate == 0 || busy { 0 } else { cheap.saturating_sub(self.running.len()).min(extra_logits) }
    }

    /// Each row's part of the budget. A draft model's pass costs much the same for one row as for all.
    fn draft_model_share(&self, budget: usize) -> usize {
        let share = self.config.speculate.min(budget / self.running.len().max(1));
        if self.config.has_draft_model { share } else { 0 }
    }

    /// Gives the sequence at `index` its row, with a draft if the budget and the free pages allow one.
    fn add_row(&mut self, index: usize, tokens: usize, draft_tokens: &mut usize, share: usize, step: &mut Step) {
        let SchedulerConfig { layout, speculate, rope_switch, .. } = &self.config;
        let run = &mut self.running[index];
        let may_draft = run.is_decoding() && run.in_flight == 0;
        let max_draft = if may_draft { *speculate.min(draft_tokens) } else { 0 };
        let mut draft = run.sequence.draft(max_draft, *rope_switch).to_vec();
        // N-grams cost nothing, but only a long match is as reliable as a draft model.
        let room = run.room_for_draft_model(share.min(max_draft), *rope_switch);
        let leaves_draft = draft.len() < room;
        if leaves_draft {
            draft = vec![0; room];
        }
        if !run.tables.grow(run.computed + tokens + draft.len(), &mut self.pages) {
            draft.clear();
        }
        if !run.started {
            self.events.push((run.sequence.id, Event::Admitted { cached_tokens: run.computed }));
        }
        self.waiting.charge(run.sequence.caller.key, tokens);
        let mut row = run.advance(tokens, draft, self.sent + 1, self.states.as_mut());
        if leaves_draft && !row.draft.is_empty() {
            (row.leaves_draft, step.draft_cost) = (true, self.draft_cost.get());
        }
        *draft_tokens -= row.draft.len();
        step.awaits_masks |= row.sample && run.sequence.constrained;
        step.rows.push(row);
        run.cache_full_pages(layout.page_tokens as usize, &mut self.pages);
    }

    /// Adds what the shard can forget. `None` if there is nothing to send.
    fn finish_step(&mut self, mut step: Step) -> Option<Step> {
        if !step.rows.is_empty() {
            let tokens = step.rows.iter().map(|row| row.tokens.len().max(1) + row.draft.len()).sum();
            let samples = step.rows.iter().any(|row| row.sample);
            let leaves_drafts = step.rows.iter().any(|row| row.leaves_draft);
            self.in_flight.push_back(SentStep { tokens, samples, leaves_drafts });
            self.sent += 1;
        }
        if let Some(states) = self.states.as_mut().filter(|_| !step.rows.is_empty()) {
            // What the runs let go of now, this step may still read.
            step.freed_states = states.finish_step();
            self.running.iter_mut().for_each(|run| run.settle_states(Some(states)));
        }
        step.finished = std::mem::take(&mut self.finished);
        step.evicted_assets = std::mem::take(&mut self.evicted_assets);
        (step != Step::default()).then_some(step)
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
        let (has_started, sequence) = (self.running[index].started, self.end(index));
        self.events.extend(has_started.then_some((sequence.id, Event::Preempted)));
        self.enqueue(sequence);
    }

    fn enqueue(&mut self, sequence: Sequence) {
        match sequence.is_suspect() {
            true => drop(self.suspects.insert(sequence.id, sequence)),
            false => self.waiting.push(sequence, &self.running),
        }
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
