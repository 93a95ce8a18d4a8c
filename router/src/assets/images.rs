//! A request's images: their bytes, their place in its prompt, and their encoding on the shard.

use std::sync::Arc;

use base64::Engine as _;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use futures_util::future::try_join_all;
use tokio::sync::Semaphore;

use super::adapters::LoadedAdapter;
use super::asset::{AssetSource, LoadedAsset};
use super::cache::AssetCache;
use crate::config::ImageLimits;
use crate::shards::Client;
use crate::types::proto::{FetchImageRequest, Span, Vision};
use crate::types::{Account, Digest, Error, JobImage, ValidationError, proto};

/// Calls to the shard at once. A fetch mostly waits; a decoded photo takes hundreds of megabytes.
const MAX_FETCHES: usize = 32;
const MAX_DECODES: usize = 2;
/// One is kept for a restart, and one is on its way to the shard.
const FETCHED_COPIES: usize = 2;

/// An image that the shard has looked at.
pub struct Image {
    source: proto::Image,
    pub digest: Digest,
    pub info: proto::ImageInfo,
}

pub struct Images {
    cache: Arc<AssetCache>,
    limits: ImageLimits,
    fetches: Arc<Semaphore>,
    decodes: Arc<Semaphore>,
}

impl Images {
    pub fn new(cache: Arc<AssetCache>, limits: ImageLimits) -> Self {
        Self { cache, limits, fetches: Semaphore::new(MAX_FETCHES).into(), decodes: Semaphore::new(MAX_DECODES).into() }
    }

    pub async fn read(&self, urls: Vec<String>) -> Result<Vec<Image>, Error> {
        if urls.len() > self.limits.max_count {
            let rule = format!("at most {} (--max-images)", self.limits.max_count);
            return Err(ValidationError::parameter("images", rule, urls.len()).into());
        }
        try_join_all(urls.into_iter().map(|url| self.read_one(url))).await
    }

    /// Has the shard encode those that it does not hold yet.
    pub async fn encode(
        &self,
        images: Vec<Image>,
        adapter: Option<&LoadedAdapter>,
    ) -> Result<Vec<Arc<LoadedAsset>>, Error> {
        let adapter = adapter.filter(|adapter| adapter.changes_images);
        let cache_salt = adapter.map_or([0; 32], |adapter| adapter.digest);
        let key = |image: &Image| (blake3::keyed_hash(&cache_salt, &image.digest).into(), image.info.bytes);
        let pins = self.cache.pin(&images.iter().map(key).collect::<Vec<_>>()).await;
        let content = |image: Image| AssetSource::Image(image.source, adapter.map(|adapter| adapter.asset.clone()));
        let assets: Vec<_> =
            images.into_iter().zip(pins).map(|(image, pin)| LoadedAsset::new(pin, content(image))).collect();
        for asset in &assets {
            asset.load().await?;
        }
        Ok(assets)
    }

    async fn read_one(&self, url: String) -> Result<Image, Error> {
        let ImageLimits { max_bytes, max_pixels, allow_private_urls: allow_private, .. } = self.limits;
        let (data, url) = if url.starts_with("data:") {
            (Vec::new(), Some(url))
        } else {
            let request = FetchImageRequest { url, allow_private, max_bytes: max_bytes as u64 };
            let fetch = |mut client: Client, request| async move { client.fetch_image(request).await };
            let fetched = self.cache.connection.call_first(&self.fetches, request, fetch).await?;
            ValidationError::if_problem(fetched.problem)?;
            Account::current().charge(FETCHED_COPIES * fetched.data.len())?;
            (fetched.data, None)
        };

        let hashed = tokio::task::spawn_blocking(move || {
            let data = url.map_or(Ok(data), |url| decode_data_url(&url))?;
            Ok::<_, ValidationError>((Digest::from(blake3::hash(&data)), data))
        });
        let (digest, data) = hashed.await??;
        if data.len() > max_bytes {
            let rule = format!("at most {max_bytes} bytes (--max-image-bytes)");
            return Err(ValidationError::parameter("image", rule, data.len()).into());
        }
        let source = proto::Image { data, digest: digest.into(), max_pixels };
        let inspect = |mut client: Client, image| async move { client.inspect_image(image).await };
        let mut info = self.cache.connection.call_first(&self.decodes, source.clone(), inspect).await?;
        ValidationError::if_problem(info.problem.take())?;
        Ok(Image { source, digest, info })
    }
}

/// Whatever type it claims: the bytes decide. Line breaks, missing padding and the URL-safe alphabet pass.
fn decode_data_url(url: &str) -> Result<Vec<u8>, ValidationError> {
    let invalid = |given: String| ValidationError::parameter("image", "a URL like data:image/png;base64,DATA", given);
    let (_, text) = url.split_once(";base64,").ok_or_else(|| invalid("one without `;base64,`".into()))?;
    let standard = |byte| match byte {
        b'-' => b'+',
        b'_' => b'/',
        byte => byte,
    };
    let text: Vec<u8> = text.bytes().filter(|byte| !byte.is_ascii_whitespace()).map(standard).collect();
    let config = GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
    GeneralPurpose::new(&base64::alphabet::STANDARD, config).decode(text).map_err(|error| invalid(error.to_string()))
}

/// Puts each image's expansion in the place of its placeholder.
pub fn expand(text: &str, images: &[Image], vision: &Vision) -> Result<String, ValidationError> {
    let between: Vec<&str> = text.split(&vision.placeholder).collect();
    if between.len() != images.len() + 1 {
        let rule = format!("a prompt with one {} for each of its {} images", vision.placeholder, images.len());
        return Err(ValidationError::parameter("inputs", rule, between.len() - 1));
    }
    let expansions = images.iter().map(|image| image.info.expansion.as_str()).chain([""]);
    Ok(between.into_iter().zip(expansions).flat_map(<[&str; 2]>::from).collect())
}

/// Finds the positions that each image fills. Its `id` is left for encoding to give.
pub fn place(prompt: &[u32], images: &[Image], vision: &Vision) -> Result<Vec<JobImage>, ValidationError> {
    let positions = (0..).zip(prompt).filter(|(_, token)| **token == vision.token_id).map(|(position, _)| position);
    let positions: Vec<u32> = positions.collect();
    let expected: usize = images.iter().map(|image| image.info.tokens as usize).sum();
    if positions.len() != expected {
        let rule = format!("a prompt with just the {expected} image tokens of its images, none typed in or truncated");
        return Err(ValidationError::parameter("inputs", rule, positions.len()));
    }
    let mut rest = &positions[..];
    let place = |image: &Image| {
        let own = rest.split_off(..image.info.tokens as usize).unwrap_or_default();
        let spans = own.chunk_by(|a, b| a + 1 == *b).map(|run| Span { start: run[0], end: run[0] + run.len() as u32 });
        JobImage { id: 0, digest: image.digest, spans: spans.collect() }
    };
    Ok(images.iter().map(place).collect())
}
