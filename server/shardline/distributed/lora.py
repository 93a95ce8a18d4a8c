"""A rank's part of an adapter.

It is worked out for the whole module and then sliced as the module is, because DoRA's norms span all ranks' slices.
"""

from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardline.backends.interface import Delta
from shardline.checkpoint.slicing import TensorSlice
from shardline.checkpoint.weights import Weights
from shardline.distributed.shard_plan import ShardPlan
from shardline.lora.module import Base, ModuleAdapter


@dataclass(frozen=True, kw_only=True)
class _SlicedAdapter(ModuleAdapter):
    whole: Base  # takes the place of the rank's own base, which is a slice
    part: TensorSlice
    adds_bias: bool

    def merged(self, base: Base) -> tuple[Tensor, Tensor | None]:
        """Of the modules that are sliced, only embeddings are merged, and they have no bias."""
        return _take(self.part, self._unsliced.merged(self.whole)[0]), None

    def delta(self, base: Base, dtype: torch.dtype, device: torch.device, column: int = 0) -> Delta:
        whole, part = self._unsliced.delta(self.whole, dtype, torch.device("cpu")), self.part
        down, others = whole.down, [whole.up, whole.keep, whole.shift if self.adds_bias else None]
        # A delta is linear in its inputs and in the linear layer's outputs, so the ranks' parts sum to the whole one.
        if part.axis == 1 or whole.up is None:
            down = _take(part, down)
        if part.axis == 0:
            others = [None if values is None else _take(part, values) for values in others]
        up, keep, shift = (None if values is None else values.to(device) for values in others)
        return Delta(down.to(device), up, keep, shift, column)

    @property
    def _unsliced(self) -> ModuleAdapter:
        return ModuleAdapter(**_fields(self))


def slice_adapter(adapter: ModuleAdapter, module: str, plan: ShardPlan, whole: Weights) -> ModuleAdapter:
    if (part := plan.slices.get(module)) is None:
        return adapter
    return _SlicedAdapter(
        **_fields(adapter), whole=partial(whole.parameter, module), part=part, adds_bias=plan.adds_bias(part)
    )


def _take(part: TensorSlice, values: Tensor) -> Tensor:
    return torch.cat([values.narrow(part.axis, run.start, len(run)) for run in part.ranges], part.axis)


def _fields(adapter: ModuleAdapter) -> dict[str, Any]:
    return {field.name: getattr(adapter, field.name) for field in fields(ModuleAdapter)}
