//! The shards of one start. They end together: when one is lost, the others are of no use.

use std::ops::Range;
use std::time::Duration;

use shardline_router::shards::{Client, ShardError, connect};
use shardline_router::types::Problem;
use shardline_router::types::proto::Rank;
use tokio::net::UnixStream;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::monitor::{Exit, Exits, Monitor};
use super::process::ShardProcess;
use super::protocol::NodeCommand;
use super::rendezvous::{Rendezvous, WorkerNodes};
use crate::cli::Flags;
use crate::system::SocketFolder;

/// So many shards get a head start before the first has checked their count. A typo could exhaust the host.
const UNCHECKED_SHARDS: u32 = 8;

pub struct ShardGroup<'a> {
    flags: &'a Flags,
    folder: SocketFolder,
    /// The ranks that have been spawned here end before this one.
    spawned: u32,
    workers: Option<WorkerNodes>,
    tasks: JoinSet<()>,
    exits: mpsc::UnboundedSender<Exit>,
    shutdown: watch::Sender<Option<NodeCommand>>,
}

impl<'a> ShardGroup<'a> {
    pub fn new(flags: &'a Flags) -> Result<(Self, Exits), Problem> {
        let (folder, (exits, ended)) = (SocketFolder::new(flags.shard_uds_path.as_deref())?, mpsc::unbounded_channel());
        let (tasks, shutdown) = Default::default();
        Ok((Self { flags, folder, spawned: 0, workers: None, tasks, exits, shutdown }, Exits(ended)))
    }

    /// Starts the first shard, and with a `count` of all, this host's others. Waits for the other hosts at `rendezvous`.
    pub async fn start_first(
        &mut self,
        count: Option<u32>,
        rendezvous: Option<&Rendezvous>,
    ) -> Result<(Client, Rank), ShardError> {
        let hosts = self.flags.nnodes;
        self.spawn(0..count.map(|count| count / hosts).filter(|&per_host| per_host <= UNCHECKED_SHARDS).unwrap_or(1))?;
        let mut init_method = format!("file://{}", self.folder.path().join("rendezvous").display());
        if let Some(rendezvous) = rendezvous {
            let mut workers = WorkerNodes::default();
            while let Some(host) = rendezvous.accept_worker(&mut workers, hosts).await? {
                self.tasks.spawn(host.watch(self.monitor()));
            }
            init_method = workers.init_method()?;
            self.workers = Some(workers);
        }
        Ok((connect(self.connect_socket(0).await).await?, Rank { index: 0, count, hosts, rendezvous: init_method }))
    }

    /// Starts the shards that are still missing of `count`, and gives all.
    pub async fn start_rest(
        &mut self,
        first: Client,
        count: u32,
        rendezvous: Option<&Rendezvous>,
    ) -> Result<Vec<Client>, ShardError> {
        let per_host = count / self.flags.nnodes;
        self.spawn(0..per_host)?;
        let remote = match rendezvous.zip(self.workers.as_ref()) {
            Some((rendezvous, workers)) => rendezvous.spawn_remote_shards(workers, per_host).await?,
            None => Vec::new(),
        };
        let mut clients = vec![first];
        for rank in 1..per_host {
            clients.push(connect(self.connect_socket(rank).await).await?);
        }
        Ok(clients.into_iter().chain(remote).collect())
    }

    /// Only on the main thread, whose death is what the kernel kills a shard on.
    pub fn spawn(&mut self, ranks: Range<u32>) -> Result<(), Problem> {
        for rank in ranks.start.max(self.spawned)..ranks.end {
            let named = (ranks.end > 1 || self.flags.nnodes > 1).then_some(rank);
            let process = ShardProcess::spawn(self.flags, &self.folder.socket(rank), named)?;
            self.tasks.spawn(process.watch(self.monitor()));
            self.spawned = rank + 1;
        }
        Ok(())
    }

    /// Waits until a shard of this host listens. Its exit has to be watched for meanwhile.
    pub async fn connect_socket(&self, rank: u32) -> UnixStream {
        loop {
            match UnixStream::connect(self.folder.socket(rank)).await {
                Ok(stream) => return stream,
                Err(_) => sleep(Duration::from_millis(5)).await,
            }
        }
    }

    /// Kills the shards, which hold nothing worth saving, and tells the other hosts what comes next.
    pub async fn shut_down(&mut self, command: NodeCommand) {
        self.shutdown.send_replace(Some(command));
        while self.tasks.join_next().await.is_some() {}
    }

    fn monitor(&self) -> Monitor {
        Monitor { exits: self.exits.clone(), shutdown: self.shutdown.subscribe() }
    }
}
