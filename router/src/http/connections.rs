//! Bounds the open connections. A new one takes the place of the one whose client has been silent the longest.

use std::sync::{Arc, Mutex};
use std::task::Poll;

use axum::body::{Body, HttpBody};
use futures_util::{StreamExt, stream};
use lru::LruCache;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::memory::holding;
use crate::types::lock;

pub struct Connections {
    places: Arc<Semaphore>,
    /// Those that wait for a request or for more of one, with what closes each. The others are being answered.
    waiting: Mutex<LruCache<u64, Arc<Notify>>>,
    one_waits: Notify,
}

impl Connections {
    pub fn new(max: usize) -> Arc<Self> {
        let (places, waiting) = (Semaphore::new(max).into(), LruCache::unbounded().into());
        Arc::new(Self { places, waiting, one_waits: Notify::new() })
    }

    /// Waits only while every place has a request that is being answered.
    pub async fn admit(self: &Arc<Self>, id: u64) -> Arc<Connection> {
        let close_one = async {
            loop {
                let longest = lock(&self.waiting).pop_lru();
                match longest {
                    Some((_, close)) => break close.notify_one(),
                    None => self.one_waits.notified().await,
                }
            }
            std::future::pending().await
        };
        let place = tokio::select! {
            biased;
            // Outside tokio's budget, which could leave a free place untaken for one poll.
            place = tokio::task::unconstrained(self.places.clone().acquire_owned()) => place.ok(),
            never = close_one => never,
        };
        let connection = Arc::new(Connection { all: self.clone(), id, close: Arc::default(), _place: place });
        connection.set_waiting();
        connection
    }
}

pub struct Connection {
    all: Arc<Connections>,
    id: u64,
    close: Arc<Notify>,
    _place: Option<OwnedSemaphorePermit>,
}

impl Connection {
    /// Ends when another connection needs this one's place.
    pub async fn displaced(&self) {
        self.close.notified().await;
    }

    /// The connection counts as waiting until this body has come whole.
    pub fn watch_request(self: &Arc<Self>, body: Body) -> Body {
        if body.is_end_stream() {
            self.set_busy();
            return body;
        }
        let (reading, read) = (self.clone(), self.clone());
        let end = stream::poll_fn(move |_| {
            read.set_busy();
            Poll::Ready(None)
        });
        Body::from_stream(body.into_data_stream().inspect(move |_| reading.set_waiting()).chain(end))
    }

    /// The connection counts as waiting again once this body is written.
    pub fn watch_response(self: Arc<Self>, body: Body) -> Body {
        holding(body, Answering(self))
    }

    fn set_waiting(&self) {
        lock(&self.all.waiting).put(self.id, self.close.clone());
        self.all.one_waits.notify_one();
    }

    fn set_busy(&self) {
        lock(&self.all.waiting).pop(&self.id);
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.set_busy();
    }
}

struct Answering(Arc<Connection>);

impl Drop for Answering {
    fn drop(&mut self) {
        self.0.set_waiting();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn the_longest_silent_gives_way_and_one_that_is_being_answered_never_does() {
        let all = Connections::new(3);
        let (busy, old, new) = (all.admit(0).await, all.admit(1).await, all.admit(2).await);
        drop(busy.watch_request(Body::empty()));
        let mut fourth = std::pin::pin!(all.admit(3));
        assert!(fourth.as_mut().now_or_never().is_none());
        assert_eq!([&busy, &old, &new].map(|each| each.displaced().now_or_never().is_some()), [false, true, false]);
        drop(old);

        let fourth = fourth.await;
        [&new, &fourth].into_iter().for_each(|each| drop(each.watch_request(Body::empty())));
        let mut fifth = std::pin::pin!(all.admit(4));
        assert!(fifth.as_mut().now_or_never().is_none());
        assert!([&busy, &new, &fourth].iter().all(|each| each.displaced().now_or_never().is_none()));
        drop(new.clone().watch_response(Body::empty()));
        assert!(fifth.as_mut().now_or_never().is_none());
        assert!(new.displaced().now_or_never().is_some());
    }
}
