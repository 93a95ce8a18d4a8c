//! The loop between the scheduler and the shard, and the handle that requests reach it by.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;

use crate::metrics::{self, StepKind};
use crate::request::Job;
use crate::residency::Pin;
use crate::scheduler::{Config, Event, RequestId, Scheduler};
use crate::shard::Client;

/// One running and one waiting at the shard, so that it never waits for the router.
const STEPS_IN_FLIGHT: usize = 2;

enum Command {
    Add(RequestId, Box<Job>, Listener),
    Cancel(RequestId),
    DropResident(u64),
}

struct Listener {
    events: UnboundedSender<Event>,
    /// Let go when the job ends, however late its events are read.
    _pins: Vec<Arc<Pin>>,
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
    /// `None` if the shard is gone.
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
    /// The future runs the loop, and ends only if the shard fails.
    pub fn new(client: Client, config: Config) -> (Self, impl Future<Output = Status>) {
        let (commands, inbox) = unbounded_channel();
        let state = Loop { scheduler: Scheduler::new(config), listeners: HashMap::new() };
        let stopped = async move {
            let Err(status) = state.run(client, inbox).await;
            status
        };
        (Self { commands, next_id: AtomicU64::new(0) }, stopped)
    }

    /// For a request, an adapter or an image.
    pub fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    /// It goes with a step, so it follows every row that uses it.
    pub fn drop_resident(&self, id: u64) {
        let _ = self.commands.send(Command::DropResident(id));
    }

    pub fn submit(&self, job: Job, pins: Vec<Arc<Pin>>) -> Ticket {
        let id = self.new_id();
        let (listener, events) = unbounded_channel();
        // If the loop has ended, the listener is dropped here and the ticket says so.
        let _ = self.commands.send(Command::Add(id, Box::new(job), Listener { events: listener, _pins: pins }));
        Ticket { id, events, commands: self.commands.clone() }
    }

    pub fn is_running(&self) -> bool {
        !self.commands.is_closed()
    }
}

struct Loop {
    scheduler: Scheduler,
    listeners: HashMap<RequestId, Listener>,
}

impl Loop {
    async fn run(
        mut self,
        mut client: Client,
        mut inbox: UnboundedReceiver<Command>,
    ) -> Result<std::convert::Infallible, Status> {
        let (steps, outbox) = unbounded_channel();
        // The shard answers the call only with its first result, so an empty step goes first.
        let _ = steps.send(Default::default());
        let mut results = client.run(UnboundedReceiverStream::new(outbox)).await?.into_inner();
        let mut in_flight = VecDeque::from([None]);
        loop {
            tokio::select! {
                Some(command) = inbox.recv() => self.obey(command),
                result = results.message() => {
                    let result = result?.ok_or_else(|| Status::aborted("the shard closed its stream"))?;
                    if let Some(kind) = in_flight.pop_front().flatten() {
                        metrics::step_done(kind, &result);
                    }
                    self.scheduler.complete(result.outputs);
                }
            }
            while let Ok(command) = inbox.try_recv() {
                self.obey(command);
            }
            while in_flight.len() < STEPS_IN_FLIGHT
                && let Some(step) = self.scheduler.schedule()
            {
                in_flight.push_back(StepKind::of(&step).inspect(|&kind| metrics::step_sent(kind, &step)));
                // A broken stream shows among the results.
                let _ = steps.send(step);
            }
            metrics::scheduler_state(&self.scheduler);
            for (id, event) in self.scheduler.events() {
                let is_last = matches!(event, Event::Token(_, Some(_)) | Event::Failed(_));
                if let Some(listener) = self.listeners.get(&id) {
                    let _ = listener.events.send(event);
                }
                if is_last {
                    self.listeners.remove(&id);
                }
            }
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Add(id, job, listener) => {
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
}
