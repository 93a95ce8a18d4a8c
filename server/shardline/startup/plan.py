"""How a checked checkpoint will be served: on what, with how much memory, and what can be adapted in it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardline.backends.batch import PAGE_TOKENS, Limits
from shardline.backends.interface import Backend
from shardline.checkpoint.names import TensorNames
from shardline.checkpoint.source import locate, pinned_revision
from shardline.checkpoint.storage import Storage
from shardline.checkpoint.weights import Weights
from shardline.distributed.shard_plan import ShardPlan
from shardline.hardware.memory import ONLY_RANK, LocalRank, free_memory
from shardline.lora.saved import SavedAdapter, Targets, read_adapter
from shardline.models.interface import CacheNeeds, Model
from shardline.proto import shard_pb2 as pb
from shardline.startup.adapter_text import AdapterTexts

if TYPE_CHECKING:
    from shardline.multimodal.encoder import ImageEncoder

# Generous counts of the float32 buffers that a step holds at once: of the hidden size for each token, and of
# the vocabulary's for each row.
_BUFFERS_PER_TOKEN = 40
_BUFFERS_PER_ROW = 2


@dataclass(frozen=True)
class NativeWeights:
    """What a native decoder is loaded from."""

    shard_plan: ShardPlan
    weights: Weights
    names: TensorNames
    storage: Storage


@dataclass(frozen=True)
class Plan:
    backend: Backend[Any]
    load: Callable[..., Model]  # takes `spare_tokens`, or nothing
    cache: CacheNeeds
    weight_bytes: int
    hidden_size: int
    vocab_size: int
    targets: Targets
    extra_activations: int = 0  # for each token
    rope_axes: tuple[int, ...] = ()
    load_vision: "Callable[[Model], ImageEncoder] | None" = None
    local_rank: LocalRank = ONLY_RANK
    adapter_texts: AdapterTexts | None = None
    native: NativeWeights | None = None
    adapter_copies: int = 1

    @property
    def spare_tokens(self) -> int:
        return (self.targets.vocabulary and self.targets.vocabulary.spare) or 0

    def with_spare_tokens(self, count: int) -> "Plan":
        """With room for so many tokens that adapters add, if the model's vocabulary can be resized at all."""
        if self.targets.vocabulary is None:
            return self
        targets = replace(self.targets, vocabulary=replace(self.targets.vocabulary, spare=count))
        return replace(self, targets=targets, load=partial(self.load, spare_tokens=count))

    def check_adapter(self, asked: pb.AdapterSource, cache: Path | None, headers_only: bool = False) -> pb.AdapterInfo:
        source = locate(asked.path, asked.revision or None, cache)
        info = self.describe_adapter(read_adapter(source, self.targets, headers_only))
        info.source.CopyFrom(pb.AdapterSource(path=asked.path, revision=pinned_revision(source)))
        if self.adapter_texts:
            self.adapter_texts.describe(source, info)
        return info

    def describe_adapter(self, saved: SavedAdapter) -> pb.AdapterInfo:
        size = sum(adapter.values for adapter in saved.modules.values()) * self.backend.dtype.itemsize
        size *= self.adapter_copies
        return pb.AdapterInfo(held_bytes=size, changes_images=bool(saved.tower_modules), vocab_size=saved.vocab_size)

    def read_adapter(self, source: pb.AdapterSource, cache: Path | None) -> SavedAdapter:
        return read_adapter(locate(source.path, source.revision or None, cache), self.targets)

    def buffer_bytes(self, limits: Limits) -> int:
        per_token, per_row = (
            _BUFFERS_PER_TOKEN * self.hidden_size,
            _BUFFERS_PER_ROW * (self.vocab_size + self.spare_tokens),
        )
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
