//! The loop between the scheduler and the shards, and the handle that requests reach it by.

mod streams;
mod watchdog;

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::timeout;

use streams::Streams;
use watchdog::{STEPS_IN_FLIGHT, hang};

use crate::assets::{AssetTracker, Resident};
use crate::grammar::Constraint;
use crate::scheduler::{Config, Event, Scheduler};
use crate::shards::{Fault, Link, Ranks};
use crate::telemetry::metrics::{self, StepKind};
use crate::types::proto::{Mask, Masks, StepResult};
use crate::types::{Job, RequestId};

/// A request whose adapter or image takes the shards down so often, when it is loaded again, is failed.
const RESTORES: usize = 2;

enum Command {
    Add(RequestId, Box<Job>, Listener),
    Cancel(RequestId),
    DropResident(u64),
}

struct Listener {
    events: UnboundedSender<Event>,
    /// Let go when the job ends, however late its events are read.
    residents: Vec<Arc<Resident>>,
    /// Times that the shards have failed while loading those again.
    failed_restores: usize,
    constraint: Option<Box<Constraint>>,
}

pub struct Engine {
    commands: UnboundedSender<Command>,
    next_id: AtomicU64,
}

/// A request's events. Dropping it cancels the request.
pub struct Ticket {
    id: RequestId,
    /// Bounded by the request's own token budget, so a slow reader holds nobody up.
    events: UnboundedReceiver<Event>,
    commands: UnboundedSender<Command>,
}

impl Ticket {
    /// `None` if the shards are gone for good.
    pub async fn next(&mut self) -> Option<Event> {
        self.events.recv().await
    }

