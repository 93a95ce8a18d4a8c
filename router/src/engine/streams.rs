//! Every rank's stream of steps, as one: work goes to all of them, and the first one's results come back.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use futures_util::stream::{BoxStream, SelectAll};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::{Interval, MissedTickBehavior, interval, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;

use super::watchdog::{Watchdog, timeout_problem};
use crate::shards::{ShardError, ShardedClient};
use crate::types::proto::{Masks, Step, StepInput, StepResult, step_input};

pub struct StepStreams {
    senders: Vec<UnboundedSender<StepInput>>,
    /// Each with its rank.
    results: SelectAll<BoxStream<'static, (usize, Result<StepResult, Status>)>>,
    watchdog: Watchdog,
    checks: Interval,
    /// Whether the next result is a heartbeat's. One is sent only when no step is in flight.
    heartbeat_due: bool,
}

impl StepStreams {
    pub async fn open(ranks: &ShardedClient, step_timeout: Duration) -> Result<Self, ShardError> {
        let (senders, mut receivers): (_, VecDeque<_>) = ranks.clients.iter().map(|_| unbounded_channel()).unzip();
        let watchdog = Watchdog::new(ranks.clients.len(), step_timeout, Instant::now());
        let mut checks = interval(watchdog.period());
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut streams = Self { senders, results: SelectAll::new(), watchdog, checks, heartbeat_due: false };
        // A shard answers the call only with its first result.
        streams.send_heartbeat();
        let opened = ranks.broadcast(|mut client| {
            let work = stream::iter(receivers.pop_front()).flat_map(UnboundedReceiverStream::new);
            async move { client.run(work).await }
        });
        let opened = timeout(step_timeout, opened).await.map_err(|_| timeout_problem(step_timeout, None))??;
        streams.results.extend(opened.into_iter().enumerate().map(|(rank, results)| {
            let closed = stream::iter([Err(Status::aborted("the shard closed its stream"))]);
            results.chain(closed).map(move |result| (rank, result)).boxed()
        }));
        Ok(streams)
    }

    pub fn send_step(&mut self, step: Step) {
        self.watchdog.step_sent(Instant::now());
        self.send(step_input::Kind::Step(step));
    }

    pub fn send_masks(&self, masks: Masks) {
        self.send(step_input::Kind::Masks(masks));
    }

    /// The result of the oldest step in flight. Fails if a rank breaks off or hangs. Safe to cancel.
    pub async fn result(&mut self) -> Result<StepResult, ShardError> {
        loop {
            tokio::select! {
                biased;
                Some((rank, result)) = self.results.next() => {
                    let result = result?;
                    self.watchdog.result_received(rank, Instant::now());
                    // All ranks sample the same tokens.
                    if rank == 0 && !std::mem::take(&mut self.heartbeat_due) {
                        return Ok(result);
                    }
                }
                _ = self.checks.tick() => {
                    self.watchdog.check(Instant::now())?;
                    if self.watchdog.is_idle() {
                        self.send_heartbeat();
                    }
                }
            }
        }
    }

    fn send_heartbeat(&mut self) {
        self.heartbeat_due = true;
        self.send_step(Step::default());
    }

    /// A broken stream shows among the results.
    fn send(&self, kind: step_input::Kind) {
        for (rank, kind) in self.senders.iter().zip(std::iter::repeat_n(kind, self.senders.len())) {
            let _ = rank.send(StepInput { kind: Some(kind) });
        }
    }
}
