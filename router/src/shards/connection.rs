//! The connection to whichever shards are up, which outlasts their restarts.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, Semaphore, watch};
use tonic::{Response, Status};

use super::client::{Client, Fault, Ranks};
use crate::types::Error;

/// A call that the shards die under so many times is taken for the cause.
const ATTEMPTS: usize = 3;
/// A failed call was no crash if the shards are still up this much later.
const CRASH_SHOWS_WITHIN: Duration = Duration::from_secs(10);

enum State {
    Up(Ranks),
    Down(Fault),
    /// For good, with the cause.
    Gone(String),
}

/// Whichever shards are up.
#[derive(Clone)]
pub struct Link {
    state: watch::Sender<State>,
    /// Calls are repeated one at a time, so that one which kills the shard takes no other with it.
    repeating: Arc<Mutex<()>>,
    /// No call is made while a suspect runs alone, or each could be blamed for the other.
    on_trial: watch::Sender<bool>,
}

impl Link {
    pub fn new(ranks: Ranks) -> Self {
        Self {
            state: watch::Sender::new(State::Up(ranks)),
            repeating: Arc::default(),
            on_trial: watch::Sender::new(false),
        }
    }

    /// Of the shards that are up, if any are.
    pub fn epoch(&self) -> Option<u64> {
        if let State::Up(ranks) = &*self.state.borrow() { Some(ranks.epoch) } else { None }
    }

    pub fn raise(&self, ranks: Ranks) {
        self.state.send_replace(State::Up(ranks));
    }

    pub fn lower(&self, epoch: u64, fault: Fault) {
        self.state.send_modify(|state| {
            if matches!(state, State::Up(ranks) if ranks.epoch == epoch) {
                *state = State::Down(fault);
            }
        });
    }

    pub fn set_on_trial(&self, on_trial: bool) {
        self.on_trial.send_if_modified(|value| std::mem::replace(value, on_trial) != on_trial);
    }

    pub fn give_up(&self, cause: String) {
        self.state.send_replace(State::Gone(cause));
    }

    /// Waits out a restart. Fails with the cause if there will be none.
    pub async fn up(&self) -> Result<Ranks, String> {
        self.wait(|state| match state {
            State::Up(ranks) => Some(Ok(ranks.clone())),
            State::Down(_) => None,
            State::Gone(cause) => Some(Err(cause.clone())),
        })
        .await
    }

    /// Waits until the shards of `epoch` are no longer up.
    pub async fn lost(&self, epoch: u64) -> Fault {
        self.wait(|state| match state {
            State::Up(ranks) if ranks.epoch == epoch => None,
            State::Down(fault) => Some(fault.clone()),
            _ => Some(Fault::Lost("the shard has ended".into())),
        })
        .await
    }

    /// Makes a call beside the steps, and again after a restart.
    pub async fn call<T, F>(&self, call: impl Fn(Ranks) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Status>>,
    {
        for attempt in 0..ATTEMPTS {
            let _alone = if attempt > 0 { Some(self.repeating.lock().await) } else { None };
            let ranks = loop {
                let ranks = self.up().await.map_err(Error::Generation)?;
                let mut on_trial = self.on_trial.subscribe();
                tokio::select! {
                    _ = on_trial.wait_for(|on_trial| !on_trial) => break ranks,
                    _ = self.lost(ranks.epoch) => {}
                }
            };
            let epoch = ranks.epoch;
            match call(ranks).await {
                Ok(answer) => return Ok(answer),
                Err(status) => drop(tokio::time::timeout(CRASH_SHOWS_WITHIN, self.lost(epoch)).await.or(Err(status))?),
            }
        }
        Err(Error::Generation(format!("the shard died {ATTEMPTS} times over this request's image or adapter")))
    }

    /// The same to the first rank alone, under one of `permits`.
    pub async fn ask<R, T, F>(&self, permits: &Arc<Semaphore>, request: R, call: fn(Client, R) -> F) -> Result<T, Error>
    where
        R: Clone + Send + Sync + 'static,
        T: Send + 'static,
        F: Future<Output = Result<Response<T>, Status>> + Send + 'static,
    {
        let link = self.clone();
        let answer = async move { link.call(|ranks| call(ranks.clients[0].clone(), request.clone())).await };
        Ok(limited(permits, answer).await?.into_inner())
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
pub async fn limited<T: Send + 'static>(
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

    fn shards(epoch: u64) -> Ranks {
        Ranks { clients: Arc::new([]), epoch }
    }

    /// Gives the epoch that answered, unless those shards die first. A `deadly` call has them restarted.
    async fn load(link: &Link, deadly: bool) -> Result<u64, Error> {
        link.call(|Ranks { epoch, .. }| async move {
            yield_now().await;
            if deadly {
                link.raise(shards(epoch + 1));
            }
            yield_now().await;
            link.epoch().filter(|&up| up == epoch).ok_or_else(|| Status::unavailable("the shard has died"))
        })
        .await
    }

    #[tokio::test]
    async fn an_image_or_adapter_that_kills_the_shard_fails_alone() {
        let link = Link::new(shards(0));
        let (deadly, innocent) = tokio::join!(load(&link, true), load(&link, false));
        assert_eq!(deadly.unwrap_err().cause(), "the shard died 3 times over this request's image or adapter");
        assert!(innocent.unwrap() > 0, "it was in the first crash too");
        assert_eq!(link.epoch(), Some(3));
    }

    #[tokio::test]
    async fn no_call_is_made_while_a_suspect_runs_alone() {
        let link = Link::new(shards(0));
        link.set_on_trial(true);
        let mut call = std::pin::pin!(link.call(|ranks| async move { Ok(ranks.epoch) }));
        assert!(call.as_mut().now_or_never().is_none());
        link.set_on_trial(false);
        assert_eq!(call.await.unwrap(), 0);
    }
}
