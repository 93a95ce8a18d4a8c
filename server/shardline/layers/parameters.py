"""Loads a model's weights into a back end by canonical name, and so knows where an adapter's weights go."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Generic, Literal

import torch
from msgspec import Struct
from torch import Tensor

from shardline.backends.interface import AdapterWeights, Backend, Delta, Norm, Weight
from shardline.backends.packing import pack_stored
from shardline.checkpoint.weights import Weights
from shardline.lora.module import ModuleAdapter
from shardline.quantization.stored import Shape


@dataclass(frozen=True)
class ModuleSpec:
    """A module's weight, and perhaps its bias. A matrix is [outputs, inputs]."""

    shape: Shape
    bias: bool = False
    # What --quantize may do to a matrix: anything, no fewer than 8 bits, or nothing.
    precision: Literal["any", "high", "full"] = "any"
    adaptable: bool = True
    stays_packed: bool = True  # if it is stored quantized


class NormSpec(Struct, frozen=True):
    eps: float
    centered: bool = False  # layer norm rather than RMS norm
    offset: float = 0  # added to the stored weights
    bias: bool = True  # of a layer norm

    def module(self, size: int) -> ModuleSpec:
        return ModuleSpec((size,), bias=self.centered and self.bias)


@dataclass(frozen=True)
class Parameters(Generic[Weight]):
    """Takes modules' names within its `scope`. Those of all scopes are kept together, by their whole names."""

    weights: Weights
    backend: Backend[Weight]
    scope: str = "text"
    _linears: dict[str, tuple[Weight, int]] = field(default_factory=dict)  # with the module's first output
    _embeddings: dict[str, Weight] = field(default_factory=dict)
    _norms: dict[str, tuple[Norm, NormSpec]] = field(default_factory=dict)
    _derived: dict[str, Callable[[Delta], Iterable[tuple[Weight, Delta]]]] = field(default_factory=dict)

    def within(self, scope: str) -> "Parameters[Weight]":
        return replace(self, scope=self._name(scope))

    def linear(self, *modules: str) -> Weight:
        """One matrix, with the modules' outputs side by side."""
        names = [self._name(module) for module in modules]
        weight, column = self._pack(names), 0
        for name in names:
            self._linears[name] = weight, column
            column += self.weights.tensors[f"{name}.weight"].shape[0]
        return weight

    def embedding(self, module: str) -> Weight:
        self._embeddings[self._name(module)] = weight = self._pack([self._name(module)])
        return weight

    def head(self) -> Weight:
        """The embedding, if the two are tied."""
        if "text.head.weight" in self.weights.tensors:
            return self.linear("head")
        self._linears["text.head"] = self._embeddings["text.embed"], 0
        return self._embeddings["text.embed"]

    def shape(self, module: str) -> Shape:
        return self.weights.tensors[f"{self._name(module)}.weight"].shape

    def read(self, module: str) -> Tensor:
        """Its weight's plain values, on the CPU."""
        return self.weights.read(f"{self._name(module)}.weight")

    def pack(self, matrix: Tensor) -> Weight:
        """For a matrix that a layer derives from a module. `adapt_with` then says what adapters do to it."""
        return self.backend.pack([matrix], (matrix.shape[0], matrix.shape[1]), None)

    def adapt_with(self, module: str, derive: Callable[[Delta], Iterable[tuple[Weight, Delta]]]) -> None:
        self._derived[self._name(module)] = derive

    def constant(self, module: str) -> Tensor:
        """In float32. No adapter can change it."""
        return self._floats(self.read(module))

    def constant_bias(self, module: str) -> Tensor:
        """Likewise. Zeros, if the module has none."""
        name = self._name(module)
        bias = self.weights.parameter(name, "bias")
        return self._floats(torch.zeros(self.weights.tensors[f"{name}.weight"].shape[0]) if bias is None else bias)

    def norm(self, module: str, spec: NormSpec) -> Norm:
        name = self._name(module)
        norm = self._as_norm(spec, self.weights.read(f"{name}.weight"), self.weights.parameter(name, "bias"))
        self._norms[name] = norm, spec
        return norm

    def plain_norm(self, size: int, eps: float) -> Norm:
        """An RMS norm without weights."""
        return self._as_norm(NormSpec(eps), torch.ones(size), None)

    def adapter_weights(self, modules: Mapping[str, ModuleAdapter]) -> AdapterWeights[Weight]:
        dtype, device = self.backend.dtype, self.backend.device
        result: AdapterWeights[Weight] = AdapterWeights()
        for name, adapter in modules.items():
            base = partial(self.weights.parameter, name)
            if name in self._linears:
                weight, column = self._linears[name]
                result.linears.setdefault(weight, []).append(adapter.delta(base, dtype, device, column))
            elif name in self._derived:
                for weight, delta in self._derived[name](adapter.delta(base, dtype, device)):
                    result.linears.setdefault(weight, []).append(delta)
            elif name in self._embeddings:
                result.embeddings[self._embeddings[name]] = adapter.merged(base)[0].to(device, dtype)
            else:
                norm, spec = self._norms[name]
                result.norms[norm] = self._as_norm(spec, *adapter.merged(base))
        return result

    def _name(self, module: str) -> str:
        return f"{self.scope}.{module}"

    def _pack(self, names: Sequence[str]) -> Weight:
        tensors = [self.weights.tensors[f"{name}.weight"] for name in names]
        biases = [self._floats(bias) for name in names if (bias := self.weights.parameter(name, "bias")) is not None]
        return pack_stored(self.backend, tensors, torch.cat(biases) if biases else None)

    def _as_norm(self, spec: NormSpec, weight: Tensor, bias: Tensor | None) -> Norm:
        bias = None if bias is None else self._floats(bias)
        return Norm(self._floats(weight) + spec.offset, bias, spec.eps, spec.centered)

    def _floats(self, values: Tensor) -> Tensor:
        return values.to(self.backend.device, torch.float32).contiguous()
