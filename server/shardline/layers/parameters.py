"""Loads a model's weights into a back end by canonical name, and so knows where an adapter's changes go."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Generic

import torch
from torch import Tensor

from shardline.backends.interface import Adaptation, Backend, Norm, Weight
from shardline.checkpoint.weights import Weights
from shardline.lora.change import Change
from shardline.models.spec import ModelSpec


class Parameters(Generic[Weight]):
    def __init__(self, spec: ModelSpec, weights: Weights, backend: Backend[Weight]) -> None:
        self._spec = spec
        self._weights = weights
        self._backend = backend
        self._products: dict[str, tuple[Weight, int]] = {}  # with the module's first output
        self._tables: dict[str, Weight] = {}
        self._norms: dict[str, Norm] = {}

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self._weights.tensors

    def product(self, *modules: str) -> Weight:
        """The modules' outputs side by side."""
        weight, column = self._pack(modules), 0
        for module in modules:
            self._products[module] = weight, column
            column += self._weights.tensors[f"{module}.weight"].shape[0]
        return weight

    def packed(self, module: str) -> Weight:
        """The product that holds the module's outputs."""
        return self._products[module][0]

    def optional_product(self, module: str) -> Weight | None:
        return self.product(module) if self.has(module) else None

    def table(self, module: str) -> Weight:
        self._tables[module] = self._pack([module])
        return self._tables[module]

    def head(self) -> Weight:
        if self.has("text.head"):
            return self.product("text.head")
        self._products["text.head"] = self._tables["text.embed"], 0
        return self._tables["text.embed"]

    def scalar(self, module: str) -> float:
        return float(self._weights.read(f"{module}.weight"))

    def norm(self, module: str) -> Norm:
        self._norms[module] = self._as_norm(self._weights.read(f"{module}.weight"), self._read(module, "bias"))
        return self._norms[module]

    def optional_norm(self, module: str) -> Norm | None:
        return self.norm(module) if self.has(module) else None

    def adaptation(self, changes: Mapping[str, Change]) -> Adaptation[Weight]:
        dtype, device = self._backend.dtype, self._backend.device
        result: Adaptation[Weight] = Adaptation()
        for module, change in changes.items():
            base = partial(self._read, module)
            if module in self._products:
                weight, column = self._products[module]
                result.products.setdefault(weight, []).append(change.delta(base, dtype, device, column))
            elif module in self._tables:
                result.tables[self._tables[module]] = change.merged(base)[0].to(device, dtype)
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
