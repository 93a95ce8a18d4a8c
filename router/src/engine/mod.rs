//! The loop between the scheduler and the shards, and the handle that requests reach it by.

mod flow;
mod streams;
mod watchdog;

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::time::timeout;

pub use flow::{Flow, PauseMode};
use streams::StepStreams;
use watchdog::{STEPS_IN_FLIGHT, timeout_problem};

use crate::assets::{AssetTracker, LoadedAsset};
use crate::grammar::GrammarState;
use crate::scheduler::{Event, Scheduler, SchedulerConfig};
use crate::shards::{ShardConnection, ShardError, ShardedClient};
use crate::telemetry::metrics::{self, StepKind};
use crate::types::proto::{Mask, Masks, StepResult};
use crate::types::{Account, Caller, Job, RequestId, Reservation, lock};

/// A request whose adapter or image takes the shards down so often, when it is loaded again, is failed.
const MAX_RELOADS: usize = 2;
/// Of a token in a request's channel, and of each of its top logprobs.
const UNREAD_TOKEN_BYTES: usize = 128;
const UNREAD_TOP_BYTES: usize = 8;

enum Command {
    Add(RequestId, Box<Job>, RequestState),
    Cancel(RequestId),
    EvictAsset(u64),
    SetFlow(Flow),
    NotifyWhenStill(oneshot::Sender<()>),
}

struct RequestState {
    events: UnboundedSender<(Event, Option<Reservation>)>,
    /// Pays for the tokens that are not read yet.
    account: Account,
    /// Released when the job ends, however late its events are read.
    assets: Vec<Arc<LoadedAsset>>,
    /// Times that the shards have failed while loading those again.
    failed_reloads: usize,
    constraint: Option<Box<GrammarState>>,
}

pub struct Engine {
    commands: UnboundedSender<Command>,
    next_id: AtomicU64,
    flow: Mutex<Flow>,
}

/// A request's events. Dropping it cancels the request.
pub struct RequestHandle {
    id: RequestId,
    /// Bounded by the request's own memory, so a slow reader holds nobody up.
    events: UnboundedReceiver<(Event, Option<Reservation>)>,
    commands: UnboundedSender<Command>,
}

impl RequestHandle {
    /// `None` if the shards are gone for good.
    pub async fn next(&mut self) -> Option<Event> {
        self.events.recv().await.map(|(event, _)| event)
    }

    pub fn cancel(&self) {
        let _ = self.commands.send(Command::Cancel(self.id));
    }
}

impl Drop for RequestHandle {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl Engine {
    /// The future runs the loop, through restarts, until the shards are given up.
    pub fn new(
        connection: ShardConnection,
        config: SchedulerConfig,
        step_timeout: Duration,
    ) -> (Self, impl Future<Output = ()>) {
        let (commands, inbox) = unbounded_channel();
        let (requests, to_reload, in_flight, flow, when_still) = Default::default();
        let state = EngineLoop {
            scheduler: Scheduler::new(config),
            inbox,
            requests,
            to_reload,
            in_flight,
            flow,
            when_still,
            step_timeout,
        };
        (Self { commands, next_id: AtomicU64::new(0), flow: Mutex::default() }, state.run(connection))
    }

    pub fn submit(&self, job: Job, assets: Vec<Arc<LoadedAsset>>, constraint: Option<GrammarState>) -> RequestHandle {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let (sender, events) = unbounded_channel();
        let job = Box::new(Job { constrained: constraint.is_some(), caller: Caller::current(), ..job });
        let request = RequestState {
            events: sender,
            account: Account::current(),
            assets,
            failed_reloads: 0,
            constraint: constraint.map(Box::new),
        };
        // If the loop has ended, the sender is dropped here and the handle says so.
        let _ = self.commands.send(Command::Add(id, job, request));
        RequestHandle { id, events, commands: self.commands.clone() }
    }

    pub fn flow(&self) -> Flow {
        *lock(&self.flow)
    }

    pub fn change_flow(&self, change: impl FnOnce(&mut Flow)) {
        let mut flow = lock(&self.flow);
        change(&mut flow);
        let _ = self.commands.send(Command::SetFlow(*flow));
    }

