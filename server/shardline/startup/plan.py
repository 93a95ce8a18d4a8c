"""How a checked checkpoint will be served: on what, with how much memory, and what can be adapted in it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardline.backends.batch import PAGE_TOKENS, Limits
from shardline.backends.interface import Backend
from shardline.checkpoint.source import locate
from shardline.hardware.memory import ONLY_RANK, LocalRank, free_memory
from shardline.lora.saved import SavedAdapter, Targets, read_adapter
from shardline.models.interface import CacheNeeds, Model
from shardline.proto import shard_pb2 as pb

if TYPE_CHECKING:
    from shardline.multimodal.encoder import ImageEncoder

# Generous counts of the float32 buffers that a step holds at once: of the hidden size for each token, and of
# the vocabulary's for each row.
_BUFFERS_PER_TOKEN = 40
_BUFFERS_PER_ROW = 2


@dataclass(frozen=True)
class Plan:
    backend: Backend[Any]
    load: Callable[[], Model]
    cache: CacheNeeds
    weight_bytes: int
    hidden_size: int
    vocab_size: int
    targets: Targets
    extra_activations: int = 0  # for each token
    rope_axes: tuple[int, ...] = ()
    load_vision: "Callable[[], ImageEncoder] | None" = None
    local_rank: LocalRank = ONLY_RANK

    def check_adapter(self, source: pb.AdapterSource, cache: Path | None, headers_only: bool = False) -> pb.AdapterInfo:
        return self.describe_adapter(self.read_adapter(source, cache, headers_only))

    def describe_adapter(self, saved: SavedAdapter) -> pb.AdapterInfo:
        size = sum(adapter.values for adapter in saved.modules.values()) * self.backend.dtype.itemsize
        return pb.AdapterInfo(bytes=size, changes_images=bool(saved.tower_modules))

    def read_adapter(self, source: pb.AdapterSource, cache: Path | None, headers_only: bool = False) -> SavedAdapter:
        return read_adapter(locate(source.path, source.revision or None, cache), self.targets, headers_only)

    def buffer_bytes(self, limits: Limits) -> int:
        per_token, per_row = _BUFFERS_PER_TOKEN * self.hidden_size, _BUFFERS_PER_ROW * self.vocab_size
        # The last layer has buffers of its own, for the rows with logits.
        extra = (limits.tokens + limits.rows) * self.extra_activations
        return 4 * (limits.tokens * per_token + limits.rows * per_row + extra)

    def cache_layout(self, cache: CacheNeeds, limits: Limits, unloaded_bytes: int = 0) -> pb.CacheLayout:
        free = free_memory(self.backend.device, self.local_rank)
        return pb.CacheLayout(
            page_tokens=PAGE_TOKENS,
            page_bytes=cache.page_bytes,
            groups=[pb.CacheGroup(window=window) for window in cache.windows],
            spare_bytes=max(0, free - unloaded_bytes - self.buffer_bytes(limits)),
            state_bytes=cache.state_bytes,
            state_token_bytes=cache.state_token_bytes,
        )
