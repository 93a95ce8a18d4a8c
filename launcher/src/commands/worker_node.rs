//! The life of a host other than the first: it runs shards for that one's router, and serves nothing itself.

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
use crate::shards::{Crew, Endings, Greeting, Line, Order, VERSION, receive, send};
use crate::system::Signals;

const RETRY: Duration = Duration::from_millis(200);
/// So that a first host that has vanished without a word is noticed.
const KEEPALIVE: Duration = Duration::from_secs(10);

pub async fn run(flags: &Flags) -> Result<(), Vec<Problem>> {
    let mut signals = Signals::listen(false)?;
    let greeting = Greeting::Host { index: flags.node_rank, hosts: flags.nnodes, version: VERSION.into() };
    info!("Joining the first host at {}:{}", flags.master_addr, flags.master_port);
    let joining = async {
        loop {
            match call(flags, &greeting).await {
                Ok(line) => break line,
                Err(_) => sleep(RETRY).await,
            }
        }
    };
    let mut line = tokio::select! {
        line = joining => line,
        () = signals.next() => return Ok(()),
    };
    let mut shut_down = std::pin::pin!(async {
        signals.next().await;
        info!("Shutting down with the first host; a second signal ends the shards at once");
        let _ = tokio::time::timeout(flags.shutdown_patience(), signals.next()).await;
    });
    loop {
        let (mut crew, endings) = Crew::new(flags)?;
        let order = tokio::select! {
            order = obey(flags, &mut line, &mut crew, endings) => order,
            () = &mut shut_down => Ok(Order::Exit(None)),
        };
        crew.dismiss(Order::Exit(None)).await;
        match order? {
            Order::Exit(problem) => return problem.map_or(Ok(()), |problem| Err(problem.into())),
            _ => line = call(flags, &greeting).await.map_err(|_| leader_gone())?,
        }
    }
}

/// Runs the shards that the first host asks for, until its next order.
async fn obey(flags: &Flags, line: &mut Line, crew: &mut Crew<'_>, mut endings: Endings) -> Result<Order, Problem> {
    let mut partial = Vec::new();
    let (start, ranks) = match receive(line, &mut partial).await.map_err(|_| leader_gone())? {
        Order::Spawn { start, ranks } => (start, ranks),
        order => return Ok(order),
    };
    info!("Running shards {} to {}", ranks.start, ranks.end - 1);
    crew.spawn(ranks.clone())?;
    let crew = &*crew;
    let splice = |rank| async move {
        let mut shard = crew.reach(rank).await;
        copy_bidirectional(&mut shard, &mut call(flags, &Greeting::Shard { start, rank }).await?).await
    };
    // Whatever ends a splice, the router sees it, and the first host decides what follows.
    let mut splices = std::pin::pin!(async {
        let _ = try_join_all(ranks.map(splice)).await;
        std::future::pending::<()>().await;
    });
    loop {
        tokio::select! {
            order = receive(line, &mut partial) => return order.map_err(|_| leader_gone()),
            Some(ending) = endings.0.recv() => drop(send(line, &ending).await),
            () = &mut splices => {}
        }
    }
}

async fn call(flags: &Flags, greeting: &Greeting) -> io::Result<Line> {
    let mut stream = TcpStream::connect((flags.master_addr.as_str(), flags.master_port)).await?;
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE))?;
    send(&mut stream, greeting).await?;
    Ok(BufReader::new(stream))
}

fn leader_gone() -> Problem {
    Problem::new("The host with --node-rank 0 has gone", "Its log says why")
}
