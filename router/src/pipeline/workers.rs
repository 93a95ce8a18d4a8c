//! Threads for text work, which can take seconds. A request waits only behind others of a similar size.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::types::{Account, Error};

/// The largest input of each queue but the last.
const QUEUE_BYTES: [usize; 3] = [8 << 10, 64 << 10, 512 << 10];
/// The queues after these have half the workers, since their long jobs take cores from the shards.
const FULL_QUEUES: usize = 2;

#[derive(Clone)]
pub struct Workers([Arc<Semaphore>; QUEUE_BYTES.len() + 1]);

impl Workers {
    pub fn new(count: usize) -> Self {
        Self(std::array::from_fn(|queue| {
            Semaphore::new(if queue < FULL_QUEUES { count } else { count.div_ceil(2) }).into()
        }))
    }

    /// `work` runs to its end even if the request leaves, and keeps its place and its memory until then.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let account = Account::current();
        let queue = &self.0[QUEUE_BYTES.partition_point(|&max| max < account.input_bytes())];
        let worker = queue.clone().acquire_owned().await;
        let finished = tokio::task::spawn_blocking(move || {
            let _busy = worker;
            account.work(work)
        });
        finished.await?
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_small_request_passes_large_ones_that_wait_for_each_other() {
        let (workers, (release, held)) = (Workers::new(1), mpsc::channel());
        let large = || {
            let account = Account::current();
            account.add_input(1 << 20).unwrap();
            account
        };
        let mut first = std::pin::pin!(large().scope(workers.run(move || Ok(held.recv()))));
        let mut second = std::pin::pin!(large().scope(workers.run(|| Ok(()))));
        assert!(first.as_mut().now_or_never().is_none() && second.as_mut().now_or_never().is_none());
        workers.run(|| Ok(())).await.unwrap();
        assert!(second.as_mut().now_or_never().is_none());
        release.send(()).unwrap();
        assert!(first.await.is_ok() && second.await.is_ok());
    }
}
