//! A server's life: claim the port, start the shard, serve, and shut down.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use shardline_router::{Problem, Server, StartError};
use tokio::net::TcpSocket;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::flags::Flags;
use crate::shard::Shard;
use crate::signals::Signals;

const BACKLOG: u32 = 4096;
/// For open requests to get their error once the shard is lost.
const ERROR_DELIVERY: Duration = Duration::from_secs(2);

pub async fn run(flags: &Flags) -> Result<(), Vec<Problem>> {
    let mut signals = Signals::listen()?;
    let address = SocketAddr::new(host(&flags.hostname), flags.port);
    // Bound now, so that a taken port shows before a long load; it listens only after warm-up.
    let socket = bind(address).map_err(|error| port_problem(address, &error))?;
    let mut shard = Shard::spawn(flags)?;

    let started = tokio::select! {
        started = shard.guard(async |client| Server::start(client, flags.settings()).await) => started,
        () = signals.next() => {
            shard.stop().await;
            return Ok(());
        }
    };
    let listening = started.and_then(|server| {
        let listener = socket.listen(BACKLOG).map_err(|error| port_problem(address, &error))?;
        Ok((server, listener))
    });
    let (mut server, listener) = match listening {
        Ok(ready) => ready,
        Err(error) => return Err(shard.explain(error).await),
    };
    info!("Ready on http://{}", listener.local_addr().unwrap_or(address));

    let (close, closed) = oneshot::channel::<()>();
    let mut serving = tokio::spawn(server.serve(listener, async { drop(closed.await) }));
    let mut close = Some(close);
    let patience = Duration::from_secs(flags.graceful_termination_timeout.into());
    let shut_down = async {
        signals.next().await;
        info!("Shutting down once the open requests are answered; a second signal ends them at once");
        close.take();
        tokio::select! {
            _ = &mut serving => {}
            () = signals.next() => {}
            () = sleep(patience) => warn!("Requests are still open after --graceful-termination-timeout"),
        }
    };
    let lost = tokio::select! {
        () = shut_down => None,
        lost = &mut server.engine => Some(lost.map_or_else(|panic| panic.to_string(), |status| status.to_string())),
    };
    let Some(symptom) = lost else {
        shard.stop().await;
        return Ok(());
    };
    drop(close);
    let _ = timeout(ERROR_DELIVERY, serving).await;
    Err(shard.explain(StartError::ShardLost(symptom)).await)
}

fn host(name: &str) -> IpAddr {
    // `localhost` is a wish for privacy. Any other name is most likely the `HOSTNAME` that a container sets.
    name.parse().unwrap_or_else(|_| {
        let address = if name == "localhost" { Ipv4Addr::LOCALHOST } else { Ipv4Addr::UNSPECIFIED };
        info!("The hostname {name:?} is no IP address; listening on {address}");
        address.into()
    })
}

fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

fn port_problem(address: SocketAddr, error: &io::Error) -> Problem {
    match error.kind() {
        io::ErrorKind::AddrInUse => Problem::new(
            format!("Port {} is already in use", address.port()),
            "Stop what listens there, or choose another with --port",
        ),
        _ => Problem::new(format!("Cannot listen on {address}: {error}"), "Choose another --hostname or --port"),
    }
}
