//! Decides what each step computes. A pure state machine: no I/O, no clock.
//!
//! Requests are served in order of arrival, and when pages run out the youngest gives way. The cache holds
//! any one sequence, so the oldest always advances and none starves.

mod pages;
mod sequence;
#[cfg(test)]
mod simulation;
mod tables;

use std::collections::VecDeque;

use pages::Pages;
use sequence::{Run, Sequence};

use crate::proto::{CacheLayout, Output, RopeSwitch, Step, Token};
use crate::request::{FinishReason, Job};

/// Rises with arrival.
pub type RequestId = u64;

#[derive(Clone)]
pub struct Config {
    pub layout: CacheLayout,
    pub pages: usize,
    /// Prompt tokens in a step. Decoded tokens come on top.
    pub prefill_tokens: usize,
    pub max_rows: usize,
    pub rope_switch: Option<RopeSwitch>,
}

#[derive(Debug)]
pub enum Event {
    /// Comes again after a preemption.
    Admitted {
        cached_tokens: usize,
    },
    Preempted,
    Token(Token, Option<FinishReason>),
    Failed(String),
}

pub struct Scheduler {
    config: Config,
    pages: Pages,
    /// Both oldest first.
    waiting: VecDeque<Sequence>,
    running: Vec<Run>,
    next_run: u64,
    /// Runs that the shard has yet to be told to forget.
    finished: Vec<u64>,
    dropped: Vec<u64>,
    events: Vec<(RequestId, Event)>,
}

impl Scheduler {
    pub fn new(config: Config) -> Self {
        let pages = Pages::new(config.pages);
        Self {
            config,
            pages,
            waiting: VecDeque::new(),
            running: vec![],
            next_run: 0,
            finished: vec![],
            dropped: vec![],
            events: vec![],
        }
    }

    pub fn add(&mut self, id: RequestId, job: Job) {
        self.waiting.push_back(Sequence::new(id, job));
    }

    /// Frees the request's pages at once. Steps in flight run before any that could reuse them.
    pub fn cancel(&mut self, id: RequestId) {
        self.waiting.retain(|sequence| sequence.id != id);
        if let Some(index) = self.running.iter().position(|run| run.sequence.id == id) {
            self.end(index);
        }
    }

    /// Has the next step tell the shard to let go of an adapter or an image.
    pub fn drop_resident(&mut self, id: u64) {
        self.dropped.push(id);
    }

    /// The next step, which may be asked for before the last one's result is in.
    pub fn schedule(&mut self) -> Option<Step> {
        let mut step = Step::default();
        let mut budget = self.config.prefill_tokens;
        let mut index = 0;
        let mut crowded = false;
        while index < self.running.len() || (!crowded && budget > 0 && self.admit(index)) {
            let run = &mut self.running[index];
            let decoding = run.remaining() == 1;
            let room = if decoding { 1 } else { run.remaining().min(budget) };
            let count = run.sequence.last_break(run.computed + room).saturating_sub(run.computed);
            // Short of an image that must come whole, the rest of the budget goes unused, or younger prompts
            // would be read, and take pages, ahead of this one.
            budget -= if decoding { 0 } else { room };
            if count == 0 || run.sequence.outgrows_rope(run.expected_length(), self.config.rope_switch) {
                index += 1;
                continue;
            }
            run.tables.slide(run.computed, &mut self.pages);
            if !run.tables.grow(run.computed + count, &mut self.pages) {
                crowded = true;
                // The youngest has no row in this step yet. If that is this very run, its token comes back first.
                let awaited = run.in_flight > 0;
                match self.running.len() - 1 {
                    youngest if youngest == index && awaited => index += 1,
                    youngest => {
                        budget += if decoding { 0 } else { room };
                        self.preempt(youngest);
                    }
                }
                continue;
            }
            step.rows.push(run.advance(count));
            run.publish(self.config.layout.page_tokens as usize, &mut self.pages);
            index += 1;
        }
        step.finished = std::mem::take(&mut self.finished);
        step.dropped = std::mem::take(&mut self.dropped);
        (step != Step::default()).then_some(step)
    }

    /// Takes in a step's result. What it holds for runs that have ended since is dropped.
    pub fn complete(&mut self, outputs: Vec<Output>) {
        for output in outputs {
            let Some(index) = self.running.iter().position(|run| run.id == output.sequence) else { continue };
            let run = &mut self.running[index];
            let id = run.sequence.id;
            run.in_flight -= 1;
            let mut over = output.error.is_some();
            self.events.extend(output.error.map(|error| (id, Event::Failed(error))));
            for token in output.tokens {
                if !over {
                    let finish = run.sequence.push(token.id);
                    over = finish.is_some();
                    self.events.push((id, Event::Token(token, finish)));
                }
            }
            run.publish(self.config.layout.page_tokens as usize, &mut self.pages);
            if over {
                self.end(index);
            } else if run.sequence.outgrows_rope(run.sequence.tokens.len(), self.config.rope_switch) {
                self.preempt(index);
            }
        }
    }

    pub fn events(&mut self) -> impl Iterator<Item = (RequestId, Event)> {
        self.events.drain(..)
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn held_pages(&self) -> usize {
        self.pages.held()
    }

    /// Starts the oldest waiting sequence as `running[index]`, if all that it has to compute will fit.
    fn admit(&mut self, index: usize) -> bool {
        let Config { layout, prefill_tokens, max_rows, rope_switch, .. } = &self.config;
        let Some(sequence) = self.waiting.front_mut().filter(|_| index < *max_rows) else { return false };
        sequence.settle_rope(*rope_switch);
        let (length, tables) = (sequence.tokens.len(), sequence.find_prefix(layout, &self.pages));
        let held_by_others = tables.held().filter(|&page| !self.pages.is_idle(page)).count();
        if layout.peak_pages(length, *prefill_tokens) > self.pages.available() + held_by_others {
            return false;
        }
        let Some(sequence) = self.waiting.pop_front() else { return false };
        tables.claim(&mut self.pages);
        self.events.push((sequence.id, Event::Admitted { cached_tokens: tables.capacity() }));
        self.running.push(Run::new(self.next_run, sequence, tables));
        self.next_run += 1;
        true
    }

    fn preempt(&mut self, index: usize) {
        let sequence = self.end(index);
        self.events.push((sequence.id, Event::Preempted));
        let place = self.waiting.partition_point(|other| other.id < sequence.id);
        self.waiting.insert(place, sequence);
    }

    fn end(&mut self, index: usize) -> Sequence {
        let run = self.running.remove(index);
        self.finished.extend(run.started.then_some(run.id));
        run.tables.release(&mut self.pages);
        run.sequence
    }
}
