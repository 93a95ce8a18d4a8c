//! The connection to whichever shards are up, which outlasts their restarts.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, Semaphore, watch};
use tonic::{Response, Status};

use super::client::{Client, ShardError, ShardedClient};
use crate::types::Error;

/// A call that the shards die under so many times is taken to be the cause.
const MAX_ATTEMPTS: usize = 3;
/// A failed call was no crash if the shards are still up this much later.
const CRASH_DETECTION_TIMEOUT: Duration = Duration::from_secs(10);

enum State {
    Up(ShardedClient),
    Down(ShardError),
    /// For good, with the cause.
    Gone(String),
}

/// Whichever shards are up.
#[derive(Clone)]
pub struct ShardConnection {
    state: watch::Sender<State>,
    /// Calls are retried one at a time, so that one which kills the shard takes no other with it.
    retrying: Arc<Mutex<()>>,
    /// No call is made while a suspect runs alone, or each could be blamed for the other.
    isolating: watch::Sender<bool>,
}

impl ShardConnection {
    pub fn new(ranks: ShardedClient) -> Self {
        Self {
            state: watch::Sender::new(State::Up(ranks)),
            retrying: Arc::default(),
            isolating: watch::Sender::new(false),
        }
    }

    /// Of the shards that are up, if any are.
    pub fn epoch(&self) -> Option<u64> {
        if let State::Up(ranks) = &*self.state.borrow() { Some(ranks.epoch) } else { None }
    }

    pub fn set_up(&self, ranks: ShardedClient) {
        self.state.send_replace(State::Up(ranks));
    }

    pub fn set_down(&self, epoch: u64, error: ShardError) {
        self.state.send_modify(|state| {
            if matches!(state, State::Up(ranks) if ranks.epoch == epoch) {
                *state = State::Down(error);
            }
        });
    }

    pub fn set_isolating(&self, isolating: bool) {
        self.isolating.send_if_modified(|value| std::mem::replace(value, isolating) != isolating);
    }

    pub fn give_up(&self, cause: String) {
        self.state.send_replace(State::Gone(cause));
    }

    /// Waits out a restart. Fails with the cause if there will be none.
    pub async fn up(&self) -> Result<ShardedClient, String> {
        self.wait(|state| match state {
            State::Up(ranks) => Some(Ok(ranks.clone())),
            State::Down(_) => None,
            State::Gone(cause) => Some(Err(cause.clone())),
        })
        .await
    }

    /// Waits until the shards of `epoch` are no longer up.
    pub async fn lost(&self, epoch: u64) -> ShardError {
        self.wait(|state| match state {
            State::Up(ranks) if ranks.epoch == epoch => None,
            State::Down(error) => Some(error.clone()),
            _ => Some(ShardError::Lost("the shard has ended".into())),
        })
        .await
    }

    /// Makes a call beside the steps, and again after a restart.
    pub async fn call<T, F>(&self, call: impl Fn(ShardedClient) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Status>>,
    {
        for attempt in 0..MAX_ATTEMPTS {
            let _alone = if attempt > 0 { Some(self.retrying.lock().await) } else { None };
            let ranks = loop {
                let ranks = self.up().await.map_err(Error::Generation)?;
                let mut isolating = self.isolating.subscribe();
                tokio::select! {
                    _ = isolating.wait_for(|isolating| !isolating) => break ranks,
                    _ = self.lost(ranks.epoch) => {}
                }
            };
            let epoch = ranks.epoch;
            match call(ranks).await {
                Ok(answer) => return Ok(answer),
                Err(status) => {
                    drop(tokio::time::timeout(CRASH_DETECTION_TIMEOUT, self.lost(epoch)).await.or(Err(status))?)
                }
            }
        }
        Err(Error::Generation(format!("the shard died {MAX_ATTEMPTS} times over this request's image or adapter")))
    }

    /// The same to the first rank alone, under one of `permits`.
    pub async fn call_first<R, T, F>(
        &self,
        permits: &Arc<Semaphore>,
        request: R,
        call: fn(Client, R) -> F,
    ) -> Result<T, Error>
    where
        R: Clone + Send + Sync + 'static,
        T: Send + 'static,
        F: Future<Output = Result<Response<T>, Status>> + Send + 'static,
    {
        let connection = self.clone();
        let answer = async move { connection.call(|ranks| call(ranks.clients[0].clone(), request.clone())).await };
        Ok(with_permit(permits, answer).await?.into_inner())
    }

    async fn wait<T>(&self, found: impl Fn(&State) -> Option<T>) -> T {
        let mut changes = self.state.subscribe();
        loop {
            if let Some(found) = found(&changes.borrow_and_update()) {
                return found;
            }
            // `self` holds a sender, so this gives no error.
            let _ = changes.changed().await;
        }
    }
}

/// Makes a call under one of `permits`. The shard goes on with a call whose request has left, so this does too.
pub async fn with_permit<T: Send + 'static>(
    permits: &Arc<Semaphore>,
    call: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Error> {
    let permit = permits.clone().acquire_owned().await;
    let task = tokio::spawn(async move {
        let _busy = permit;
        call.await
    });
    task.await?
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::task::yield_now;

    use super::*;

    fn shards(epoch: u64) -> ShardedClient {
        ShardedClient { clients: Arc::new([]), epoch }
    }

    /// Gives the epoch that answered, unless those shards die first. A `deadly` call has them restarted.
    async fn load(connection: &ShardConnection, deadly: bool) -> Result<u64, Error> {
        connection
            .call(|ShardedClient { epoch, .. }| async move {
                yield_now().await;
                if deadly {
                    connection.set_up(shards(epoch + 1));
                }
                yield_now().await;
                connection.epoch().filter(|&up| up == epoch).ok_or_else(|| Status::unavailable("the shard has died"))
            })
            .await
    }

    #[tokio::test]
    async fn an_image_or_adapter_that_kills_the_shard_fails_alone() {
        let connection = ShardConnection::new(shards(0));
        let (deadly, innocent) = tokio::join!(load(&connection, true), load(&connection, false));
        assert_eq!(deadly.unwrap_err().cause(), "the shard died 3 times over this request's image or adapter");
        assert!(innocent.unwrap() > 0, "it was in the first crash too");
        assert_eq!(connection.epoch(), Some(3));
    }

    #[tokio::test]
    async fn no_call_is_made_while_a_suspect_runs_alone() {
        let connection = ShardConnection::new(shards(0));
        connection.set_isolating(true);
        let mut call = std::pin::pin!(connection.call(|ranks| async move { Ok(ranks.epoch) }));
        assert!(call.as_mut().now_or_never().is_none());
        connection.set_isolating(false);
        assert_eq!(call.await.unwrap(), 0);
    }
}