    pub fn cancel(&self) {
        let _ = self.commands.send(Command::Cancel(self.id));
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl Engine {
    /// The future runs the loop, through restarts, until the link is given up.
    pub fn new(link: Link, config: Config, step_timeout: Duration) -> (Self, impl Future<Output = ()>) {
        let (commands, inbox) = unbounded_channel();
        let (listeners, unchecked, in_flight) = Default::default();
        let state = Loop { scheduler: Scheduler::new(config), inbox, listeners, unchecked, in_flight, step_timeout };
        (Self { commands, next_id: AtomicU64::new(0) }, state.run(link))
    }

    pub fn submit(&self, job: Job, residents: Vec<Arc<Resident>>, constraint: Option<Constraint>) -> Ticket {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let (sender, events) = unbounded_channel();
        let job = Box::new(Job { constrained: constraint.is_some(), ..job });
        let listener = Listener { events: sender, residents, failed_restores: 0, constraint: constraint.map(Box::new) };
        // If the loop has ended, the listener is dropped here and the ticket says so.
        let _ = self.commands.send(Command::Add(id, job, listener));
        Ticket { id, events, commands: self.commands.clone() }
    }
}

impl AssetTracker for Engine {
    fn new_asset_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    fn evict(&self, id: u64) {
        let _ = self.commands.send(Command::DropResident(id));
    }
}

/// A step whose result has not come back.
struct Sent {
    /// `None` if it computes nothing.
    kind: Option<StepKind>,
    /// Until its masks are sent: each sampling row's run, and its draft.
    unmasked: Option<Vec<(u64, Vec<u32>)>>,
}

struct Loop {
    scheduler: Scheduler,
    inbox: UnboundedReceiver<Command>,
    listeners: HashMap<RequestId, Listener>,
    /// Requests whose adapters and images may have been loaded before a restart.
    unchecked: Vec<RequestId>,
    in_flight: VecDeque<Sent>,
    step_timeout: Duration,
}

impl Loop {
    async fn run(mut self, link: Link) {
        let cause = loop {
            tokio::select! {
                Some(command) = self.inbox.recv() => self.obey(command),
                up = link.up() => match up {
                    Ok(ranks) => {
                        tokio::select! {
                            Err(fault) = self.drive(&ranks, &link) => link.lower(ranks.epoch, fault),
                            _ = link.lost(ranks.epoch) => {}
                        }
                        self.in_flight.drain(..).filter_map(|sent| sent.kind).for_each(metrics::step_failed);
                        self.scheduler.start_over();
                        self.unchecked = self.listeners.keys().copied().collect();
                        link.set_on_trial(true);
                    }
                    Err(cause) => break cause,
                }
            }
            self.end_turn();
        };
        for listener in self.listeners.values() {
            let _ = listener.events.send(Event::Failed(cause.clone()));
        }
    }

    /// Runs steps on `ranks` until they fail.
    async fn drive(&mut self, ranks: &Ranks, link: &Link) -> Result<Infallible, Fault> {
        let mut streams = Streams::open(ranks, self.step_timeout).await?;
        let mut on_trial = true;
        loop {
            while let Ok(command) = self.inbox.try_recv() {
                self.obey(command);
            }
            self.restore_residents(ranks).await?;
            self.send_work(&mut streams).await;
            // Only a restart makes suspects, so once there are none the queue need not be searched again.
            if on_trial && !self.scheduler.has_suspects() {
                on_trial = false;
                link.set_on_trial(false);
            }
            self.end_turn();
            tokio::select! {
                biased;
                result = streams.result() => self.take_in(result?),
                Some(command) = self.inbox.recv() => self.obey(command),
            }
        }
    }

    fn take_in(&mut self, result: StepResult) {
        let began = Instant::now();
        if let Some(kind) = self.in_flight.pop_front().and_then(|sent| sent.kind) {
            metrics::step_done(kind, &result);
            self.scheduler.complete(result.outputs);
            metrics::results_taken_in(kind, began.elapsed());
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Add(id, job, listener) => {
                self.unchecked.push(id);
                self.listeners.insert(id, listener);
                self.scheduler.add(id, *job);
            }
            Command::DropResident(id) => self.scheduler.drop_resident(id),
            Command::Cancel(id) => {
                self.listeners.remove(&id);
                self.scheduler.cancel(id);
            }
        }
    }

    /// Takes no time unless there has been a restart.
    async fn restore_residents(&mut self, ranks: &Ranks) -> Result<(), Fault> {
        for id in std::mem::take(&mut self.unchecked) {
            let Some(listener) = self.listeners.get_mut(&id) else { continue };
            if listener.failed_restores == RESTORES {
                self.scheduler.fail(id, "the shard dies whenever it loads this request's image or adapter".into());
                continue;
            }
            // Counted in advance, as a crash drops this future.
            listener.failed_restores += 1;
            for resident in &listener.residents {
                let loaded = timeout(self.step_timeout, resident.load_on(ranks))
                    .await
                    .map_err(|_| hang(self.step_timeout, None))??;
                if let Err(error) = loaded {
                    self.scheduler.fail(id, error.cause());
                    break;
                }
            }
            listener.failed_restores = 0;
        }
        Ok(())
    }

    /// A step's masks need the tokens of all steps before it, and have to precede the next step: with two steps
    /// in flight, both hold once it is the older.
    async fn send_work(&mut self, streams: &mut Streams) {
        loop {
            if let Some(rows) = self.in_flight.front_mut().and_then(|sent| sent.unmasked.take()) {
                let masks = self.masks(rows).await;
                streams.send_masks(masks);
            }
            let began = Instant::now();
            let Some(step) = (self.in_flight.len() < STEPS_IN_FLIGHT).then(|| self.scheduler.schedule()).flatten()
            else {
                return;
            };
            let sampling = step.rows.iter().filter(|row| row.sample).map(|row| (row.sequence, row.draft.clone()));
            self.in_flight.push_back(Sent {
                kind: StepKind::of(&step).inspect(|&kind| metrics::step_sent(kind, &step, began.elapsed())),
                unmasked: step.awaits_masks.then(|| sampling.collect()),
            });
            streams.send_step(step);
        }
    }

    async fn masks(&mut self, rows: Vec<(u64, Vec<u32>)>) -> Masks {
        let work = rows.into_iter().filter_map(|(run, draft)| {
            let id = self.scheduler.request_of(run)?;
            Some((id, run, self.listeners.get(&id)?.constraint.as_ref()?.masks(draft)))
        });
        let work: Vec<_> = work.collect();
        if work.is_empty() {
            return Masks::default();
        }
        // The grammars need the last step's tokens, and the clients need not wait for the masks.
        self.deliver();
        let computed = tokio::task::spawn_blocking(|| {
            work.into_iter().map(|(id, run, compute)| (id, run, compute())).collect::<Vec<_>>()
        });
        let mut masks = Masks::default();
        // llguidance catches its own panics, so this fails only as the runtime shuts down.
        for (id, run, allowed) in computed.await.unwrap_or_default() {
            match allowed {
                Ok(allowed) => drop(masks.sequences.insert(run, Mask { allowed })),
                Err(cause) => self.scheduler.fail(id, cause),
            }
        }
        masks
    }

    /// The gauges come first, so that a client which has its answer does not find its request still in them.
    fn end_turn(&mut self) {
        metrics::scheduler_state(&self.scheduler.stats());
        self.deliver();
    }

    fn deliver(&mut self) {
        for (id, event) in self.scheduler.events() {
            let is_last = matches!(event, Event::Token(_, Some(_)) | Event::Failed(_));
            if let Some(listener) = self.listeners.get(&id) {
                if let (Event::Token(token, _), Some(constraint)) = (&event, &listener.constraint) {
                    constraint.push(token.id);
                }
                let _ = listener.events.send(event);
            }
            if is_last {
                self.listeners.remove(&id);
            }
        }
    }
}
