"""From the bytes of an image or a video to its layout in a prompt, and to what the decoder takes."""

import math
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from shardline.backends.interface import Backend
from shardline.errors import Problem, describe
from shardline.lora.patch import Patch
from shardline.multimodal import cross_attention, decoder_inputs, image_decoding, video_decoding
from shardline.multimodal.decoder_inputs import Bidirectional, Unsupported
from shardline.multimodal.expansion import Expanded, Expander, Medium
from shardline.multimodal.image_decoding import DecodingMemory
from shardline.multimodal.placement import EncodedImage
from shardline.multimodal.probe import Behaviour
from shardline.multimodal.tower import VisionTower, language_model_arguments
from shardline.multimodal.video_decoding import Video, VideoLimits
from shardline.proto import shard_pb2 as pb

_Item = TypeVar("_Item")

# Of a square image. Processors scale one of this size down, and one of the least size up.
_LARGEST_SIDE, _LEAST_SIDE = 4096, 32
# A processor's result is kept for the encoding that follows only up to this size. A long video's is larger.
_KEPT_BYTES = 2**27


@dataclass(frozen=True)
class ImageLayout:
    """An image in a prompt."""

    expansion: str  # of the placeholder
    spans: Sequence[range]  # the positions that it fills, counted from the first
    state_values: int  # that its encoding holds


@dataclass(frozen=True)
class Vision:
    """All that a checkpoint needs to take images, before its tower is loaded."""

    config: PreTrainedConfig
    tower: VisionTower
    expander: Expander
    behaviour: Behaviour
    uses_cross_attention: bool
    width: int  # of what the decoder takes for each of an image's tokens


