//! How the first host gathers the others.
//!
//! Each of them connects to `--master-port` once for orders and endings, a line of JSON each, and once more for
//! each of its shards, whose Unix socket it then splices to that connection.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use shardline_router::shards::{Client, Fault, connect};
use shardline_router::types::Problem;
use tokio::io::BufReader;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tracing::{info, warn};

use super::monitor::{Ending, Post};
use super::protocol::{Greeting, Line, Order, VERSION, receive, send};
use crate::cli::Flags;

/// For a connection to say what it is.
const GREETING_TIME: Duration = Duration::from_secs(5);

/// The other hosts of one start.
#[derive(Default)]
pub struct Others {
    orders: BTreeMap<u32, mpsc::UnboundedSender<Order>>,
    /// Ours, as they reached it.
    address: Option<IpAddr>,
}

impl Others {
    /// A free port for the first rank to meet the others on.
    pub fn rendezvous(&self) -> Result<String, Problem> {
        let address = self.address.unwrap_or(Ipv4Addr::LOCALHOST.into());
        let free = std::net::TcpListener::bind((address, 0)).and_then(|probe| probe.local_addr());
        let unusable = |error| Problem::new(format!("Cannot listen on {address}: {error}"), "Check --master-addr");
        Ok(format!("tcp://{}", free.map_err(unusable)?))
    }
}

pub struct Host {
    index: u32,
    line: Line,
    orders: mpsc::UnboundedReceiver<Order>,
}

impl Host {
    /// Passes on orders to it, and its shards' endings to us.
    pub async fn attend(mut self, mut post: Post) {
        let (mut partial, mut connected) = (Vec::new(), true);
        let last = loop {
            tokio::select! {
                order = post.dismissed() => break order,
                Some(order) = self.orders.recv() => drop(send(&mut self.line, &order).await),
                ending = receive(&mut self.line, &mut partial), if connected => {
                    connected = ending.is_ok();
                    let cause = format!("The host with --node-rank {} has gone", self.index);
                    let gone = Ending { problem: Problem::new(cause, "Its log says why"), is_cause: true };
                    let _ = post.endings.send(ending.unwrap_or(gone));
                }
            }
        };
        let _ = send(&mut self.line, &last.unwrap_or(Order::Exit(None))).await;
    }
}

pub struct Gate(TcpListener);

impl Gate {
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

    /// The next host; `None` once all `hosts` are there. One that does not fit is sent away.
    pub async fn admit(&self, others: &mut Others, hosts: u32) -> Result<Option<Host>, Problem> {
        while others.orders.len() as u32 + 1 < hosts {
            let (Greeting::Host { index, hosts: theirs, version }, mut line) = self.greeted().await? else { continue };
            let misfit = if (theirs, version.as_str()) != (hosts, VERSION) {
                format!("has --nnodes {theirs} and version {version:.20}, and the first has {hosts} and {VERSION}")
            } else if !(1..hosts).contains(&index) || others.orders.contains_key(&index) {
                "is there twice".into()
            } else {
                let (sender, orders) = mpsc::unbounded_channel();
                others.orders.insert(index, sender);
                others.address = line.get_ref().local_addr().ok().map(|address| address.ip());
                return Ok(Some(Host { index, line, orders }));
            };
            let remedy = "Give each host its own --node-rank, and the same version and other flags";
            let problem = Problem::new(format!("The host with --node-rank {index} {misfit}"), remedy);
            warn!("{problem}");
            let _ = send(&mut line, &Order::Exit(Some(problem))).await;
        }
        Ok(None)
    }

    /// Has every other host start `each` shards, and gives them in order.
    pub async fn gather(&self, others: &Others, each: u32) -> Result<Vec<Client>, Fault> {
        let (start, mut clients) = (rand::random(), BTreeMap::new());
        for (index, orders) in &others.orders {
            let _ = orders.send(Order::Spawn { start, ranks: index * each..(index + 1) * each });
        }
        while clients.len() < others.orders.len() * each as usize {
            if let (Greeting::Shard { start: theirs, rank }, line) = self.greeted().await?
                && theirs == start
            {
                clients.insert(rank, connect(line).await?);
            }
        }
        Ok(clients.into_values().collect())
    }

    async fn greeted(&self) -> Result<(Greeting, Line), Problem> {
        loop {
            let refused = |error| Problem::new(format!("Cannot accept another host: {error}"), "Check the network");
            let (stream, _) = self.0.accept().await.map_err(refused)?;
            let _ = stream.set_nodelay(true);
            let mut line = BufReader::new(stream);
            if let Ok(Ok(greeting)) = timeout(GREETING_TIME, receive(&mut line, &mut Vec::new())).await {
                return Ok((greeting, line));
            }
        }
    }
}
