//! A request's images and videos: their bytes, their place in its prompt, and their encoding on the shard.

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
use crate::types::proto::{FetchImageRequest, Modality, Span, VideoLimits, Vision};
use crate::types::{Account, Digest, Error, JobImage, MediaKind, MediaUrl, ValidationError, proto};

/// Calls to the shard at once. A fetch mostly waits; a decoded photo takes hundreds of megabytes.
const MAX_FETCHES: usize = 32;
const MAX_DECODES: usize = 2;
/// Apart, so that no image waits for a long video.
const MAX_VIDEO_DECODES: usize = 1;
/// A file is charged to its request only once it has arrived, and a video's is large and slow.
const MAX_VIDEO_FETCHES: usize = 4;
/// One is kept for a restart, and one is on its way to the shard.
const FETCHED_COPIES: usize = 2;

/// An image or a video that the shard has looked at.
pub struct Image {
    kind: MediaKind,
    source: proto::Image,
    pub digest: Digest,
    pub info: proto::ImageInfo,
}

pub struct Images {
    cache: Arc<AssetCache>,
    limits: ImageLimits,
    fetches: Arc<Semaphore>,
    video_fetches: Arc<Semaphore>,
    decodes: Arc<Semaphore>,
    video_decodes: Arc<Semaphore>,
}

impl Images {
    pub fn new(cache: Arc<AssetCache>, limits: ImageLimits) -> Self {
        let [fetches, video_fetches, decodes, video_decodes] =
            [MAX_FETCHES, MAX_VIDEO_FETCHES, MAX_DECODES, MAX_VIDEO_DECODES]
                .map(|permits| Arc::new(Semaphore::new(permits)));
        Self { cache, limits, fetches, video_fetches, decodes, video_decodes }
    }

