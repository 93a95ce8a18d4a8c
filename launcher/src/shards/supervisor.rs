//! Starts the shards, and restarts them when they are lost.

use std::time::Duration;

use shardline_router::http::Server;
use shardline_router::shards::{Fault, check};
use shardline_router::types::Problem;
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::group::Crew;
use super::monitor::Endings;
use super::protocol::Order;
use super::rendezvous::Gate;
use crate::cli::Flags;

/// Keeps shards under the router.
pub struct Keeper<'a> {
    flags: &'a Flags,
    gate: Option<Gate>,
    crew: Crew<'a>,
    endings: Endings,
}

impl<'a> Keeper<'a> {
    pub async fn new(flags: &'a Flags) -> Result<Self, Problem> {
        let gate = Gate::open(flags).await?;
        let (crew, endings) = Crew::new(flags)?;
        Ok(Self { flags, gate, crew, endings })
    }

    /// Kills the shards. The other hosts exit too, with `problem` as their error.
    pub async fn shut_down(&mut self, problem: Option<Problem>) {
        self.crew.dismiss(Order::Exit(problem)).await;
    }

    pub async fn start(&mut self) -> Result<Server, Vec<Problem>> {
        let (settings, Self { flags, gate, crew, endings }) = (self.flags.settings(), self);
        let start = async {
            let (first, rank) = crew.begin(flags.shards(), gate.as_ref()).await?;
            let checked = check(first.clone(), rank.clone(), &settings, false).await?;
            let count = checked.shards().ok_or_else(|| Fault::Problems(checked.description.problems.clone()))?;
            if flags.sharded == Some(true) && count == 1 {
                info!("--sharded true has no effect: there are not several usable GPUs that divide the model");
            }
            let clients = crew.complete(first, count, gate.as_ref()).await?;
            Server::start(checked, clients, &rank, settings).await
        };
        endings.guard(start).await
    }

    /// Ends with the cause once the shards are lost and `--max-shard-restarts` restarts in a row have failed.
    pub async fn keep(&mut self, server: &mut Server, patience: Duration) -> Vec<Problem> {
        loop {
            let Err::<std::convert::Infallible, _>(mut problems) =
                self.endings.guard(async { Err(server.lost().await) }).await;
            server.suspend();
            for attempt in 0.. {
                if attempt == self.flags.max_shard_restarts {
                    return problems;
                }
                problems.iter().for_each(|problem| error!("{problem}"));
                self.crew.dismiss(Order::Again).await;
                sleep(Duration::from_secs(attempt.min(10).into())).await;
                warn!("Restarting the shards: attempt {} of {}", attempt + 1, self.flags.max_shard_restarts);
                match self.restart(server, patience).await {
                    Ok(()) => break,
                    Err(failure) => problems = failure,
                }
            }
            info!("The shards are back; open requests go on");
        }
    }

    async fn restart(&mut self, server: &mut Server, patience: Duration) -> Result<(), Vec<Problem>> {
        (self.crew, self.endings) = Crew::new(self.flags)?;
        let Self { gate, crew, endings, .. } = self;
        let restart = async {
            let (first, rank) = crew.begin(Some(server.shards()), gate.as_ref()).await?;
            server.resume(crew.complete(first, server.shards(), gate.as_ref()).await?, &rank).await
        };
        timeout(patience, endings.guard(restart)).await.map_err(|_| {
            let cause = format!("The shards did not come back within {} s", patience.as_secs());
            Problem::new(cause, "Check the weights' disk, the devices and any other hosts")
        })?
    }
}