    /// Waits until a pause or a swap has brought the shards to a stop, or is over.
    pub async fn still(&self) {
        let (sender, receiver) = oneshot::channel();
        let _ = self.commands.send(Command::NotifyWhenStill(sender));
        let _ = receiver.await;
    }
}

impl AssetTracker for Engine {
    fn new_asset_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    fn evict(&self, id: u64) {
        let _ = self.commands.send(Command::EvictAsset(id));
    }
}

/// A step whose result has not come back.
struct InFlightStep {
    /// `None` if it computes nothing.
    kind: Option<StepKind>,
    /// Until its masks are sent: each sampling row's run, and its draft.
    unmasked: Option<Vec<(u64, Vec<u32>)>>,
}

struct EngineLoop {
    scheduler: Scheduler,
    inbox: UnboundedReceiver<Command>,
    requests: HashMap<RequestId, RequestState>,
    /// Requests whose adapters and images may have been loaded before a restart.
    to_reload: Vec<RequestId>,
    in_flight: VecDeque<InFlightStep>,
    flow: Flow,
    when_still: Vec<oneshot::Sender<()>>,
    step_timeout: Duration,
}

impl EngineLoop {
    async fn run(mut self, connection: ShardConnection) {
        let cause = loop {
            tokio::select! {
                Some(command) = self.inbox.recv() => self.handle_command(command),
                up = connection.up() => match up {
                    Ok(ranks) => {
                        tokio::select! {
                            Err(error) = self.run_steps(&ranks, &connection) => connection.set_down(ranks.epoch, error),
                            _ = connection.lost(ranks.epoch) => {}
                        }
                        self.in_flight.drain(..).filter_map(|sent| sent.kind).for_each(metrics::step_failed);
                        self.scheduler.reset_after_crash();
                        self.to_reload = self.requests.keys().copied().collect();
                        connection.set_isolating(true);
                    }
                    Err(cause) => break cause,
                }
            }
            self.publish_state();
        };
        for request in self.requests.values() {
            let _ = request.events.send((Event::Failed(cause.clone()), None));
        }
    }

    /// Runs steps on `ranks` until they fail.
    async fn run_steps(
        &mut self,
        ranks: &ShardedClient,
        connection: &ShardConnection,
    ) -> Result<Infallible, ShardError> {
        let mut streams = StepStreams::open(ranks, self.step_timeout).await?;
        let mut isolating = true;
        loop {
            while let Ok(command) = self.inbox.try_recv() {
                self.handle_command(command);
            }
            self.reload_assets(ranks).await?;
            self.send_work(&mut streams).await;
            // Only a restart makes suspects, so once there are none the queue need not be searched again.
            if isolating && !self.scheduler.has_suspects() {
                isolating = false;
                connection.set_isolating(false);
            }
            self.publish_state();
            tokio::select! {
                biased;
                result = streams.result() => self.process_result(result?),
                Some(command) = self.inbox.recv() => self.handle_command(command),
            }
        }
    }

    fn process_result(&mut self, result: StepResult) {
        let began = Instant::now();
        if let Some(kind) = self.in_flight.pop_front().and_then(|sent| sent.kind) {
            metrics::step_done(kind, &result);
            self.scheduler.complete(result);
            metrics::results_processed(kind, began.elapsed());
        }
    }

    fn handle_command(&mut self, command: Command) {
        match command {
            Command::Add(id, job, request) => {
                self.to_reload.push(id);
                self.requests.insert(id, request);
                self.scheduler.add(id, *job);
            }
            Command::EvictAsset(id) => self.scheduler.evict_asset(id),
            Command::SetFlow(flow) => self.set_flow(flow),
            Command::NotifyWhenStill(sender) => self.when_still.push(sender),
            Command::Cancel(id) => {
                self.requests.remove(&id);
                self.scheduler.cancel(id);
            }
        }
    }

