"""From an image's bytes to its layout in a prompt, and to what the decoder takes."""

import math
import threading
from collections import OrderedDict
from typing import Any, Generic, TypeVar

import torch

from shardline.backends.interface import Backend
from shardline.errors import Problem, describe
from shardline.lora.patch import Patch
from shardline.multimodal.families import ImageLayout, Pixels, VisionFamily
from shardline.multimodal.image_decoding import DecodingMemory, decoded
from shardline.multimodal.placement import EncodedImage
from shardline.multimodal.tower import VisionTower
from shardline.proto import shard_pb2 as pb

_Item = TypeVar("_Item")

# Of a square image. Processors scale one of this size down, and one of the least size up.
_LARGEST_SIDE, _LEAST_SIDE = 4096, 32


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
        self, family: VisionFamily, processor: Any, tower: VisionTower, backend: Backend[Any], kv_heads: range | None
    ) -> None:
        """`kv_heads` are those that this rank attends with."""
        self._kv_heads = slice(None) if kv_heads is None else slice(kv_heads.start, kv_heads.stop)
        self._family = family
        self._processor = processor
        self.tower = tower
        self._backend = backend
        self._memory = DecodingMemory()
        # So that an image is not decoded again to be encoded, nor at all when it comes again.
        self._pixels: _LruCache[Pixels] = _LruCache(4)
        self._layouts: _LruCache[ImageLayout] = _LruCache(256)

    def layout(self, image: pb.Image) -> ImageLayout:
        known = self._layouts.take(image.digest)
        layout = known or self._family.layout(self._pixels.put(image.digest, self._process(image)))
        return self._layouts.put(image.digest, layout)

    def encode(self, image: pb.Image, patch: Patch | None) -> EncodedImage:
        pixels = self._pixels.take(image.digest) or self._process(image)
        layout, encoded = self._family.layout(pixels), self.tower.encode(self._family, pixels, patch)
        if self._family.uses_cross_attention:
            state = self._backend.image_kv(*(half[:, :, self._kv_heads] for half in encoded))
            return EncodedImage(state=state, keys=encoded[0].shape[1], real_keys=layout.real_keys)
        if len(encoded[0]) != layout.tokens:
            raise Problem(
                f"The vision tower gives {len(encoded[0])} embeddings for an image of {layout.tokens} tokens",
                "Start the server with the --processor of this model",
            )
        return EncodedImage(
            embeddings=encoded[0], grid=layout.grid, bidirectional=self._family.bidirectional_tokens > 0
        )

    def encode_largest(self, max_tokens: int) -> None:
        """Runs the tower on the largest square image that fits a prompt, to measure its memory."""
        side = _LARGEST_SIDE
        while side >= _LEAST_SIDE:
            pixels = self._pixels_of(torch.zeros(3, side, side, dtype=torch.uint8))
            if (tokens := self._family.layout(pixels).tokens) <= max_tokens:
                self.tower.encode(self._family, pixels, None)
                return
            side = int(side * min(0.95, math.sqrt(max_tokens / tokens)))

    def _process(self, image: pb.Image) -> Pixels:
        with decoded(image.data, image.max_pixels, self._memory) as picture:
            return self._pixels_of(picture)

    def _pixels_of(self, picture: torch.Tensor) -> Pixels:
        try:
            pixels: Pixels = self._processor(
                images=[[picture]], return_tensors="pt", **self._family.processor_arguments
            )
        except (ArithmeticError, RuntimeError, ValueError) as error:
            raise Problem(
                f"The processor refuses an image of {picture.shape[2]} x {picture.shape[1]} ({describe(error, 200)})",
                "Crop or pad it",
            ) from error
        return pixels
