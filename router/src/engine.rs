//! The loop between the scheduler and the shards, and the handle that requests reach it by.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{Instant, sleep, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;

use crate::Problem;
use crate::grammar::Constraint;
use crate::metrics::{self, StepKind};
use crate::proto::{Mask, Masks, Step, Work, work};
use crate::request::Job;
use crate::resident::Resident;
use crate::scheduler::{Config, Event, RequestId, Scheduler};
use crate::shard::{Fault, Link, Ranks};

/// One running and one waiting at the shard, so that it never waits for the router.
const STEPS_IN_FLIGHT: usize = 2;
/// An idle shard gets an empty step this often, which shows whether it hangs.
const HEARTBEAT: Duration = Duration::from_secs(5);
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

    /// For a request, an adapter or an image.
    pub fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    /// It goes with a step, so it follows every row that uses it.
    pub fn drop_resident(&self, id: u64) {
        let _ = self.commands.send(Command::DropResident(id));
    }

    pub fn submit(&self, job: Job, residents: Vec<Arc<Resident>>, constraint: Option<Constraint>) -> Ticket {
        let id = self.new_id();
        let (sender, events) = unbounded_channel();
        let job = Box::new(Job { constrained: constraint.is_some(), ..job });
        let listener = Listener { events: sender, residents, failed_restores: 0, constraint: constraint.map(Box::new) };
        // If the loop has ended, the listener is dropped here and the ticket says so.
        let _ = self.commands.send(Command::Add(id, job, listener));
        Ticket { id, events, commands: self.commands.clone() }
    }
}

/// A step whose result has not come back.
#[derive(Default)]
struct Sent {
    /// `None` if it computes nothing.
    kind: Option<StepKind>,
    /// Until its masks are sent: each sampling row's run, and its draft.
    unmasked: Option<Vec<(u64, Vec<u32>)>>,
}

/// Every rank's stream of work. A broken one shows among the results.
struct Outbox(Vec<UnboundedSender<Work>>);

impl Outbox {
    fn send(&self, kind: work::Kind) {
        for (rank, kind) in self.0.iter().zip(std::iter::repeat_n(kind, self.0.len())) {
            let _ = rank.send(Work { kind: Some(kind) });
        }
    }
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
            self.deliver();
        };
        for listener in self.listeners.values() {
            let _ = listener.events.send(Event::Failed(cause.clone()));
        }
    }

    /// Runs steps on `ranks` until they fail.
    async fn drive(&mut self, ranks: &Ranks, link: &Link) -> Result<Infallible, Fault> {
        let (senders, mut receivers): (_, VecDeque<_>) = ranks.clients.iter().map(|_| unbounded_channel()).unzip();
        let outbox = Outbox(senders);
        // A shard answers the call only with its first result, so an empty step goes first.
        self.send_empty_step(&outbox);
        let opened = ranks.each(|mut client| {
            let work = stream::iter(receivers.pop_front()).flat_map(UnboundedReceiverStream::new);
            async move { client.run(work).await }
        });
        let opened = timeout(self.step_timeout, opened).await.map_err(|_| hang(self.step_timeout, None))??;
        let mut results = stream::select_all(opened.into_iter().enumerate().map(|(rank, results)| {
            let closed = stream::iter([Err(Status::aborted("the shard closed its stream"))]);
            results.chain(closed).map(move |result| (rank, result))
        }));
        // When the shard could begin the step whose result is due.
        let mut since = Instant::now();
        // For each rank: its results so far, and when the last one came.
        let mut heard = vec![(0_u64, since); ranks.clients.len()];
        let mut alarm = std::pin::pin!(sleep(Duration::ZERO));
        loop {
            let was_idle = self.in_flight.is_empty();
            tokio::select! {
                biased;
                Some((rank, result)) = results.next() => {
                    let result = result?;
                    heard[rank] = (heard[rank].0 + 1, Instant::now());
                    // All ranks sample the same tokens.
                    if rank > 0 {
                        continue;
                    }
                    since = Instant::now();
                    if let Some(kind) = self.in_flight.pop_front().and_then(|sent| sent.kind) {
                        metrics::step_done(kind, &result);
                        self.scheduler.complete(result.outputs);
                        metrics::results_taken_in(kind, since.elapsed());
                    }
                }
                Some(command) = self.inbox.recv() => self.obey(command),
                () = &mut alarm => {
                    alarm.as_mut().reset(Instant::now() + HEARTBEAT.min(self.step_timeout / 4));
                    // An empty step has no collective, in which the first rank would wait for the others.
                    let is_silent = |&(count, last): &(u64, Instant)| {
                        count + STEPS_IN_FLIGHT as u64 <= heard[0].0 && heard[0].1 > last + self.step_timeout + HEARTBEAT
                    };
                    if let Some(rank) = heard.iter().position(is_silent) {
                        return Err(hang(self.step_timeout, Some(rank)));
                    } else if was_idle {
                        self.send_empty_step(&outbox);
                    } else if since.elapsed() >= self.step_timeout {
                        return Err(hang(self.step_timeout, None));
                    }
                }
            }
            while let Ok(command) = self.inbox.try_recv() {
                self.obey(command);
            }
            self.restore_residents(ranks).await?;
            if was_idle {
                since = Instant::now();
            }
            self.send_work(&outbox).await;
            link.set_on_trial(self.scheduler.has_suspects());
            self.deliver();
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

    fn send_empty_step(&mut self, outbox: &Outbox) {
        self.in_flight.push_back(Sent::default());
        outbox.send(work::Kind::Step(Step::default()));
    }

    /// A step's masks need the tokens of all steps before it, and have to precede the next step: with two steps
    /// in flight, both hold once it is the older.
    async fn send_work(&mut self, outbox: &Outbox) {
        loop {
            if let Some(rows) = self.in_flight.front_mut().and_then(|sent| sent.unmasked.take()) {
                outbox.send(work::Kind::Masks(self.masks(rows).await));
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
            outbox.send(work::Kind::Step(step));
        }
    }

    async fn masks(&mut self, rows: Vec<(u64, Vec<u32>)>) -> Masks {
        self.deliver();
        let work = rows.into_iter().filter_map(|(run, draft)| {
            let id = self.scheduler.request_of(run)?;
            Some((id, run, self.listeners.get(&id)?.constraint.as_ref()?.masks(draft)))
        });
        let work: Vec<_> = work.collect();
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

    fn deliver(&mut self) {
        metrics::scheduler_state(&self.scheduler);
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

fn hang(step_timeout: Duration, rank: Option<usize>) -> Fault {
    let which = rank.map(|rank| format!(" (rank {rank})")).unwrap_or_default();
    let cause = format!("The shard hangs: a step took more than {step_timeout:?}{which}");
    Problem::new(cause, "If steps are just that slow here, raise --step-timeout").into()
}
