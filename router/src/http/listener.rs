//! Accepts connections, and sees to it that no client can hold one without making progress.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::time::Instant;
use tower::ServiceExt;
use tracing::warn;

use super::connections::{Connection, Connections};
use super::drain::Drain;

/// After a failure to accept, most likely for want of file descriptors.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(500);
/// Of a connection's buffers, and so of a request's headers.
const MAX_BUFFER_BYTES: usize = 64 << 10;

pub trait Listener: Send + Sync + 'static {
    type Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static;

    /// The connection is to break if what is written to it stays unread for `client_timeout`.
    fn next(&self, client_timeout: Duration) -> impl Future<Output = io::Result<Self::Stream>> + Send;
}

impl Listener for TcpListener {
    type Stream = TcpStream;

    async fn next(&self, client_timeout: Duration) -> io::Result<TcpStream> {
        let (stream, _) = self.accept().await?;
        // A token is a few bytes, and must not wait for the next one.
        let _ = stream.set_nodelay(true);
        let _ = SockRef::from(&stream).set_tcp_user_timeout(Some(client_timeout));
        Ok(stream)
    }
}

/// Its one client is the program that started the server.
impl Listener for UnixListener {
    type Stream = UnixStream;

    async fn next(&self, _: Duration) -> io::Result<UnixStream> {
        Ok(self.accept().await?.0)
    }
}

/// Until `shutdown`, and then until the open requests are answered.
pub async fn serve(
    routes: Router,
    listener: impl Listener,
    client_timeout: Duration,
    max_connections: usize,
    shutdown: impl Future<Output = ()>,
) {
    let (open, mut shutdown) = (GracefulShutdown::new(), std::pin::pin!(shutdown));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(client_timeout).max_buf_size(MAX_BUFFER_BYTES);
    let connections = Connections::new(max_connections);
    for id in 0.. {
        let accept = async { io::Result::Ok((listener.next(client_timeout).await?, connections.admit(id).await)) };
        tokio::select! {
            () = &mut shutdown => break,
            accepted = accept => match accepted {
                Ok((stream, connection)) => {
                    let (routes, watched) = (routes.clone(), connection.clone());
                    let service =
                        service_fn(move |request| answer(routes.clone(), watched.clone(), request, client_timeout));
                    let serving = open.watch(http.serve_connection(TokioIo::new(stream), service));
                    tokio::spawn(async move {
                        tokio::select! {
                            _ = serving => {}
                            () = connection.displaced() => {}
                        }
                    });
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    warn!("Cannot accept a connection: {error}");
                    tokio::time::sleep(ACCEPT_BACKOFF).await;
                }
            }
        }
    }
    drop(listener);
    open.shutdown().await;
}

async fn answer(
    routes: Router,
    connection: Arc<Connection>,
    request: Request<Incoming>,
    client_timeout: Duration,
) -> Result<Response<Body>, Infallible> {
    let (request, drain) = Drain::new(request, Instant::now() + client_timeout);
    let mut response = routes.oneshot(request.map(|body| connection.watch_request(body))).await?;
    drain.finish(&mut response).await;
    Ok(response.map(|body| connection.watch_response(body)))
}
