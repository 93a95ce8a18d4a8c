//! Moves waiting sequences into the batch, as far as its places and the KV cache allow.

use super::Scheduler;
use super::config::SchedulerConfig;
use super::page_pool::PagePool;
use super::page_tables::PageTables;
use super::queue::Turn;
use super::running::RunningSequence;
use super::sequence::Sequence;
use super::states::{SequenceStates, StateCache};

/// The requests that are looked at for one place, if none of them can start.
const MAX_ATTEMPTS: usize = 64;

enum Obstacle {
    NoPlace,
    NoMemory,
    /// A running sequence is about to compute a prefix that this one can then share.
    SharedPrefix,
}

impl Scheduler {
    pub(super) fn admit_waiting(&mut self) {
        if !self.has_suspects() {
            while !self.waiting.is_empty() && self.take_turn().is_some() {}
        } else if !self.running.iter().any(|run| run.sequence.is_suspect()) {
            self.admit_suspect();
        }
    }

    /// One at a time, so that another crash shows whose it is.
    fn admit_suspect(&mut self) {
        let Some((_, mut sequence)) = self.suspects.pop_first() else { return };
        match self.cache().find_room(&mut sequence, false) {
            Ok((tables, states)) => self.start(sequence, tables, states),
            Err(_) => drop(self.suspects.insert(sequence.id, sequence)),
        }
    }

    /// Admits one sequence, or preempts one to make room for it. `None` if neither can be done.
    fn take_turn(&mut self) -> Option<()> {
        // The last that found too little memory, with its length. Only a much shorter one may pass it.
        let (mut blocked, mut attempts) = (None::<(Turn, usize)>, 0..MAX_ATTEMPTS);
        for turn in self.waiting.turns(&self.running) {
            let Self { config, pages, states, running, waiting, .. } = self;
            let sequence = waiting.peek(&turn)?;
            let (length, has_begun) = (sequence.tokens.len(), sequence.has_begun());
            if blocked.is_some_and(|(earlier, longer)| !turn.ties_with(&earlier) || 2 * length > longer) {
                continue;
            }
            attempts.next()?;
            match (Cache { config, pages, states, running }).find_room(sequence, turn.may_wait) {
                Ok((tables, states)) => {
                    let sequence = self.waiting.take(&turn, &self.running)?;
                    self.start(sequence, tables, states);
                    return Some(());
                }
                Err(Obstacle::SharedPrefix) => {}
                Err(obstacle) => {
                    if let Some(victim) = turn.victim(&self.running).filter(|_| blocked.is_none()) {
                        self.preempt(victim);
                        return Some(());
                    }
                    if matches!(obstacle, Obstacle::NoPlace) || has_begun || !turn.may_wait {
                        return None;
                    }
                    blocked = Some((turn, length));
                }
            }
        }
        None
    }

    fn cache(&mut self) -> Cache<'_> {
        Cache { config: &self.config, pages: &self.pages, states: &mut self.states, running: &mut self.running }
    }

    fn start(&mut self, sequence: Sequence, tables: PageTables, states: Option<SequenceStates>) {
        tables.acquire(&mut self.pages);
        self.running.push(RunningSequence::new(self.next_run, sequence, tables, states));
        self.next_run += 1;
    }
}

/// The parts of the scheduler that decide whether a sequence fits.
struct Cache<'a> {
    config: &'a SchedulerConfig,
    pages: &'a PagePool,
    states: &'a mut Option<StateCache>,
    running: &'a mut [RunningSequence],
}

impl Cache<'_> {
    /// Its cached prefix and its state slots, if all that it has to compute will fit beside the other prompts.
    fn find_room(
        self,
        sequence: &mut Sequence,
        may_wait: bool,
    ) -> Result<(PageTables, Option<SequenceStates>), Obstacle> {
        let Self { config, pages, states, running } = self;
        sequence.update_rope_length(config.rope_switch);
        let tables = sequence.find_prefix(&config.layout, pages, states.as_ref().map(|states| &states.pool));
        let page_tokens = config.layout.page_tokens as usize;
        if may_wait && running.iter_mut().any(|run| run.computes_prefix_of(sequence, tables.capacity(), page_tokens)) {
            return Err(Obstacle::SharedPrefix);
        }
        if running.len() >= config.max_running() {
            return Err(Obstacle::NoPlace);
        }
        let peak = |sequence: &Sequence| config.layout.peak_pages(sequence.tokens.len(), config.prefill_tokens);
        let prompts = running.iter().filter(|run| !run.started || run.remaining() > 1);
        let promised: usize = prompts.map(|run| peak(&run.sequence).saturating_sub(run.tables.held().count())).sum();
        let held_by_others = tables.held().filter(|&page| !pages.is_evictable(page)).count();
        if peak(sequence) + promised > pages.available() + held_by_others {
            return Err(Obstacle::NoMemory);
        }
        let states = states.as_mut().map(|states| states.admit(sequence, tables.capacity()).ok_or(Obstacle::NoMemory));
        Ok((tables, states.transpose()?))
    }
}
