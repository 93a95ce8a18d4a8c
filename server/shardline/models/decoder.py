"""The one native decoder. What differs between families is data in its spec."""

from collections.abc import Mapping
from typing import Any, Generic

from shardline.backends.batch import Limits
from shardline.backends.interface import Backend, Forward, Ops, Value, Weight
from shardline.checkpoint.names import TensorNames
from shardline.checkpoint.weights import Weights
from shardline.layers.block import Block
from shardline.layers.cache_groups import CacheGroups
from shardline.layers.cross_block import CrossBlock
from shardline.layers.parameters import Parameters
from shardline.lora.change import ModuleAdapter
from shardline.lora.saved import Targets
from shardline.models.interface import CacheNeeds
from shardline.models.spec import ModelSpec
from shardline.quantization.stored import Shape


def targets(spec: ModelSpec, names: TensorNames, tower: Mapping[str, Shape]) -> Targets:
    shapes = {name: shape for name, shape in spec.tensor_shapes().items() if not name.endswith("_gate.weight")}
    tied = ("text.embed.weight", "text.head.weight") * spec.tied_head
    return Targets(names.canonical, {**shapes, **tower}, lambda module: names.transposed and ".layers." in module, tied)


def cache_needs(spec: ModelSpec, backend: Backend[Weight]) -> CacheNeeds:
    groups = CacheGroups.of(spec)
    return CacheNeeds(backend.page_bytes(groups.shape), groups.windows)


class Decoder(Generic[Weight]):
    def __init__(self, spec: ModelSpec, weights: Weights, backend: Backend[Weight]) -> None:
        parameters = Parameters(spec, weights.without_duplicate_head(), backend)
        self.cache = cache_needs(spec, backend)
        self._spec = spec
        self._backend = backend
        self._groups = CacheGroups.of(spec)
        self._parameters = parameters
        self._embed = parameters.embedding("text.embed")
        self._head = parameters.head()
        self._positions = parameters.embedding("text.positions") if spec.learned_positions else None
        self._project_in = parameters.optional_linear("text.project_in")
        self._blocks: list[Block[Weight] | CrossBlock[Weight]] = [
            (CrossBlock if spec.layers[index].cross else Block)(spec, index, place, parameters)
            for index, place in enumerate(self._groups.places)
        ]
        self._norm = parameters.optional_norm("text.norm")
        self._project_out = parameters.optional_linear("text.project_out")

    def adapter(self, changes: Mapping[str, ModuleAdapter]) -> Any:
        return self._backend.adapter(self._parameters.adapter_weights(changes))

    def compile(self, pages: int, limits: Limits) -> Forward:
        if limits.length > (self._spec.learned_positions or limits.length):
            raise ValueError(f"{limits} is beyond the {self._spec.learned_positions} learned positions")
        return self._backend.compile(self._forward, self._groups.shape, pages, limits)

    def _forward(self, ops: Ops[Value, Weight]) -> Value:
        spec = self._spec
        cos_sin = {rope: ops.cos_sin(rope.frequencies, rope.scale) for rope in spec.ropes}
        x = ops.embed_tokens(self._embed, spec.embed_scale)
        if spec.embeds_images:
            x = ops.embed_images(x)
        if self._project_in is not None:
            x = ops.linear(x, self._project_in)
        if self._positions is not None:
            x = ops.add(x, ops.embed_positions(self._positions, spec.position_offset))
        for block, layer in zip(self._blocks, spec.layers, strict=True):
            x = block(ops, x, cos_sin[layer.rope] if layer.rope else None)
        if spec.layers[-1].cross:  # any other last layer has dropped the other tokens itself
            x = ops.logit_tokens(x)
        if self._norm is not None:
            x = ops.norm(x, self._norm)
        if self._project_out is not None:
            x = ops.linear(x, self._project_out)
        logits = ops.linear(x, self._head)
        return ops.soft_cap(logits, spec.logit_cap) if spec.logit_cap else logits
