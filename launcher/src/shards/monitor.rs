//! How the tasks that watch shards and hosts report an exit, and learn of a shutdown.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardline_router::shards::ShardError;
use shardline_router::types::Problem;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use super::protocol::NodeCommand;

/// For a shard whose connection has broken to exit, and for its failure report to arrive.
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);

/// Why a shard or a host is gone.
#[derive(Deserialize, Serialize)]
pub struct Exit {
    pub problem: Problem,
    /// Otherwise it only followed from something else.
    pub is_root_cause: bool,
}

pub struct Exits(pub mpsc::UnboundedReceiver<Exit>);

impl Exits {
    /// Runs `work`, unless a shard ends first. A failure is traced to its first real cause.
    pub async fn guard<T>(&mut self, work: impl Future<Output = Result<T, ShardError>>) -> Result<T, Vec<Problem>> {
        let mut exit = tokio::select! {
            biased;
            Some(exit) = self.0.recv() => exit,
            result = work => match result {
                Ok(done) => return Ok(done),
                Err(ShardError::Problems(problems)) => return Err(problems),
                Err(ShardError::Lost(symptom)) => {
                    let cause = format!("The connection to the shard broke: {symptom}");
                    Exit { problem: Problem::new(cause, "Please report this"), is_root_cause: false }
                }
            }
        };
        while !exit.is_root_cause
            && let Ok(Some(next)) = timeout(EXIT_TIMEOUT, self.0.recv()).await
        {
            exit = next;
        }
        Err(vec![exit.problem])
    }
}

/// The channels of a task that watches a shard or a worker node.
pub struct Monitor {
    pub exits: mpsc::UnboundedSender<Exit>,
    pub shutdown: watch::Receiver<Option<NodeCommand>>,
}

impl Monitor {
    /// Gives the command to forward to the worker nodes.
    pub async fn shutdown_requested(&mut self) -> Option<NodeCommand> {
        self.shutdown.wait_for(Option::is_some).await.ok()?.clone()
    }
}
