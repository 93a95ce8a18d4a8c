"""The one native decoder. What differs between families is data in its spec."""

from typing import Generic

from shardline.checkpoint.spec import ModelSpec
from shardline.checkpoint.weights import Weights
from shardline.layers.block import Block
from shardline.layers.cache_groups import CacheGroups
from shardline.layers.parameters import Parameters
from shardline.models.interface import CacheNeeds
from shardline.ops.batch import Limits
from shardline.ops.interface import Backend, Forward, Ops, Value, Weight


def cache_needs(spec: ModelSpec, backend: Backend[Weight]) -> CacheNeeds:
    groups = CacheGroups.of(spec)
    return CacheNeeds(backend.page_bytes(groups.shape), groups.windows)


class Decoder(Generic[Weight]):
    def __init__(self, spec: ModelSpec, weights: Weights, backend: Backend[Weight]) -> None:
        parameters = Parameters(spec, weights.without_twin(), backend)
        self.cache = cache_needs(spec, backend)
        self._spec = spec
        self._backend = backend
        self._groups = CacheGroups.of(spec)
        self._embed = parameters.matrix("text.embed")
        self._head = parameters.matrix("text.head") if parameters.has("text.head") else self._embed
        self._positions = parameters.optional_matrix("text.positions")
        self._project_in = parameters.optional_matrix("text.project_in")
        self._blocks = [Block(spec, index, place, parameters) for index, place in enumerate(self._groups.places)]
        self._norm = parameters.optional_norm("text.norm")
        self._project_out = parameters.optional_matrix("text.project_out")

    def compile(self, pages: int, limits: Limits) -> Forward:
        if limits.length > (self._spec.learned_positions or limits.length):
            raise ValueError(f"{limits} is beyond the {self._spec.learned_positions} learned positions")
        return self._backend.compile(self._forward, self._groups.shape, pages, limits)

    def _forward(self, ops: Ops[Value, Weight]) -> Value:
        spec = self._spec
        turns = {rope: ops.turns(rope.frequencies, rope.scale) for rope in spec.ropes}
        x = ops.embed_tokens(self._embed, spec.embed_scale)
        if self._project_in is not None:
            x = ops.linear(x, self._project_in)
        if self._positions is not None:
            x = ops.add(x, ops.embed_positions(self._positions, spec.position_offset))
        for block, layer in zip(self._blocks, spec.layers, strict=True):
            x = block(ops, x, turns[layer.rope] if layer.rope else None)
        x = ops.logit_tokens(x)
        if self._norm is not None:
            x = ops.norm(x, self._norm)
        if self._project_out is not None:
            x = ops.linear(x, self._project_out)
        logits = ops.linear(x, self._head)
        return ops.soft_cap(logits, spec.logit_cap) if spec.logit_cap else logits
