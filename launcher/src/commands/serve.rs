//! A server's life: bind the ports, start the shards, serve, restart the shards when they are lost, and shut down.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use shardline_router::http::Server;
use shardline_router::telemetry::Exporter;
use shardline_router::types::Problem;
use tokio::net::UnixListener;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::cli::Flags;
use crate::shards::{Supervisor, VERSION};
use crate::system::{Port, Signals, SocketFolder, port};

/// For open requests to get their error once the shards are given up.
const ERROR_DELIVERY_TIMEOUT: Duration = Duration::from_secs(2);
/// A restart that takes this many times as long as the first start, and `--step-timeout` more, has failed.
const RESTART_TIMEOUT_FACTOR: u32 = 5;

/// The sockets that clients connect to.
enum Listeners {
    Ports { http: Port, metrics: Option<Port> },
    Embedded(SocketFolder),
}

impl Listeners {
    fn bind(flags: &Flags) -> Result<Self, Problem> {
        if flags.embedded {
            return SocketFolder::new(flags.shard_uds_path.as_deref()).map(Self::Embedded);
        }
        let host = port::host(&flags.hostname);
        // `/metrics` is on the main port anyway.
        let metrics = flags.prometheus_port.filter(|&port| port == 0 || port != flags.port);
        Ok(Self::Ports {
            http: Port::bind(SocketAddr::new(host, flags.port), "--port")?,
            metrics: metrics.map(|port| Port::bind(SocketAddr::new(host, port), "--prometheus-port")).transpose()?,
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
                // Programs wait for this line, and read the address from its end.
                info!("Ready on http://{address}");
                // Scripts that were written for TGI wait for this one.
                info!("Connected");
                info!("Shardline {VERSION} has its playground at {}", playground_url(address));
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

/// A browser cannot open the address that stands for all interfaces.
fn playground_url(address: SocketAddr) -> String {
    match address.ip().is_unspecified() {
        true => format!("http://localhost:{}/playground", address.port()),
        false => format!("http://{address}/playground"),
    }
}

pub async fn run(flags: &Flags) -> Result<(), Vec<Problem>> {
    // Before Python starts, whose imports take seconds.
    info!("Starting Shardline {VERSION} with {:?}", flags.model_id.as_deref().unwrap_or_default());
    let (mut signals, listeners) = (Signals::listen(flags.embedded)?, Listeners::bind(flags)?);
    let exporter = flags.otlp_endpoint.as_ref().map(|endpoint| Exporter::install(endpoint, &flags.otlp_service_name));
    let (exporter, mut supervisor) = (exporter.transpose()?, Supervisor::new(flags).await?);
    let outcome = serve(flags, &mut supervisor, listeners, &mut signals).await;
    let problem = outcome.as_ref().err().and_then(|problems| problems.first().cloned());
    supervisor.shut_down(problem).await;
    if let Some(exporter) = exporter {
        exporter.close().await;
    }
    outcome
}

async fn serve(
    flags: &Flags,
    supervisor: &mut Supervisor<'_>,
    listeners: Listeners,
    signals: &mut Signals,
) -> Result<(), Vec<Problem>> {
    let began = Instant::now();
    let mut server = tokio::select! {
        started = supervisor.start() => started?,
        () = signals.next() => return Ok(()),
    };
    let restart_timeout = RESTART_TIMEOUT_FACTOR * began.elapsed() + flags.step_timeout();
    let (close, closed) = oneshot::channel();
    let ((mut serving, _folder), mut close) = (listeners.open(&server, closed)?, Some(close));
    let shut_down = async {
        signals.next().await;
        info!("Shutting down once the open requests are answered; a second signal ends them at once");
        close.take();
        tokio::select! {
            _ = &mut serving => {}
            () = signals.next() => {}
            () = sleep(flags.shutdown_timeout()) => warn!("Requests are still open after --graceful-termination-timeout"),
        }
    };
    let problems = tokio::select! {
        () = shut_down => return Ok(()),
        problems = supervisor.supervise(&mut server, restart_timeout) => problems,
    };
    problems.first().inspect(|problem| server.give_up(problem));
    drop(close);
    let _ = timeout(ERROR_DELIVERY_TIMEOUT, serving).await;
    Err(problems)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_playgrounds_url_can_be_opened() {
        let urls = ["0.0.0.0:3000", "[::]:80", "[::1]:81"].map(|address| playground_url(address.parse().unwrap()));
        assert_eq!(
            urls,
            ["localhost:3000", "localhost:80", "[::1]:81"].map(|host| format!("http://{host}/playground"))
        );
    }
}
