//! The gRPC connection to a shard.

use std::path::PathBuf;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};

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
