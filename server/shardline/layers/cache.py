"""What layers keep between steps, and where each layer's part of that lies."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

from shardline.backends.interface import NO_STATE, CacheShape, StateShape


@dataclass(frozen=True)
class PagedKV:
    """Keys and values for each token, in the pages of the KV cache."""

    kv_heads: int
    head_size: int
    window: int | None
    latent_size: int | None = None  # as in `CacheShape`


@dataclass(frozen=True)
class ImageKVSpec:
    """Keys and values for each image, which the vision tower makes."""

    kv_heads: range  # those of the whole model's that this rank attends with


@dataclass(frozen=True)
class RecurrentState:
    """A state of fixed size for each sequence, in a state slot. The fields are as in `StateShape`."""

    channels: int
    taps: int
    heads: int = 0
    key_size: int = 0
    value_size: int = 0


CacheSpec = PagedKV | ImageKVSpec | RecurrentState


class CacheSlot(NamedTuple):
    """A layer's place among the `slots` layers whose caches lie together."""

    group: int = 0  # of pages; 0 for a cache that is not paged
    slot: int = 0
    slots: int = 0


@dataclass(frozen=True)
class CacheGroups:
    """Layers are dealt into groups, so that those with a sliding window can give old pages back."""

    shape: CacheShape
    windows: tuple[int | None, ...]  # of each group
    slots: tuple[CacheSlot, ...]  # of each layer

    @staticmethod
    def of(layers: Sequence[CacheSpec | None]) -> "CacheGroups":
        """All groups have as many layers as the rarest kind has, so that one pool of pages serves them all."""
        counts = Counter(layers)
        paged = [spec for spec in counts if isinstance(spec, PagedKV)]
        group_size = min(counts[spec] for spec in paged)
        groups: dict[tuple[PagedKV, int], int] = {}
        slots = []
        for index, spec in enumerate(layers):
            earlier = layers[:index].count(spec)
            if isinstance(spec, PagedKV):
                number, slot = divmod(earlier, group_size)
                slots.append(CacheSlot(groups.setdefault((spec, number), len(groups)), slot, group_size))
            else:
                slots.append(CacheSlot(0, earlier, counts[spec]))
        states = [StateShape(counts[spec], **asdict(spec)) for spec in counts if isinstance(spec, RecurrentState)]
        (state,) = states or [NO_STATE]
        (shape,) = {CacheShape(group_size, spec.kv_heads, spec.head_size, spec.latent_size, state) for spec in paged}
        return CacheGroups(shape, tuple(spec.window for spec, _ in groups), tuple(slots))
