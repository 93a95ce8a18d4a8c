//! An adapter or an image that a request needs on the shards, with all that it takes to load it again.

use std::sync::{Arc, OnceLock};

use tonic::Status;

use super::cache::Pin;
use crate::shards::{ShardedClient, with_permit};
use crate::telemetry::metrics;
use crate::types::proto::{EncodeImageRequest, LoadAdapterRequest};
use crate::types::{Digest, Error, ValidationError, proto};

pub enum AssetSource {
    Adapter(LoadAdapterRequest),
    /// With the adapter that changes the vision tower, if any.
    Image(proto::Image, Option<Arc<LoadedAsset>>),
}

pub struct LoadedAsset {
    pub pin: Pin,
    source: AssetSource,
    /// What it was when the request began.
    digest: OnceLock<Digest>,
}

impl LoadedAsset {
    pub fn new(pin: Pin, source: AssetSource) -> Arc<Self> {
        Arc::new(Self { pin, source, digest: OnceLock::new() })
    }

    /// Loads it unless the shards that are up have it. Once begun, that runs to its end even if the request leaves.
    pub async fn load(self: &Arc<Self>) -> Result<Digest, Error> {
        let cache = &self.pin.cache;
        if let Some(digest) = cache.connection.epoch().and_then(|epoch| self.pin.load_state.digest(epoch)) {
            return self.check_digest(digest);
        }
        let this = self.clone();
        with_permit(&cache.loaders, async move {
            let this = &this;
            this.pin.cache.connection.call(|ranks| async move { this.load_on(&ranks).await }).await?
        })
        .await
    }

    /// The outer error is the shards'.
    pub async fn load_on(&self, ranks: &ShardedClient) -> Result<Result<Digest, Error>, Status> {
        if let AssetSource::Image(_, Some(adapter)) = &self.source
            && let Err(error) = adapter.send(ranks).await?
        {
            return Ok(Err(error));
        }
        Ok(self.send(ranks).await?.and_then(|digest| self.check_digest(digest)))
    }

    fn check_digest(&self, digest: Digest) -> Result<Digest, Error> {
        match *self.digest.get_or_init(|| digest) == digest {
            true => Ok(digest),
            false => Err(Error::Generation("the adapter's files changed before the shard was restarted".into())),
        }
    }

    async fn send(&self, ranks: &ShardedClient) -> Result<Result<Digest, Error>, Status> {
        let load_state = &self.pin.load_state;
        let _exclusive = load_state.loading.lock().await;
        if let Some(digest) = load_state.digest(ranks.epoch) {
            return Ok(Ok(digest));
        }
        let responses = match &self.source {
            AssetSource::Adapter(request) => {
                metrics::adapter_loaded();
                ranks.broadcast(|mut client| async move { client.load_adapter(request.clone()).await }).await?
            }
            AssetSource::Image(image, adapter) => {
                metrics::image_encoded();
                let (id, adapter) = (self.pin.id, adapter.as_ref().map(|adapter| adapter.pin.id));
                let request = &|| EncodeImageRequest { id, image: Some(image.clone()), adapter };
                ranks.broadcast(|mut client| async move { client.encode_image(request()).await }).await?
            }
        };
        Ok(match (responses.iter().find_map(|response| response.problem.as_ref()), &self.source) {
            (Some(problem), AssetSource::Adapter(_)) => Err(Error::Generation(problem.to_string())),
            (Some(problem), AssetSource::Image(..)) => Err(ValidationError::Refused(problem.to_string()).into()),
            (None, _) => Ok(load_state.set_loaded(ranks.epoch, blake3::hash(&responses[0].digest).into())),
        })
    }
}
