"""Gemma 4's per-layer embeddings: a narrow second embedding of each token for each layer, added after that layer."""

from typing import Generic

from msgspec import Struct

from shardline.backends.interface import Activation, Ops, Value, Weight
from shardline.layers.parameters import ModuleSpec, NormSpec, Parameters


class PerLayerEmbeddingSpec(Struct, frozen=True):
    """Ranks split the table by tokens, as they do the main one. Each holds the rest whole."""

    size: int  # for one layer
    activation: Activation
    norm: NormSpec

    def modules(self, vocab_size: int, hidden_size: int, layers: int) -> dict[str, ModuleSpec]:
        own = {
            "gate": ModuleSpec((self.size, hidden_size), precision="high"),
            "out": ModuleSpec((hidden_size, self.size), precision="high"),
            "out_norm": self.norm.module(hidden_size),
        }
        return {
            "per_layer.embed": ModuleSpec((vocab_size, layers * self.size), precision="high"),
            "per_layer.project": ModuleSpec((layers * self.size, hidden_size), precision="high"),
            "per_layer.norm": self.norm.module(self.size),
        } | {f"layers.{index}.per_layer.{name}": module for index in range(layers) for name, module in own.items()}


class PerLayerEmbedding(Generic[Weight]):
    def __init__(self, spec: PerLayerEmbeddingSpec, parameters: Parameters[Weight], layers: int) -> None:
        self.table, self.scale = parameters.embedding("per_layer.embed"), spec.size**0.5
        self.width, self._hidden_size = parameters.shape("per_layer.project")
        self._spec = spec
        self._project = parameters.linear("per_layer.project")
        self._norm = parameters.norm("per_layer.norm", spec.norm)
        scopes = (parameters.within(f"layers.{index}.per_layer") for index in range(layers))
        self._layers = [(own.linear("gate"), own.linear("out"), own.norm("out_norm", spec.norm)) for own in scopes]

    def inputs(self, ops: Ops[Value, Weight], looked_up: Value, x: Value) -> Value:
        """All layers', side by side: from the table's rows, and from the model's input `x`, images included."""
        projected = ops.norm(ops.scale(ops.linear(x, self._project), self._hidden_size**-0.5), self._norm)
        return ops.scale(ops.add(projected, looked_up), 0.5**0.5)

    def add(self, ops: Ops[Value, Weight], layer: int, inputs: Value, x: Value) -> Value:
        """To that layer's result `x`, which also gates it."""
        (gate, out, norm), size = self._layers[layer], self._spec.size
        own = ops.columns([(inputs, range(layer * size, (layer + 1) * size))])
        both = ops.columns([(ops.linear(x, gate), range(size)), (own, range(size))])
        return ops.add(x, ops.norm(ops.linear(ops.activate(both, self._spec.activation, gated=True), out), norm))
