"""The adapters and images that the router has had loaded, by the ids that it gave them."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardline.errors import Problem
from shardline.models.interface import Model
from shardline.multimodal.placement import EncodedImage, Placement
from shardline.proto import shard_pb2 as pb
from shardline.startup.plan import Plan

if TYPE_CHECKING:
    from shardline.lora.patch import Patch
    from shardline.multimodal.encoder import ImageEncoder

# What the router has planned with.
_KIND = ("held_bytes", "changes_images", "vocab_size")


@dataclass(frozen=True)
class _Adapter:
    text: Any
    tower: "Patch | None"
    vocab_size: int


class Assets:
    """Filled from other threads than the steps'. A running sequence holds on to what it uses."""

    def __init__(self, plan: Plan, model: Model, hub_cache: Path | None) -> None:
        self._plan = plan
        self._model = model
        self._hub_cache = hub_cache
        self._encoder = plan.load_vision(model) if plan.load_vision else None
        self._adapters: dict[int, _Adapter] = {}
        self._images: dict[int, EncodedImage] = {}

    def check_adapter(self, source: pb.AdapterSource) -> pb.AdapterInfo:
        return self._plan.check_adapter(source, self._hub_cache)

    def load_adapter(self, request: pb.LoadAdapterRequest) -> pb.LoadAssetResponse:
        saved = self._plan.read_adapter(request.source, self._hub_cache)
        digest, found, checked = saved.digest(), self._plan.describe_adapter(saved), request.checked
        is_same_kind = all(getattr(found, name) == getattr(checked, name) for name in _KIND)
        if not is_same_kind or request.digest not in (b"", digest):
            raise Problem(
                f"The files of the adapter {request.source.path} have changed since it was registered",
                "Restore them, or load the new ones with `load_inplace`",
            )
        in_tower = saved.tower_modules
        text = self._model.adapter({name: adapter for name, adapter in saved.modules.items() if name not in in_tower})
        tower = self._encoder.tower.patch(in_tower) if in_tower and self._encoder else None
        self._adapters[request.id] = _Adapter(text, tower, saved.vocab_size or self._plan.vocab_size)
        return pb.LoadAssetResponse(digest=digest)

    def inspect_image(self, image: pb.Image) -> pb.ImageInfo:
        layout = self._vision().layout(image)
        size = layout.state_values * self._plan.backend.dtype.itemsize
        spans = [pb.Span(start=span.start, end=span.stop) for span in layout.spans]
        return pb.ImageInfo(expansion=layout.expansion, spans=spans, bytes=size)

    def encode_image(self, request: pb.EncodeImageRequest) -> pb.LoadAssetResponse:
        patch = self._adapters[request.adapter].tower if request.HasField("adapter") else None
        self._images[request.id] = self._vision().encode(request.image, patch)
        return pb.LoadAssetResponse()

    def encode_largest_image(self, max_tokens: int) -> None:
        if self._encoder is not None:
            self._encoder.encode_largest(max_tokens)

    def drop(self, id_: int) -> None:
        """An id whose loading failed is dropped too."""
        self._adapters.pop(id_, None)
        self._images.pop(id_, None)

    def adapter_of(self, start: pb.NewSequence) -> Any:
        return self._adapters[start.adapter].text if start.HasField("adapter") else None

    def vocab_size_of(self, start: pb.NewSequence) -> int:
        return self._adapters[start.adapter].vocab_size if start.HasField("adapter") else self._plan.vocab_size

    def placement_of(self, start: pb.NewSequence) -> Placement | None:
        placed = [(self._images[image.id], [range(s.start, s.end) for s in image.spans]) for image in start.images]
        return Placement(placed, self._plan.rope_axes) if placed else None

    def _vision(self) -> "ImageEncoder":
        if self._encoder is None:
            raise Problem("This model takes no images", "Send text alone")
        return self._encoder
