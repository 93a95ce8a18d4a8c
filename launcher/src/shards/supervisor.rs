//! Starts the shards, and restarts them when they are lost.

use std::time::Duration;

use shardline_router::http::Server;
use shardline_router::shards::{ShardError, preflight};
use shardline_router::types::Problem;
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::group::ShardGroup;
use super::monitor::Exits;
use super::protocol::NodeCommand;
use super::rendezvous::Rendezvous;
use crate::cli::Flags;

/// Owns the shard group, and replaces it after a crash.
pub struct Supervisor<'a> {
    flags: &'a Flags,
    rendezvous: Option<Rendezvous>,
    group: ShardGroup<'a>,
    exits: Exits,
}

impl<'a> Supervisor<'a> {
    pub async fn new(flags: &'a Flags) -> Result<Self, Problem> {
        let rendezvous = Rendezvous::open(flags).await?;
        let (group, exits) = ShardGroup::new(flags)?;
        Ok(Self { flags, rendezvous, group, exits })
    }

    /// Kills the shards. The other hosts exit too, with `problem` as their error.
    pub async fn shut_down(&mut self, problem: Option<Problem>) {
        self.group.shut_down(NodeCommand::Exit(problem)).await;
    }

    pub async fn start(&mut self) -> Result<Server, Vec<Problem>> {
        let (settings, Self { flags, rendezvous, group, exits }) = (self.flags.settings(), self);
        let start = async {
            let (first, rank) = group.start_first(flags.shards(), rendezvous.as_ref()).await?;
            let checked = preflight(first.clone(), rank.clone(), &settings, false).await?;
            let count = checked.shards().ok_or_else(|| ShardError::Problems(checked.description.problems.clone()))?;
            if flags.sharded == Some(true) && count == 1 {
                info!("--sharded true has no effect: there are not several usable GPUs that divide the model");
            }
            let clients = group.start_rest(first, count, rendezvous.as_ref()).await?;
            Server::start(checked, clients, &rank, settings).await
        };
        exits.guard(start).await
    }

    /// Ends with the cause once the shards are lost and `--max-shard-restarts` restarts in a row have failed.
    pub async fn supervise(&mut self, server: &mut Server, restart_timeout: Duration) -> Vec<Problem> {
        loop {
            let Err::<std::convert::Infallible, _>(mut problems) =
                self.exits.guard(async { Err(server.lost().await) }).await;
            server.suspend();
            for attempt in 0.. {
                if attempt == self.flags.max_shard_restarts {
                    return problems;
                }
                problems.iter().for_each(|problem| error!("{problem}"));
                self.group.shut_down(NodeCommand::Restart).await;
                sleep(Duration::from_secs(attempt.min(10).into())).await;
                warn!("Restarting the shards: attempt {} of {}", attempt + 1, self.flags.max_shard_restarts);
                match self.restart(server, restart_timeout).await {
                    Ok(()) => break,
                    Err(failure) => problems = failure,
                }
            }
            info!("The shards are back; open requests go on");
        }
    }

    async fn restart(&mut self, server: &mut Server, restart_timeout: Duration) -> Result<(), Vec<Problem>> {
        (self.group, self.exits) = ShardGroup::new(self.flags)?;
        let Self { rendezvous, group, exits, .. } = self;
        let restart = async {
            let (first, rank) = group.start_first(Some(server.shards()), rendezvous.as_ref()).await?;
            server.resume(group.start_rest(first, server.shards(), rendezvous.as_ref()).await?, &rank).await
        };
        timeout(restart_timeout, exits.guard(restart)).await.map_err(|_| {
            let cause = format!("The shards did not come back within {} s", restart_timeout.as_secs());
            Problem::new(cause, "Check the weights' disk, the devices and any other hosts")
        })?
    }
}