    pub async fn read(&self, urls: Vec<MediaUrl>) -> Result<Vec<Image>, Error> {
        let ImageLimits { max_count, max_videos, .. } = self.limits;
        for (kind, name, most) in [(MediaKind::Image, "images", max_count), (MediaKind::Video, "videos", max_videos)] {
            let count = urls.iter().filter(|url| url.0 == kind).count();
            if count > most {
                return Err(ValidationError::parameter(name, format!("at most {most} (--max-{name})"), count).into());
            }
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

    async fn read_one(&self, (kind, url): MediaUrl) -> Result<Image, Error> {
        let ImageLimits { max_bytes, max_pixels, allow_private_urls: allow_private, .. } = self.limits;
        let is_video = kind == MediaKind::Video;
        let max_bytes = if is_video { self.limits.max_video_bytes } else { max_bytes };
        let (data, url) = if url.starts_with("data:") {
            (Vec::new(), Some(url))
        } else {
            let request = FetchImageRequest { url, allow_private, max_bytes: max_bytes as u64, is_video };
            let fetch = |mut client: Client, request| async move { client.fetch_image(request).await };
            let permits = if is_video { &self.video_fetches } else { &self.fetches };
            let fetched = self.cache.connection.call_first(permits, request, fetch).await?;
            ValidationError::if_problem(fetched.problem)?;
            Account::current().charge(FETCHED_COPIES * fetched.data.len())?;
            (fetched.data, None)
        };

        let hashed = tokio::task::spawn_blocking(move || {
            let data = url.map_or(Ok(data), |url| decode_data_url(kind, &url))?;
            // A GIF can be either.
            Ok::<_, ValidationError>((blake3::derive_key(kind.name(), &data), data))
        });
        let (digest, data) = hashed.await??;
        if data.len() > max_bytes {
            let rule = format!("at most {max_bytes} bytes (--max-{}-bytes)", kind.name());
            return Err(ValidationError::parameter(kind.name(), rule, data.len()).into());
        }
        let video = VideoLimits { max_frames: self.limits.max_video_frames, max_pixels: self.limits.max_video_pixels };
        let source = proto::Image { data, digest: digest.into(), max_pixels, video: is_video.then_some(video) };
        let inspect = |mut client: Client, image| async move { client.inspect_image(image).await };
        let permits = if is_video { &self.video_decodes } else { &self.decodes };
        let mut info = self.cache.connection.call_first(permits, source.clone(), inspect).await?;
        ValidationError::if_problem(info.problem.take())?;
        Ok(Image { kind, source, digest, info })
    }
}

/// Whatever type it claims: the bytes decide. Line breaks, missing padding and the URL-safe alphabet pass.
fn decode_data_url(kind: MediaKind, url: &str) -> Result<Vec<u8>, ValidationError> {
    let usual = if kind == MediaKind::Image { "image/png" } else { "video/mp4" };
    let invalid =
        |given: String| ValidationError::parameter(kind.name(), format!("a URL like data:{usual};base64,DATA"), given);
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

/// Puts each expansion in the place of its placeholder, and gives the images and videos in the text's order.
pub fn expand(text: &str, images: Vec<Image>, vision: &Vision) -> Result<(String, Vec<Image>), ValidationError> {
    let (mut placed, by_kind) = (Vec::new(), images.into_iter().partition(|image| image.kind == MediaKind::Image));
    for own in <[Vec<Image>; 2]>::from(by_kind) {
        let Some(kind) = own.first().map(|image| image.kind) else { continue };
        let Ok(Modality { markup, placeholder, replaces_markup, .. }) = kind.of(Some(vision)) else { continue };
        let (before, after) = markup.split_once(placeholder).filter(|_| *replaces_markup).unwrap_or_default();
        let place = |(start, _): (usize, &str)| {
            let end = start + placeholder.len();
            let is_marked_up = text[..start].ends_with(before) && text[end..].starts_with(after);
            if is_marked_up { start - before.len()..end + after.len() } else { start..end }
        };
        let places: Vec<_> = text.match_indices(placeholder).map(place).collect();
        if places.len() != own.len() {
            let rule = format!("a prompt with one {placeholder} for each of its {} {}s", own.len(), kind.name());
            return Err(ValidationError::parameter("inputs", rule, places.len()));
        }
        placed.extend(places.into_iter().zip(own));
    }
    placed.sort_by_key(|(place, _)| place.start);
    let (mut expanded, mut taken) = (String::new(), 0);
    for (place, image) in &placed {
        expanded.extend([text.get(taken..place.start).unwrap_or_default(), &image.info.expansion]);
        taken = place.end;
    }
    expanded.push_str(&text[taken..]);
    Ok((expanded, placed.into_iter().map(|(_, image)| image).collect()))
}

/// Finds the positions that each image fills. Its `id` is left for encoding to give.
pub fn place(prompt: &[u32], images: &[Image], vision: &Vision) -> Result<Vec<JobImage>, ValidationError> {
    let filled = (0..).zip(prompt).filter(|(_, token)| vision.token_ids.contains(token));
    let positions: Vec<u32> = filled.map(|(position, _)| position).collect();
    let offsets = |image: &Image| image.info.spans.iter().flat_map(|span| span.start..span.end).collect::<Vec<_>>();
    let mut rest = &positions[..];
    let place = |image: &Image| {
        let offsets = offsets(image);
        let own = rest.split_off(..offsets.len())?;
        let first = *own.first()?;
        let spans = image.info.spans.iter().map(|span| Span { start: first + span.start, end: first + span.end });
        let is_whole = own.iter().zip(offsets).all(|(position, offset)| *position == first + offset);
        is_whole.then(|| JobImage { id: 0, digest: image.digest, spans: spans.collect() })
    };
    let placed: Option<Vec<_>> = images.iter().map(place).collect();
    placed.filter(|_| rest.is_empty()).ok_or_else(|| {
        let expected: usize = images.iter().map(|image| offsets(image).len()).sum();
        let rule = format!("a prompt with just the {expected} image tokens of its images, none typed in or truncated");
        ValidationError::parameter("inputs", rule, positions.len())
    })
}
