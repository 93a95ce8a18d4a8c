//! The shards of one start. They end together: when one is lost, the others are of no use.

use std::ops::Range;
use std::time::Duration;

use shardline_router::shards::{Client, Fault, connect};
use shardline_router::types::Problem;
use shardline_router::types::proto::Rank;
use tokio::net::UnixStream;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::monitor::{Ending, Endings, Post};
use super::process::Process;
use super::protocol::Order;
use super::rendezvous::{Gate, Others};
use crate::cli::Flags;
use crate::system::SocketFolder;

/// So many shards get a head start before the first has checked their count. A typo could exhaust the host.
const UNCHECKED_SHARDS: u32 = 8;

pub struct Crew<'a> {
    flags: &'a Flags,
    folder: SocketFolder,
    /// The ranks that have been spawned here end before this one.
    spawned: u32,
    others: Option<Others>,
    tasks: JoinSet<()>,
    endings: mpsc::UnboundedSender<Ending>,
    dismissal: watch::Sender<Option<Order>>,
}

impl<'a> Crew<'a> {
    pub fn new(flags: &'a Flags) -> Result<(Self, Endings), Problem> {
        let (folder, (endings, ended)) =
            (SocketFolder::new(flags.shard_uds_path.as_deref())?, mpsc::unbounded_channel());
        let (tasks, dismissal) = Default::default();
        Ok((Self { flags, folder, spawned: 0, others: None, tasks, endings, dismissal }, Endings(ended)))
    }

    /// Starts the first shard, and with a `count` of all, this host's others. Waits for the other hosts at `gate`.
    pub async fn begin(&mut self, count: Option<u32>, gate: Option<&Gate>) -> Result<(Client, Rank), Fault> {
        let hosts = self.flags.nnodes;
        self.spawn(0..count.map(|count| count / hosts).filter(|&each| each <= UNCHECKED_SHARDS).unwrap_or(1))?;
        let mut rendezvous = format!("file://{}", self.folder.path().join("rendezvous").display());
        if let Some(gate) = gate {
            let mut others = Others::default();
            while let Some(host) = gate.admit(&mut others, hosts).await? {
                self.tasks.spawn(host.attend(self.post()));
            }
            rendezvous = others.rendezvous()?;
            self.others = Some(others);
        }
        Ok((connect(self.reach(0).await).await?, Rank { index: 0, count, hosts, rendezvous }))
    }

    /// Starts the shards that are still missing of `count`, and gives all.
    pub async fn complete(&mut self, first: Client, count: u32, gate: Option<&Gate>) -> Result<Vec<Client>, Fault> {
        let each = count / self.flags.nnodes;
        self.spawn(0..each)?;
        let remote = match gate.zip(self.others.as_ref()) {
            Some((gate, others)) => gate.gather(others, each).await?,
            None => Vec::new(),
        };
        let mut clients = vec![first];
        for rank in 1..each {
            clients.push(connect(self.reach(rank).await).await?);
        }
        Ok(clients.into_iter().chain(remote).collect())
    }

    /// Only on the main thread, whose death is what the kernel kills a shard on.
    pub fn spawn(&mut self, ranks: Range<u32>) -> Result<(), Problem> {
        for rank in ranks.start.max(self.spawned)..ranks.end {
            let named = (ranks.end > 1 || self.flags.nnodes > 1).then_some(rank);
            let process = Process::spawn(self.flags, &self.folder.socket(rank), named)?;
            self.tasks.spawn(process.attend(self.post()));
            self.spawned = rank + 1;
        }
        Ok(())
    }

    /// Waits until a shard of this host listens. Its ending has to be watched for meanwhile.
    pub async fn reach(&self, rank: u32) -> UnixStream {
        loop {
            match UnixStream::connect(self.folder.socket(rank)).await {
                Ok(stream) => return stream,
                Err(_) => sleep(Duration::from_millis(5)).await,
            }
        }
    }

    /// Kills the shards, which hold nothing worth saving, and tells the other hosts what comes next.
    pub async fn dismiss(&mut self, order: Order) {
        self.dismissal.send_replace(Some(order));
        while self.tasks.join_next().await.is_some() {}
    }

    fn post(&self) -> Post {
        Post { endings: self.endings.clone(), dismissal: self.dismissal.subscribe() }
    }
}
