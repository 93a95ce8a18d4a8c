"""What layers keep between steps, and where each layer's part of that lies."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from shardline.backends.interface import NO_STATE, CacheShape, StateShape


@dataclass(frozen=True)
class PagedKV:
    """Keys and values for each token, in the pages of the KV cache."""

    kv_heads: int
    head_size: int
    window: int | None
    latent_size: int | None = None  # as in `CacheShape`

    @property
    def width(self) -> int:
        return self.kv_heads * self.head_size


@dataclass(frozen=True)
class SharedKV:
    """Nothing of its own: the layer reads what the last layer with that cache wrote."""

    source: PagedKV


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


CacheSpec = PagedKV | SharedKV | ImageKVSpec | RecurrentState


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
        """One pool of pages serves all groups. A page is as wide as the kind of layer that needs least in all."""
        counts = Counter(layers)
        paged = [spec for spec in counts if isinstance(spec, PagedKV)]
        if not any(counts):  # an encoder
            return CacheGroups(CacheShape(0, 1, 1), (), (CacheSlot(),) * len(layers))
        page_width = max(min(counts[spec] * spec.width for spec in paged), *(spec.width for spec in paged))
        sizes = {spec: min(counts[spec], page_width // spec.width) for spec in paged}
        groups: dict[tuple[PagedKV, int], int] = {}
        slots: list[CacheSlot] = []
        for index, spec in enumerate(layers):
            earlier = layers[:index].count(spec)
            if isinstance(spec, PagedKV):
                number, slot = divmod(earlier, sizes[spec])
                slots.append(CacheSlot(groups.setdefault((spec, number), len(groups)), slot, sizes[spec]))
            elif isinstance(spec, SharedKV):
                slots.append(slots[max(place for place in range(index) if layers[place] == spec.source)])
            else:
                slots.append(CacheSlot(0, earlier, counts[spec]))
        states = [StateShape(counts[spec], **asdict(spec)) for spec in counts if isinstance(spec, RecurrentState)]
        (state,) = states or [NO_STATE]
        shapes = tuple(CacheShape(sizes[spec], spec.kv_heads, spec.head_size, spec.latent_size) for spec, _ in groups)
        shape = replace(shapes[0], state=state, by_group=shapes if len(set(shapes)) > 1 else ())
        return CacheGroups(shape, tuple(spec.window for spec, _ in groups), tuple(slots))
