"""Drafts with a 4-bit copy of the model. The copy reads the model's own KV cache, so it needs no prefill."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from shardline.backends.batch import Batch, Limits
from shardline.backends.interface import Forward
from shardline.checkpoint.weights import Weights
from shardline.drafts.interface import DraftedForward
from shardline.lora.module import ModuleAdapter
from shardline.models.interface import Model
from shardline.models.spec import ModelSpec
from shardline.quantization.rounding import rounded


def in_four_bits(spec: ModelSpec, weights: Weights, dtype: torch.dtype) -> Weights:
    """The language model's tensors. Even the head is rounded, since its errors cost only some accepted drafts."""
    modules = spec.modules()
    tensors = {name: tensor for name, tensor in weights.tensors.items() if name.rpartition(".")[0] in modules}
    for name, module in modules.items():
        if len(module.shape) == 2 and module.precision != "full" and (own := tensors.get(f"{name}.weight")):
            tensors[f"{name}.weight"] = min(own, rounded(own, "int4"), key=lambda tensor: tensor.held_bytes(dtype))
    return replace(weights, tensors=tensors)


class WithQuantizedCopy:
    """The copy's back end must share the target's cache."""

    def __init__(self, target: Model, copy: Model) -> None:
        self.cache, self.limitations = target.cache, target.limitations
        self._models = target, copy

    def adapter(self, modules: Mapping[str, ModuleAdapter]) -> tuple[Any, ...]:
        return tuple(model.adapter(modules) for model in self._models)

    def compile(self, pages: int, limits: Limits) -> DraftedForward:
        target, copy = self._models
        step = target.compile(pages, limits)
        draft = copy.compile(pages, replace(limits, tokens=limits.rows))
        return DraftedForward(_with_adapters(step, 0), _with_adapters(draft, 1))


def _with_adapters(forward: Forward, index: int) -> Forward:
    def run(batch: Batch) -> torch.Tensor:
        if not batch.adapted_rows:
            return forward(batch)
        rows = [row._replace(adapter=row.adapter and row.adapter[index]) for row in batch.rows]
        return forward(replace(batch, rows=rows))

    return run
