//! The gRPC connection to a shard.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tokio::sync::Semaphore;
use tonic::transport::{Channel, Endpoint};

use crate::error::Error;
use crate::proto::shard_client::ShardClient;

pub type Client = ShardClient<Channel>;

/// Waits until the shard listens on `socket`. The caller watches for the shard's exit.
pub async fn connect(socket: PathBuf) -> Client {
    let connector = tower::service_fn(move |_| {
        let socket = socket.clone();
        async move { UnixStream::connect(socket).await.map(TokioIo::new) }
    });
    loop {
        // The URI is required, and not used.
        match Endpoint::from_static("http://shard").connect_with_connector(connector.clone()).await {
            Ok(channel) => return ShardClient::new(channel).max_decoding_message_size(usize::MAX),
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}

/// Makes a call under one of `permits`. The shard goes on with a call whose request has left, so this does too.
pub(crate) async fn limited<T: Send + 'static>(
    permits: &Arc<Semaphore>,
    call: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Error> {
    let permit = permits.clone().acquire_owned().await;
    let task = tokio::spawn(async move {
        let _busy = permit;
        call.await
    });
    task.await?
}
