//! Starts the shards, restarts them when they are lost, and replaces them for new weights.

use std::time::Duration;

use shardline_router::http::{Server, Swap};
use shardline_router::shards::{ServedFiles, ShardError, preflight};
use shardline_router::types::Problem;
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::group::ShardGroup;
use super::monitor::Exits;
use super::protocol::NodeCommand;
use super::rendezvous::Rendezvous;
use crate::cli::Flags;

/// New weights that fit, and the shards that will load them. Those have started while the old ones served.
struct StagedSwap<'a> {
    swap: Swap,
    files: ServedFiles,
    group: ShardGroup<'a>,
    exits: Exits,
}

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
        let mut staged = None;
        loop {
            let event = self.exits.guard(async {
                tokio::select! {
                    error = server.lost() => Err(error),
                    Some(swap) = server.next_swap(), if staged.is_none() => Ok(Some(swap)),
                    () = server.drain(), if staged.is_some() => Ok(None),
                }
            });
            let outcome = match event.await {
                Ok(Some(swap)) => {
                    staged = self.stage(server, swap, restart_timeout).await;
                    Ok(())
                }
                Ok(None) => match staged.take() {
                    Some(staged) => self.swap(server, staged, restart_timeout).await,
                    None => Ok(()),
                },
                Err(problems) => self.recover(server, problems, self.flags.max_shard_restarts, restart_timeout).await,
            };
            if let Err(problems) = outcome {
                return problems;
            }
        }
    }

    async fn recover(
        &mut self,
        server: &mut Server,
        mut problems: Vec<Problem>,
        attempts: u32,
        restart_timeout: Duration,
    ) -> Result<(), Vec<Problem>> {
        server.suspend();
        for attempt in 0..attempts {
            problems.iter().for_each(|problem| error!("{problem}"));
            self.group.shut_down(NodeCommand::Restart).await;
            sleep(Duration::from_secs(attempt.min(10).into())).await;
            warn!("Restarting the shards: attempt {} of {attempts}", attempt + 1);
            match self.restart(server, restart_timeout).await {
                Ok(()) => {
                    info!("The shards are back; open requests go on");
                    return Ok(());
                }
                Err(failure) => problems = failure,
            }
        }
        Err(problems)
    }

    /// `None` if the weights are refused.
    async fn stage(&self, server: &Server, swap: Swap, limit: Duration) -> Option<StagedSwap<'a>> {
        let staged = async {
            let (mut group, mut exits) = ShardGroup::new(self.flags)?;
            let check = async { server.check_swap(group.start_first(Some(server.shards()), None).await?, &swap).await };
            match within(limit, exits.guard(check)).await {
                Ok(files) => Ok((files, group, exits)),
                Err(problems) => {
                    group.shut_down(NodeCommand::Exit(None)).await;
                    Err(problems)
                }
            }
        };
        match staged.await {
            Ok((files, group, exits)) => Some(StagedSwap { swap, files, group, exits }),
            Err(problems) => {
                server.finish_swap(swap, Err(&problems));
                None
            }
        }
    }

    /// The old shards end first, so that memory need not hold both. If the new ones fail, the old weights come back.
    async fn swap(&mut self, server: &mut Server, staged: StagedSwap<'a>, limit: Duration) -> Result<(), Vec<Problem>> {
        server.suspend();
        self.group.shut_down(NodeCommand::Restart).await;
        (self.group, self.exits) = (staged.group, staged.exits);
        let Self { rendezvous, group, exits, .. } = self;
        let load = async {
            let (first, rank) = group.start_first(Some(server.shards()), rendezvous.as_ref()).await?;
            let clients = group.start_rest(first, server.shards(), rendezvous.as_ref()).await?;
            server.bring_up(clients, &rank, staged.files).await
        };
        let loaded = within(limit, exits.guard(load)).await;
        if let Err(problems) = &loaded {
            self.recover(server, problems.clone(), self.flags.max_shard_restarts.max(1), limit).await?;
        }
        server.finish_swap(staged.swap, loaded.as_ref().map(drop).map_err(Vec::as_slice));
        Ok(())
    }

    async fn restart(&mut self, server: &mut Server, restart_timeout: Duration) -> Result<(), Vec<Problem>> {
        (self.group, self.exits) = ShardGroup::new(self.flags)?;
        let Self { rendezvous, group, exits, .. } = self;
        let restart = async {
            let (first, rank) = group.start_first(Some(server.shards()), rendezvous.as_ref()).await?;
            server.resume(group.start_rest(first, server.shards(), rendezvous.as_ref()).await?, &rank).await
        };
        within(restart_timeout, exits.guard(restart)).await
    }
}

async fn within<T>(limit: Duration, start: impl Future<Output = Result<T, Vec<Problem>>>) -> Result<T, Vec<Problem>> {
    timeout(limit, start).await.map_err(|_| {
        let cause = format!("The shards did not come back within {} s", limit.as_secs());
        Problem::new(cause, "Check the weights' disk, the devices and any other hosts")
    })?
}
