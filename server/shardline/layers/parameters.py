"""Loads a model's weights into a back end, by canonical name."""

from typing import Generic

import torch
from torch import Tensor

from shardline.checkpoint.spec import ModelSpec
from shardline.checkpoint.weights import Weights
from shardline.ops.interface import Backend, Norm, Weight


class Parameters(Generic[Weight]):
    def __init__(self, spec: ModelSpec, weights: Weights, backend: Backend[Weight]) -> None:
        self._spec = spec
        self._weights = weights
        self._backend = backend

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self._weights.tensors

    def matrix(self, *modules: str) -> Weight:
        """The modules' outputs side by side, as one product."""
        shapes = [self._weights.tensors[f"{module}.weight"].shape for module in modules]
        biases = [bias for module in modules if (bias := self._bias(module)) is not None]
        return self._backend.pack(
            (self._weights.read(f"{module}.weight") for module in modules),
            (sum(shape[0] for shape in shapes), shapes[0][1]),
            torch.cat(biases) if biases else None,
        )

    def optional_matrix(self, module: str) -> Weight | None:
        return self.matrix(module) if self.has(module) else None

    def norm(self, module: str) -> Norm:
        weight = self._vector(f"{module}.weight") + self._spec.norm_offset
        return Norm(weight, self._bias(module), self._spec.norm_eps, self._spec.norm == "layer")

    def optional_norm(self, module: str) -> Norm | None:
        return self.norm(module) if self.has(module) else None

    def _bias(self, module: str) -> Tensor | None:
        return self._vector(f"{module}.bias") if f"{module}.bias" in self._weights.tensors else None

    def _vector(self, name: str) -> Tensor:
        return self._weights.read(name).to(self._backend.device, torch.float32, copy=True).contiguous()
