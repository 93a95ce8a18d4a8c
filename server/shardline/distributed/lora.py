"""A rank's part of an adapter.

Each change is worked out for the whole module and then cut as the module is, because DoRA's norms span the cut.
"""

from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from shardline.backends.interface import Delta
from shardline.checkpoint.slicing import TensorSlice
from shardline.checkpoint.weights import Weights
from shardline.distributed.shard_plan import ShardPlan
from shardline.lora.change import Base, ModuleAdapter


@dataclass(frozen=True)
class _SlicedAdapter(ModuleAdapter):
    whole: Base  # takes the place of the rank's own base, which is a slice
    cut: TensorSlice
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
    def _uncut(self) -> ModuleAdapter:
        return ModuleAdapter(**_fields(self))


def slice_adapter(change: ModuleAdapter, module: str, share: ShardPlan, whole: Weights) -> ModuleAdapter:
    if (cut := share.cuts.get(module)) is None:
        return change
    stored = module if f"{module}.weight" in whole.tensors else "text.embed"  # only a tied head is absent

    def base(parameter: str) -> Tensor | None:
        name = f"{stored}.{parameter}"
        return whole.read(name) if name in whole.tensors else None

    return _SlicedAdapter(**_fields(change), whole=base, cut=cut, adds_bias=share.adds_bias(cut))


def _take(cut: TensorSlice, values: Tensor) -> Tensor:
    return torch.cat([values.narrow(cut.axis, part.start, len(part)) for part in cut.ranges], cut.axis)


def _fields(change: ModuleAdapter) -> dict[str, Any]:
    return {field.name: getattr(change, field.name) for field in fields(ModuleAdapter)}
