"""Deals layers into cache groups, so that layers with a sliding window can give old pages back."""

from collections import Counter
from dataclasses import dataclass

from shardline.backends.interface import CacheShape
from shardline.models.spec import ModelSpec


@dataclass(frozen=True)
class CacheGroups:
    shape: CacheShape
    windows: tuple[int | None, ...]  # of each group
    places: tuple[tuple[int, int], ...]  # each layer's group, and its slot in that group's pages

    @staticmethod
    def of(spec: ModelSpec) -> "CacheGroups":
        """All groups are as large as the rarest kind of layer, so that one pool of pages serves them all."""
        slots = min(Counter(layer.window for layer in spec.layers if not layer.cross).values())
        groups: dict[tuple[int | None, int], int] = {}
        seen: Counter[int | None] = Counter()
        places = []
        for index, layer in enumerate(spec.layers):
            if layer.cross:  # its slot is in an image's state, which is in no group
                places.append((0, sum(earlier.cross for earlier in spec.layers[:index])))
                continue
            number, slot = divmod(seen[layer.window], slots)
            places.append((groups.setdefault((layer.window, number), len(groups)), slot))
            seen[layer.window] += 1
        shape = CacheShape(slots, spec.kv_heads, spec.head_size)
        return CacheGroups(shape, tuple(window for window, _ in groups), tuple(places))
