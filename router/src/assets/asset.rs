//! An adapter or an image that a request needs on the shards, with all that it takes to load it again.

use std::sync::{Arc, OnceLock};

use tonic::Status;

use super::cache::Pin;
use crate::shards::{ShardedClient, with_permit};
use crate::telemetry::metrics;
use crate::types::proto::{EncodeImageRequest, LoadAdapterRequest};
use crate::types::{Digest, Error, ValidationError, proto};

pub enum AssetSource {
    /// With the digest of its files, once they have been loaded.
    Adapter(Box<LoadAdapterRequest>, Arc<OnceLock<Vec<u8>>>),
    /// With the adapter that changes the vision tower, if any.
    Image(proto::Image, Option<Arc<LoadedAsset>>),
}

pub struct LoadedAsset {
    pub pin: Pin,
    source: AssetSource,
}

impl LoadedAsset {
    pub fn new(pin: Pin, source: AssetSource) -> Arc<Self> {
        Arc::new(Self { pin, source })
    }

    /// Loads it unless the shards that are up have it. Once begun, that runs to its end even if the request leaves.
    pub async fn load(self: &Arc<Self>) -> Result<Digest, Error> {
        let cache = &self.pin.cache;
        if let Some(digest) = cache.connection.epoch().and_then(|epoch| self.pin.load_state.digest(epoch)) {
            return Ok(digest);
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
        self.send(ranks).await
    }

    async fn send(&self, ranks: &ShardedClient) -> Result<Result<Digest, Error>, Status> {
        let load_state = &self.pin.load_state;
        let _exclusive = load_state.loading.lock().await;
        if let Some(digest) = load_state.digest(ranks.epoch) {
            return Ok(Ok(digest));
        }
        let responses = match &self.source {
            AssetSource::Adapter(request, digest) => {
                metrics::adapter_loaded();
                let request =
                    &LoadAdapterRequest { digest: digest.get().cloned().unwrap_or_default(), ..(**request).clone() };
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
            (Some(problem), AssetSource::Adapter(..)) => Err(Error::Generation(problem.to_string())),
            (Some(problem), AssetSource::Image(..)) => Err(ValidationError::Refused(problem.to_string()).into()),
            (None, _) if responses.iter().any(|response| response.digest != responses[0].digest) => {
                Err(Error::Generation("the shards' hosts have different files for the adapter".into()))
            }
            (None, source) => {
                if let AssetSource::Adapter(_, digest) = source {
                    digest.get_or_init(|| responses[0].digest.clone());
                }
                Ok(load_state.set_loaded(ranks.epoch, blake3::hash(&responses[0].digest).into()))
            }
        })
    }
}
