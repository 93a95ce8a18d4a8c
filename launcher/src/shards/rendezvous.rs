//! How the head node (`--node-rank 0`) meets the worker nodes.
//!
//! Each of them connects to `--master-port` once for commands and exits, a line of JSON each, and once more for
//! each of its shards, whose Unix socket it then splices to that connection.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use shardline_router::shards::{Client, ShardError, connect};
use shardline_router::types::Problem;
use tokio::io::BufReader;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tracing::{info, warn};

use super::monitor::{Exit, Monitor};
use super::protocol::{Connection, Handshake, NodeCommand, VERSION, receive, send};
use crate::cli::Flags;

/// For a new connection to send its handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// The worker nodes of one start.
#[derive(Default)]
pub struct WorkerNodes {
    commands: BTreeMap<u32, mpsc::UnboundedSender<NodeCommand>>,
    /// Ours, as they reached it.
    address: Option<IpAddr>,
}

impl WorkerNodes {
    /// A free port for the first rank to meet the others on.
    pub fn init_method(&self) -> Result<String, Problem> {
        let address = self.address.unwrap_or(Ipv4Addr::LOCALHOST.into());
        let free = std::net::TcpListener::bind((address, 0)).and_then(|probe| probe.local_addr());
        let unusable = |error| Problem::new(format!("Cannot listen on {address}: {error}"), "Check --master-addr");
        Ok(format!("tcp://{}", free.map_err(unusable)?))
    }
}

pub struct WorkerNode {
    index: u32,
    connection: Connection,
    commands: mpsc::UnboundedReceiver<NodeCommand>,
}

impl WorkerNode {
    /// Forwards commands to it, and its shards' exits to us.
    pub async fn watch(mut self, mut monitor: Monitor) {
        let (mut partial, mut connected) = (Vec::new(), true);
        let last = loop {
            tokio::select! {
                command = monitor.shutdown_requested() => break command,
                Some(command) = self.commands.recv() => drop(send(&mut self.connection, &command).await),
                exit = receive(&mut self.connection, &mut partial), if connected => {
                    connected = exit.is_ok();
                    let cause = format!("The host with --node-rank {} has gone", self.index);
                    let gone = Exit { problem: Problem::new(cause, "Its log says why"), is_root_cause: true };
                    let _ = monitor.exits.send(exit.unwrap_or(gone));
                }
            }
        };
        let _ = send(&mut self.connection, &last.unwrap_or(NodeCommand::Exit(None))).await;
    }
}

pub struct Rendezvous(TcpListener);

impl Rendezvous {
    /// `None` for a single host.
    pub async fn open(flags: &Flags) -> Result<Option<Self>, Problem> {
        if flags.nnodes == 1 {
            return Ok(None);
        }
        // A host's own name often resolves to loopback there.
        let named = if flags.master_addr == "localhost" { Ipv4Addr::LOCALHOST } else { Ipv4Addr::UNSPECIFIED };
        let address = SocketAddr::new(flags.master_addr.parse().unwrap_or(named.into()), flags.master_port);
        let listener = TcpListener::bind(address).await.map_err(|error| {
            let cause = format!("Cannot listen for the other hosts on {address}: {error}");
            Problem::new(cause, "Give this host's address as --master-addr, and a free --master-port")
        })?;
        info!("Waiting on {address} for the other hosts, with --node-rank 1 to {}", flags.nnodes - 1);
        Ok(Some(Self(listener)))
    }

    /// The next host; `None` once all `hosts` are there. One that does not match is told to exit.
    pub async fn accept_worker(&self, workers: &mut WorkerNodes, hosts: u32) -> Result<Option<WorkerNode>, Problem> {
        while workers.commands.len() as u32 + 1 < hosts {
            let (Handshake::Host { index, hosts: theirs, version }, mut connection) = self.accept_handshake().await?
            else {
                continue;
            };
            let mismatch = if (theirs, version.as_str()) != (hosts, VERSION) {
                format!("has --nnodes {theirs} and version {version:.20}, and the first has {hosts} and {VERSION}")
            } else if !(1..hosts).contains(&index) || workers.commands.contains_key(&index) {
                "is there twice".into()
            } else {
                let (sender, commands) = mpsc::unbounded_channel();
                workers.commands.insert(index, sender);
                workers.address = connection.get_ref().local_addr().ok().map(|address| address.ip());
                return Ok(Some(WorkerNode { index, connection, commands }));
            };
            let remedy = "Give each host its own --node-rank, and the same version and other flags";
            let problem = Problem::new(format!("The host with --node-rank {index} {mismatch}"), remedy);
            warn!("{problem}");
            let _ = send(&mut connection, &NodeCommand::Exit(Some(problem))).await;
        }
        Ok(None)
    }

    /// Has every other host start `per_host` shards, and gives them in order.
    pub async fn spawn_remote_shards(&self, workers: &WorkerNodes, per_host: u32) -> Result<Vec<Client>, ShardError> {
        let (start, mut clients) = (rand::random(), BTreeMap::new());
        for (index, commands) in &workers.commands {
            let _ = commands.send(NodeCommand::Spawn { start, ranks: index * per_host..(index + 1) * per_host });
        }
        while clients.len() < workers.commands.len() * per_host as usize {
            if let (Handshake::Shard { start: theirs, rank }, connection) = self.accept_handshake().await?
                && theirs == start
            {
                clients.insert(rank, connect(connection).await?);
            }
        }
        Ok(clients.into_values().collect())
    }

    async fn accept_handshake(&self) -> Result<(Handshake, Connection), Problem> {
        loop {
            let refused = |error| Problem::new(format!("Cannot accept another host: {error}"), "Check the network");
            let (stream, _) = self.0.accept().await.map_err(refused)?;
            let _ = stream.set_nodelay(true);
            let mut connection = BufReader::new(stream);
            if let Ok(Ok(handshake)) = timeout(HANDSHAKE_TIMEOUT, receive(&mut connection, &mut Vec::new())).await {
                return Ok((handshake, connection));
            }
        }
    }
}
