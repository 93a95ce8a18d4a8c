"""A rank's part of an adapter.

Each change is worked out for the whole module and then cut as the module is, because DoRA's norms span the cut.
"""

from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from shardline.backends.interface import Delta
from shardline.checkpoint.slicing import Cut
from shardline.checkpoint.weights import Weights
from shardline.distributed.shard_plan import Share
from shardline.lora.change import Base, Change


@dataclass(frozen=True)
class _CutChange(Change):
    whole: Base  # takes the place of the rank's own base, which is a slice
    cut: Cut
    adds_bias: bool

    def merged(self, base: Base) -> tuple[Tensor, Tensor | None]:
        """Of the modules that are cut, only the embedding is merged, and it has no bias."""
        return _take(self.cut, self._uncut.merged(self.whole)[0]), None

    def delta(self, base: Base, dtype: torch.dtype, device: torch.device, column: int = 0) -> Delta:
        whole, cut = self._uncut.delta(self.whole, dtype, torch.device("cpu")), self.cut
        down, others = whole.down, [whole.up, whole.keep, whole.shift if self.adds_bias else None]
        # A delta is linear in its inputs and in the product's outputs, so the ranks' parts sum to the whole one.
        if cut.axis == 1 or whole.up is None:
            down = _take(cut, down)
        if cut.axis == 0:
            others = [None if values is None else _take(cut, values) for values in others]
        up, keep, shift = (None if values is None else values.to(device) for values in others)
        return Delta(down.to(device), up, keep, shift, column)

    @property
    def _uncut(self) -> Change:
        return Change(**_fields(self))


def cut_change(change: Change, module: str, share: Share, whole: Weights) -> Change:
    if (cut := share.cuts.get(module)) is None:
        return change
    stored = module if f"{module}.weight" in whole.tensors else "text.embed"  # only a tied head is absent

    def base(parameter: str) -> Tensor | None:
        name = f"{stored}.{parameter}"
        return whole.read(name) if name in whole.tensors else None

    return _CutChange(**_fields(change), whole=base, cut=cut, adds_bias=share.adds_bias(cut))


def _take(cut: Cut, values: Tensor) -> Tensor:
    return torch.cat([values.narrow(cut.axis, part.start, len(part)) for part in cut.ranges], cut.axis)


def _fields(change: Change) -> dict[str, Any]:
    return {field.name: getattr(change, field.name) for field in fields(Change)}
