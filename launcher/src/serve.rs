//! A server's life: claim the ports, start the shards, serve, restart the shards when they are lost, and shut down.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use shardline_router::traces::Exporter;
use shardline_router::{Fault, Problem, Server, check};
use tokio::net::UnixListener;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use crate::crew::{Crew, Endings};
use crate::flags::Flags;
use crate::hosts::{Gate, Order};
use crate::port::{self, Port};
use crate::signals::Signals;
use crate::socket_folder::SocketFolder;

/// For open requests to get their error once the shards are given up.
const ERROR_DELIVERY: Duration = Duration::from_secs(2);
/// A restart that takes this many times as long as the first start, and `--step-timeout` more, has failed.
const RESTART_PATIENCE: u32 = 5;

/// Where clients come in.
enum Door {
    Ports { http: Port, metrics: Option<Port> },
    Embedded(SocketFolder),
}

impl Door {
    fn claim(flags: &Flags) -> Result<Self, Problem> {
        if flags.embedded {
            return SocketFolder::new(flags.shard_uds_path.as_deref()).map(Self::Embedded);
        }
        let host = port::host(&flags.hostname);
        // `/metrics` is on the main port anyway.
        let metrics = flags.prometheus_port.filter(|&port| port == 0 || port != flags.port);
        Ok(Self::Ports {
            http: Port::claim(SocketAddr::new(host, flags.port), "--port")?,
            metrics: metrics.map(|port| Port::claim(SocketAddr::new(host, port), "--prometheus-port")).transpose()?,
        })
    }

    /// Serves until `closed`. An embedded server's folder lasts as long as that.
    fn open(
        self,
        server: &Server,
        closed: oneshot::Receiver<()>,
    ) -> Result<(JoinHandle<()>, Option<SocketFolder>), Problem> {
        let closed = async { drop(closed.await) };
        match self {
            Self::Ports { http, metrics } => {
                let ((listener, address), metrics) = (http.open()?, metrics.map(Port::open).transpose()?);
                metrics.iter().for_each(|(_, address)| info!("Metrics also at http://{address}/metrics"));
                info!("Ready on http://{address}");
                Ok((tokio::spawn(server.serve(listener, metrics.map(|(listener, _)| listener), closed)), None))
            }
            Self::Embedded(folder) => {
                let path = folder.path().join("http.sock");
                let listener = UnixListener::bind(&path).map_err(|error| {
                    Problem::new(format!("Cannot listen on {}: {error}", path.display()), "Set TMPDIR to another place")
                })?;
                info!("Ready on unix:{}", path.display());
                Ok((tokio::spawn(server.serve(listener, None, closed)), Some(folder)))
            }
        }
    }
}

pub async fn run(flags: &Flags) -> Result<(), Vec<Problem>> {
    let (mut signals, door) = (Signals::listen(flags.embedded)?, Door::claim(flags)?);
    let exporter = flags.otlp_endpoint.as_ref().map(|endpoint| Exporter::install(endpoint, &flags.otlp_service_name));
    let (exporter, gate) = (exporter.transpose()?, Gate::open(flags).await?);
    let (crew, endings) = Crew::new(flags)?;
    let mut keeper = Keeper { flags, gate, crew, endings };
    let outcome = serve(&mut keeper, door, &mut signals).await;
    let problem = outcome.as_ref().err().and_then(|problems| problems.first().cloned());
    keeper.crew.dismiss(Order::Exit(problem)).await;
    if let Some(exporter) = exporter {
        exporter.close().await;
    }
    outcome
}

async fn serve(keeper: &mut Keeper<'_>, door: Door, signals: &mut Signals) -> Result<(), Vec<Problem>> {
    let (flags, began) = (keeper.flags, Instant::now());
    let mut server = tokio::select! {
        started = keeper.start() => started?,
        () = signals.next() => return Ok(()),
    };
    let patience = RESTART_PATIENCE * began.elapsed() + flags.step_timeout();
    let (close, closed) = oneshot::channel();
    let ((mut serving, _folder), mut close) = (door.open(&server, closed)?, Some(close));
    let shut_down = async {
        signals.next().await;
        info!("Shutting down once the open requests are answered; a second signal ends them at once");
        close.take();
        tokio::select! {
            _ = &mut serving => {}
            () = signals.next() => {}
            () = sleep(flags.shutdown_patience()) => warn!("Requests are still open after --graceful-termination-timeout"),
        }
    };
    let problems = tokio::select! {
        () = shut_down => return Ok(()),
        problems = keeper.keep(&mut server, patience) => problems,
    };
    problems.first().inspect(|problem| server.give_up(problem));
    drop(close);
    let _ = timeout(ERROR_DELIVERY, serving).await;
    Err(problems)
}

/// Keeps shards under the router.
struct Keeper<'a> {
    flags: &'a Flags,
    gate: Option<Gate>,
    crew: Crew<'a>,
    endings: Endings,
}

impl Keeper<'_> {
    async fn start(&mut self) -> Result<Server, Vec<Problem>> {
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
    async fn keep(&mut self, server: &mut Server, patience: Duration) -> Vec<Problem> {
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
