"""Loads a model's weights into a back end by canonical name, and so knows where an adapter's changes go."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Generic

import torch
from torch import Tensor

from shardline.backends.interface import AdapterWeights, Backend, Norm, Weight
from shardline.checkpoint.weights import Weights
from shardline.lora.change import ModuleAdapter
from shardline.models.spec import ModelSpec


class Parameters(Generic[Weight]):
    def __init__(self, spec: ModelSpec, weights: Weights, backend: Backend[Weight]) -> None:
        self._spec = spec
        self._weights = weights
        self._backend = backend
        self._linears: dict[str, tuple[Weight, int]] = {}  # with the module's first output
        self._embeddings: dict[str, Weight] = {}
        self._norms: dict[str, Norm] = {}

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self._weights.tensors

    def linear(self, *modules: str) -> Weight:
        """The modules' outputs side by side."""
        weight, column = self._pack(modules), 0
        for module in modules:
            self._linears[module] = weight, column
            column += self._weights.tensors[f"{module}.weight"].shape[0]
        return weight

    def packed(self, module: str) -> Weight:
        """The product that holds the module's outputs."""
        return self._linears[module][0]

    def optional_linear(self, module: str) -> Weight | None:
        return self.linear(module) if self.has(module) else None

    def embedding(self, module: str) -> Weight:
        self._embeddings[module] = self._pack([module])
        return self._embeddings[module]

    def head(self) -> Weight:
        if self.has("text.head"):
            return self.linear("text.head")
        self._linears["text.head"] = self._embeddings["text.embed"], 0
        return self._embeddings["text.embed"]

    def scalar(self, module: str) -> float:
        return float(self._weights.read(f"{module}.weight"))

    def norm(self, module: str) -> Norm:
        self._norms[module] = self._as_norm(self._weights.read(f"{module}.weight"), self._read(module, "bias"))
        return self._norms[module]

    def optional_norm(self, module: str) -> Norm | None:
        return self.norm(module) if self.has(module) else None

    def adapter_weights(self, changes: Mapping[str, ModuleAdapter]) -> AdapterWeights[Weight]:
        dtype, device = self._backend.dtype, self._backend.device
        result: AdapterWeights[Weight] = AdapterWeights()
        for module, change in changes.items():
            base = partial(self._read, module)
            if module in self._linears:
                weight, column = self._linears[module]
                result.linears.setdefault(weight, []).append(change.delta(base, dtype, device, column))
            elif module in self._embeddings:
                result.embeddings[self._embeddings[module]] = change.merged(base)[0].to(device, dtype)
            else:
                result.norms[self._norms[module]] = self._as_norm(*change.merged(base))
        return result

    def _pack(self, modules: Sequence[str]) -> Weight:
        shapes = [self._weights.tensors[f"{module}.weight"].shape for module in modules]
        biases = [self._vector(bias) for module in modules if (bias := self._read(module, "bias")) is not None]
        return self._backend.pack(
            (part for module in modules for part in self._weights.parts(f"{module}.weight")),
            (sum(shape[0] for shape in shapes), shapes[0][1]),
            torch.cat(biases) if biases else None,
        )

    def _read(self, module: str, parameter: str) -> Tensor | None:
        name = f"{module if self.has(module) else 'text.embed'}.{parameter}"  # only a tied head is absent
        return self._weights.read(name) if name in self._weights.tensors else None

    def _as_norm(self, weight: Tensor, bias: Tensor | None) -> Norm:
        spec, bias = self._spec, None if bias is None else self._vector(bias)
        return Norm(self._vector(weight) + spec.norm_offset, bias, spec.norm_eps, spec.norm == "layer")

    def _vector(self, values: Tensor) -> Tensor:
        return values.to(self._backend.device, torch.float32).contiguous()
