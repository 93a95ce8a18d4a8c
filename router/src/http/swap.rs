//! A request for new weights, on its way from its route to the launcher, which owns the shards' processes.

use std::sync::Mutex;

use tokio::sync::{mpsc, oneshot};

use crate::types::proto::AdapterSource;
use crate::types::{Error, lock};

pub struct Swap {
    pub(super) weights: AdapterSource,
    pub(super) outcome: oneshot::Sender<Result<Swapped, Error>>,
}

/// The weights that the last swap has loaded.
#[derive(Clone)]
pub struct Swapped {
    pub weights: AdapterSource,
    /// Counts the swaps.
    pub version: u64,
}

/// Swaps run one at a time, in the order of their arrival.
pub struct Swaps {
    requests: mpsc::Sender<Swap>,
    last: Mutex<Option<Swapped>>,
}

impl Swaps {
    pub fn new() -> (Self, mpsc::Receiver<Swap>) {
        let (requests, receiver) = mpsc::channel(1);
        (Self { requests, last: Mutex::default() }, receiver)
    }

    /// Once begun, a swap runs to its end even if its client leaves.
    pub async fn swap(&self, weights: AdapterSource) -> Result<Swapped, Error> {
        let (outcome, receiver) = oneshot::channel();
        let _ = self.requests.send(Swap { weights, outcome }).await;
        receiver.await.unwrap_or_else(|_| Err(Error::Generation("the server is stopping; its log says why".into())))
    }

    pub fn last(&self) -> Option<Swapped> {
        lock(&self.last).clone()
    }

    pub fn record(&self, weights: AdapterSource) -> Swapped {
        let mut last = lock(&self.last);
        let version = last.as_ref().map_or(0, |last| last.version) + 1;
        last.insert(Swapped { weights, version }).clone()
    }
}