    fn set_flow(&mut self, flow: Flow) {
        self.flow = flow;
        self.scheduler.hold(flow.holds());
        if flow.paused == Some(PauseMode::Abort) {
            for id in self.scheduler.unheld().collect::<Vec<_>>() {
                self.scheduler.fail(id, "it was aborted by /pause".into());
            }
        }
    }

    /// Takes no time unless there has been a restart.
    async fn reload_assets(&mut self, ranks: &ShardedClient) -> Result<(), ShardError> {
        for id in std::mem::take(&mut self.to_reload) {
            let Some(request) = self.requests.get_mut(&id) else { continue };
            if request.failed_reloads == MAX_RELOADS {
                self.scheduler.fail(id, "the shard dies whenever it loads this request's image or adapter".into());
                continue;
            }
            // Counted in advance, as a crash drops this future.
            request.failed_reloads += 1;
            for asset in &request.assets {
                let loaded = timeout(self.step_timeout, asset.load_on(ranks))
                    .await
                    .map_err(|_| timeout_problem(self.step_timeout, None))??;
                if let Err(error) = loaded {
                    self.scheduler.fail(id, error.cause());
                    break;
                }
            }
            request.failed_reloads = 0;
        }
        Ok(())
    }

    /// A step's masks need the tokens of all steps before it, and have to precede the next step: with two steps
    /// in flight, both hold once it is the older.
    async fn send_work(&mut self, streams: &mut StepStreams) {
        loop {
            if let Some(rows) = self.in_flight.front_mut().and_then(|sent| sent.unmasked.take()) {
                let masks = self.masks(rows).await;
                streams.send_masks(masks);
            }
            let began = Instant::now();
            let has_room = self.in_flight.len() < STEPS_IN_FLIGHT && !self.flow.is_frozen();
            let Some(step) = has_room.then(|| self.scheduler.schedule()).flatten() else {
                return;
            };
            let sampling = step.rows.iter().filter(|row| row.sample).map(|row| (row.sequence, row.draft.clone()));
            self.in_flight.push_back(InFlightStep {
                kind: StepKind::of(&step).inspect(|&kind| metrics::step_sent(kind, &step, began.elapsed())),
                unmasked: step.awaits_masks.then(|| sampling.collect()),
            });
            streams.send_step(step);
        }
    }

    async fn masks(&mut self, rows: Vec<(u64, Vec<u32>)>) -> Masks {
        let work = rows.into_iter().filter_map(|(run, draft)| {
            let id = self.scheduler.request_of(run)?;
            Some((id, run, self.requests.get(&id)?.constraint.as_ref()?.masks(draft)))
        });
        let work: Vec<_> = work.collect();
        if work.is_empty() {
            return Masks::default();
        }
        // The grammars need the last step's tokens, and the clients need not wait for the masks.
        self.send_events();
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
    fn publish_state(&mut self) {
        metrics::scheduler_state(&self.scheduler.stats());
        self.send_events();
        let is_done = self.flow.is_frozen() || self.scheduler.unheld().next().is_none();
        if !self.flow.holds() || (is_done && self.in_flight.is_empty()) {
            self.when_still.drain(..).for_each(|sender| _ = sender.send(()));
        }
    }

    fn send_events(&mut self) {
        for (id, event) in Vec::from_iter(self.scheduler.events()) {
            let is_last = matches!(event, Event::Token(_, Some(_)) | Event::Pooled(_) | Event::Failed(_));
            if let Some(request) = self.requests.get(&id) {
                if let (Event::Token(token, _), Some(constraint)) = (&event, &request.constraint) {
                    constraint.push(token.id);
                }
                let unread = match &event {
                    Event::Token(token, _) => UNREAD_TOKEN_BYTES + token.top.len() * UNREAD_TOP_BYTES,
                    _ => 0,
                };
                match request.account.reserve_answer(unread) {
                    Ok(memory) => drop(request.events.send((event, Some(memory)))),
                    Err(error) => {
                        let _ = request.events.send((Event::Failed(error.cause()), None));
                        self.handle_command(Command::Cancel(id));
                    }
                }
            }
            if is_last {
                self.requests.remove(&id);
            }
        }
    }
}
