//! A worker node: it runs shards for the head node's router, and serves no HTTP itself.

use std::io;
use std::time::Duration;

use futures_util::future::try_join_all;
use shardline_router::types::Problem;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{BufReader, copy_bidirectional};
use tokio::net::TcpStream;
use tokio::time::sleep;
use tracing::info;

use crate::cli::Flags;
use crate::shards::{Connection, Exits, Handshake, NodeCommand, ShardGroup, VERSION, receive, send};
use crate::system::Signals;

const RETRY: Duration = Duration::from_millis(200);
/// So that a first host that has vanished without closing the connection is noticed.
const KEEPALIVE: Duration = Duration::from_secs(10);

pub async fn run(flags: &Flags) -> Result<(), Vec<Problem>> {
    let mut signals = Signals::listen(false)?;
    let handshake = Handshake::Host { index: flags.node_rank, hosts: flags.nnodes, version: VERSION.into() };
    info!("Joining the first host at {}:{}", flags.master_addr, flags.master_port);
    let joining = async {
        loop {
            match connect_to_head(flags, &handshake).await {
                Ok(connection) => break connection,
                Err(_) => sleep(RETRY).await,
            }
        }
    };
    let mut connection = tokio::select! {
        connection = joining => connection,
        () = signals.next() => return Ok(()),
    };
    let mut shut_down = std::pin::pin!(async {
        signals.next().await;
        info!("Shutting down with the first host; a second signal ends the shards at once");
        let _ = tokio::time::timeout(flags.shutdown_timeout(), signals.next()).await;
    });
    loop {
        let (mut group, exits) = ShardGroup::new(flags)?;
        let command = tokio::select! {
            command = run_shards(flags, &mut connection, &mut group, exits) => command,
            () = &mut shut_down => Ok(NodeCommand::Exit(None)),
        };
        group.shut_down(NodeCommand::Exit(None)).await;
        match command? {
            NodeCommand::Exit(problem) => return problem.map_or(Ok(()), |problem| Err(problem.into())),
            _ => connection = connect_to_head(flags, &handshake).await.map_err(|_| head_node_lost())?,
        }
    }
}

/// Runs the shards that the first host asks for, until its next command.
async fn run_shards(
    flags: &Flags,
    connection: &mut Connection,
    group: &mut ShardGroup<'_>,
    mut exits: Exits,
) -> Result<NodeCommand, Problem> {
    let mut partial = Vec::new();
    let (start, ranks) = match receive(connection, &mut partial).await.map_err(|_| head_node_lost())? {
        NodeCommand::Spawn { start, ranks } => (start, ranks),
        command => return Ok(command),
    };
    info!("Running shards {} to {}", ranks.start, ranks.end - 1);
    group.spawn(ranks.clone())?;
    let group = &*group;
    let splice = |rank| async move {
        let mut shard = group.connect_socket(rank).await;
        copy_bidirectional(&mut shard, &mut connect_to_head(flags, &Handshake::Shard { start, rank }).await?).await
    };
    // Whatever ends a splice, the router sees it, and the first host decides what follows.
    let mut splices = std::pin::pin!(async {
        let _ = try_join_all(ranks.map(splice)).await;
        std::future::pending::<()>().await;
    });
    loop {
        tokio::select! {
            command = receive(connection, &mut partial) => return command.map_err(|_| head_node_lost()),
            Some(exit) = exits.0.recv() => drop(send(connection, &exit).await),
            () = &mut splices => {}
        }
    }
}

async fn connect_to_head(flags: &Flags, handshake: &Handshake) -> io::Result<Connection> {
    let mut stream = TcpStream::connect((flags.master_addr.as_str(), flags.master_port)).await?;
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE))?;
    send(&mut stream, handshake).await?;
    Ok(BufReader::new(stream))
}

fn head_node_lost() -> Problem {
    Problem::new("The host with --node-rank 0 has gone", "Its log says why")
}