class _LruCache(Generic[_Item]):
    """By the image's digest."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._items: OrderedDict[bytes, _Item] = OrderedDict()
        self._lock = threading.Lock()

    def take(self, digest: bytes) -> _Item | None:
        with self._lock:
            return self._items.pop(digest, None)

    def put(self, digest: bytes, item: _Item) -> _Item:
        with self._lock:
            self._items[digest] = item
            while len(self._items) > self._most:
                self._items.popitem(last=False)
        return item


class ImageEncoder:
    def __init__(
        self, vision: Vision, backend: Backend[Any], kv_heads: range | None = None, refusal: str | None = None
    ) -> None:
        """Loads the tower. `kv_heads` are this rank's. `refusal` says why the loaded decoder can take no image."""
        vision.tower.load(backend)
        self.tower = vision.tower
        self._vision = vision
        self._backend = backend
        self._refusal = refusal
        self._memory = DecodingMemory()
        self._kv_heads = slice(None) if kv_heads is None else slice(kv_heads.start, kv_heads.stop)
        # So that an image is not decoded again to be encoded, nor at all when it comes again.
        self._expanded: _LruCache[Expanded] = _LruCache(4)
        self._layouts: _LruCache[ImageLayout] = _LruCache(256)

    def layout(self, image: pb.Image) -> ImageLayout:
        if self._refusal:
            raise Problem(f"{self._vision.config.model_type} takes no images here: {self._refusal}", "Send text alone")
        if (layout := self._layouts.take(image.digest)) is None:
            expanded = self._process(image)
            if sum(x.nbytes for x in expanded.inputs.values() if isinstance(x, Tensor)) <= _KEPT_BYTES:
                self._expanded.put(image.digest, expanded)
            layout = self._layout_of(expanded)
        return self._layouts.put(image.digest, layout)

    def encode(self, image: pb.Image, patch: Patch | None) -> EncodedImage:
        return self._encode(self._expanded.take(image.digest) or self._process(image), patch)

    def encode_largest(self, max_tokens: int) -> None:
        """Runs the tower on the largest square image that fits a prompt, to measure its memory."""
        side = _LARGEST_SIDE
        while side >= _LEAST_SIDE:
            expanded = self._expand(torch.zeros(3, side, side, dtype=torch.uint8))
            if (tokens := sum(map(len, expanded.spans))) <= max_tokens:
                self._encode(expanded, None)
                return
            side = int(side * min(0.95, math.sqrt(max_tokens / tokens)))

    def _layout_of(self, expanded: Expanded) -> ImageLayout:
        vision, first = self._vision, expanded.spans[0].start
        longest, most = max(map(len, expanded.spans)), vision.behaviour.longest_span
        if vision.behaviour.bidirectional != Bidirectional.NEVER and longest > most:
            raise Problem(f"The image has {longest} tokens that attend to each other, more than {most}", "Shrink it")
        values = sum(map(len, expanded.spans)) * vision.width
        return ImageLayout(
            expanded.expansions[0],
            [range(span.start - first, span.stop - first) for span in expanded.spans],
            cross_attention.state_values(vision.config) if vision.uses_cross_attention else values,
        )

    def _encode(self, expanded: Expanded, patch: Patch | None) -> EncodedImage:
        vision, inputs, spans = self._vision, expanded.inputs, expanded.spans
        if vision.uses_cross_attention:
            keys, values = self.tower.run(cross_attention.keys_and_values, inputs, patch)
            state = self._backend.image_kv(keys[:, :, self._kv_heads], values[:, :, self._kv_heads])
            real_keys = cross_attention.real_keys(vision.config, inputs)
            return EncodedImage(state=state, keys=keys.shape[1], real_keys=real_keys)
        try:
            arguments = self.tower.run(language_model_arguments, inputs, patch)
            decoder_inputs.check_arguments(arguments)
            embeddings, rope = (
                decoder_inputs.embeddings(arguments, spans, self._backend.dtype),
                decoder_inputs.rope_positions(arguments, spans),
            )
            bidirectional = decoder_inputs.bidirectional(arguments, spans)
            # The probe at start-up ran without pixels. A span of one token looks causal whatever the model does.
            if bidirectional not in (vision.behaviour.bidirectional, Bidirectional.NEVER):
                raise Unsupported("its mask depends on the pixels")
            if embeddings.shape[1] != vision.width:
                raise Unsupported("its language model takes more features than config.json says")
            if (rope.tokens.shape[1] if rope else 0) != vision.behaviour.rope_axes:
                raise Unsupported("its positions depend on the pixels")
        except Unsupported as cause:
            raise Problem(f"{vision.config.model_type} cannot take this image: {cause}", "Send text alone") from cause
        except ValueError as error:  # transformers' word for tokens and features of different counts
            raise Problem(
                f"The vision tower refuses what the processor gives it ({describe(error, 200)})",
                "Start the server with the --processor of this model",
            ) from error
        if bidirectional == Bidirectional.NEVER:
            return EncodedImage(embeddings, rope)
        window = getattr(vision.config.get_text_config(), "sliding_window", None)
        return EncodedImage(embeddings, rope, True, decoder_inputs.sees_beyond_windows(arguments, spans, window))

    def _process(self, image: pb.Image) -> Expanded:
        if image.HasField("video"):
            limits = VideoLimits(image.video.max_frames, image.max_pixels, image.video.max_pixels)
            with video_decoding.decoded(image.data, limits, self._vision.expander.sample_frames, self._memory) as video:
                return self._expand(video)
        copies = self._vision.expander.copied_pixel_bytes
        with image_decoding.decoded(image.data, image.max_pixels, self._memory, copies) as picture:
            return self._expand(picture)

    def _expand(self, medium: Medium) -> Expanded:
        try:
            return self._vision.expander.expand([medium])
        except (ArithmeticError, LookupError, RuntimeError, TypeError, Unsupported, ValueError) as error:
            if isinstance(medium, Video):
                count, _, height, width = medium.frames.shape
                what = f"a video of {count} frames of {width} x {height}"
            else:
                what = f"an image of {medium.shape[2]} x {medium.shape[1]}"
            raise Problem(f"The processor refuses {what} ({describe(error, 200)})", "Crop or pad it") from error
