//! How the tasks that watch shards and hosts report an exit, and learn of a shutdown.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardline_router::shards::Fault;
use shardline_router::types::Problem;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use super::protocol::Order;

/// For a shard whose connection has broken to exit, and for its last words to arrive.
const GRACE: Duration = Duration::from_secs(3);

/// Why a shard or a host is gone.
#[derive(Deserialize, Serialize)]
pub struct Ending {
    pub problem: Problem,
    /// Otherwise it only followed from something else.
    pub is_cause: bool,
}

pub struct Endings(pub mpsc::UnboundedReceiver<Ending>);

impl Endings {
    /// Runs `work`, unless a shard ends first. A failure is traced to its first real cause.
    pub async fn guard<T>(&mut self, work: impl Future<Output = Result<T, Fault>>) -> Result<T, Vec<Problem>> {
        let mut ending = tokio::select! {
            biased;
            Some(ending) = self.0.recv() => ending,
            result = work => match result {
                Ok(done) => return Ok(done),
                Err(Fault::Problems(problems)) => return Err(problems),
                Err(Fault::Lost(symptom)) => {
                    let cause = format!("The connection to the shard broke: {symptom}");
                    Ending { problem: Problem::new(cause, "Please report this"), is_cause: false }
                }
            }
        };
        while !ending.is_cause
            && let Ok(Some(next)) = timeout(GRACE, self.0.recv()).await
        {
            ending = next;
        }
        Err(vec![ending.problem])
    }
}

/// What a task that looks after a shard or a host is given.
pub struct Post {
    pub endings: mpsc::UnboundedSender<Ending>,
    pub dismissal: watch::Receiver<Option<Order>>,
}

impl Post {
    /// With what to tell other hosts.
    pub async fn dismissed(&mut self) -> Option<Order> {
        self.dismissal.wait_for(Option::is_some).await.ok()?.clone()
    }
}
