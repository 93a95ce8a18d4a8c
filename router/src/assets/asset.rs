//! An adapter or an image that a request needs on the shards, with all that it takes to load it again.

use std::sync::{Arc, OnceLock};

use tonic::Status;

use super::cache::Pin;
use crate::shards::{Ranks, limited};
use crate::telemetry::metrics;
use crate::types::proto::{EncodeImageRequest, LoadAdapterRequest};
use crate::types::{Digest, Error, Invalid, proto};

pub enum Content {
    Adapter(LoadAdapterRequest),
    /// With the adapter that changes how it is seen.
    Image(proto::Image, Option<Arc<Resident>>),
}

pub struct Resident {
    pub pin: Pin,
    content: Content,
    /// What it was when the request began.
    digest: OnceLock<Digest>,
}

impl Resident {
    pub fn new(pin: Pin, content: Content) -> Arc<Self> {
        Arc::new(Self { pin, content, digest: OnceLock::new() })
    }

    /// Loads it unless the shards that are up have it. Once begun, that runs to its end even if the request leaves.
    pub async fn load(self: &Arc<Self>) -> Result<Digest, Error> {
        let residency = &self.pin.residency;
        if let Some(digest) = residency.link.epoch().and_then(|epoch| self.pin.slot.digest(epoch)) {
            return self.unchanged(digest);
        }
        let this = self.clone();
        limited(&residency.loaders, async move {
            let this = &this;
            this.pin.residency.link.call(|ranks| async move { this.load_on(&ranks).await }).await?
        })
        .await
    }

    /// The outer error is the shards'.
    pub async fn load_on(&self, ranks: &Ranks) -> Result<Result<Digest, Error>, Status> {
        if let Content::Image(_, Some(adapter)) = &self.content
            && let Err(error) = adapter.send(ranks).await?
        {
            return Ok(Err(error));
        }
        Ok(self.send(ranks).await?.and_then(|digest| self.unchanged(digest)))
    }

    fn unchanged(&self, digest: Digest) -> Result<Digest, Error> {
        match *self.digest.get_or_init(|| digest) == digest {
            true => Ok(digest),
            false => Err(Error::Generation("the adapter's files changed before the shard was restarted".into())),
        }
    }

    async fn send(&self, ranks: &Ranks) -> Result<Result<Digest, Error>, Status> {
        let slot = &self.pin.slot;
        let _alone = slot.loading.lock().await;
        if let Some(digest) = slot.digest(ranks.epoch) {
            return Ok(Ok(digest));
        }
        let answers = match &self.content {
            Content::Adapter(request) => {
                metrics::adapter_loaded();
                ranks.each(|mut client| async move { client.load_adapter(request.clone()).await }).await?
            }
            Content::Image(image, adapter) => {
                metrics::image_encoded();
                let (id, adapter) = (self.pin.id, adapter.as_ref().map(|adapter| adapter.pin.id));
                let request = &|| EncodeImageRequest { id, image: Some(image.clone()), adapter };
                ranks.each(|mut client| async move { client.encode_image(request()).await }).await?
            }
        };
        Ok(match (answers.iter().find_map(|answer| answer.problem.as_ref()), &self.content) {
            (Some(problem), Content::Adapter(_)) => Err(Error::Generation(problem.to_string())),
            (Some(problem), Content::Image(..)) => Err(Invalid::Refused(problem.to_string()).into()),
            (None, _) => Ok(slot.fill(ranks.epoch, blake3::hash(&answers[0].digest).into())),
        })
    }
}
