//! gRPC clients for the shards of one start.

use std::io;
use std::sync::Arc;

use futures_util::future::try_join_all;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::transport::{Channel, Endpoint};
use tonic::{Response, Status};

use crate::types::Problem;
use crate::types::proto::shard_client::ShardClient;

pub type Client = ShardClient<Channel>;

/// Why shards did not start, or did not go on.
#[derive(Clone)]
pub enum ShardError {
    /// Never empty; the most basic one comes first.
    Problems(Vec<Problem>),
    /// What the router saw of it. The launcher finds out why.
    Lost(String),
}

impl From<Problem> for ShardError {
    fn from(problem: Problem) -> Self {
        Self::Problems(vec![problem])
    }
}

impl From<Status> for ShardError {
    fn from(status: Status) -> Self {
        Self::Lost(status.to_string())
    }
}

/// A client on the one connection that a shard ever gets.
pub async fn connect(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Result<Client, ShardError> {
    let mut stream = Some(TokioIo::new(stream));
    let connector =
        tower::service_fn(move |_| std::future::ready(stream.take().ok_or(io::Error::from(io::ErrorKind::BrokenPipe))));
    // The URI is required, and not used.
    let channel = Endpoint::from_static("http://shard").connect_with_connector(connector).await;
    let channel = channel.map_err(|error| ShardError::Lost(error.to_string()))?;
    Ok(ShardClient::new(channel).max_decoding_message_size(usize::MAX))
}

/// The shards of one start, by rank. There is at least one.
#[derive(Clone)]
pub struct ShardedClient {
    pub clients: Arc<[Client]>,
    /// Counts the restarts before.
    pub epoch: u64,
}

impl ShardedClient {
    pub async fn broadcast<T, F>(&self, call: impl FnMut(Client) -> F) -> Result<Vec<T>, Status>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let responses = try_join_all(self.clients.iter().cloned().map(call)).await?;
        Ok(responses.into_iter().map(Response::into_inner).collect())
    }
}
