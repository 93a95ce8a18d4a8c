"""mllama's layers that attend to images. A sequence without images passes through them unchanged."""

import math
from typing import Self

from msgspec.structs import replace

from shardline.backends.interface import AttentionSettings, CacheShape, Ops, Value, Weight
from shardline.checkpoint.slicing import TensorSlice
from shardline.layers.cache import CacheSlot, ImageKVSpec
from shardline.layers.dense import Dense, Mlp
from shardline.layers.kind import ForwardContext, Kind, Sublayer
from shardline.layers.parameters import ModuleSpec, NormSpec, Parameters
from shardline.layers.tensor_parallel import TensorRank, by_inputs, by_outputs, divides_heads, features

# The tanh of this scales what a sublayer adds to the residual stream.
_GATE = ModuleSpec((1,), adaptable=False)


class CrossAttention(Kind, frozen=True, kw_only=True):
    """Its keys and values are the vision tower's to make."""

    heads: int
    kv_heads: int
    head_size: int
    query_norm: NormSpec
    first_kv_head: int = 0  # of the whole model's, on a rank

    def modules(self, hidden_size: int) -> dict[str, ModuleSpec]:
        queries = self.heads * self.head_size
        return {
            "cross.q": ModuleSpec((queries, hidden_size)),
            "cross.o": ModuleSpec((hidden_size, queries)),
            "cross.q_norm": self.query_norm.module(self.head_size),
            "attn_gate": _GATE,
        }

    def divides(self, ranks: int) -> bool:
        return divides_heads(self.heads, self.kv_heads, ranks)

    def split(self, rank: TensorRank) -> tuple[Self, dict[str, TensorSlice]]:
        heads, kv_heads = rank.heads(self.heads), rank.heads(self.kv_heads)
        queries = features(heads, self.head_size)
        share = replace(self, heads=len(heads), kv_heads=len(kv_heads), first_kv_head=kv_heads.start)
        return share, {"cross.q": by_outputs((queries, self.heads * self.head_size)), "cross.o": by_inputs(queries)}

    def cache(self) -> ImageKVSpec:
        return ImageKVSpec(range(self.first_kv_head, self.first_kv_head + self.kv_heads))

    def load(self, parameters: Parameters[Weight], slot: CacheSlot, is_last: bool) -> Sublayer[Weight]:
        return _CrossAttention(self, parameters, slot)


class CrossDense(Dense, frozen=True, kw_only=True):
    """The feed-forward network of such a layer. It is off until a sequence's first image."""

    def modules(self, hidden_size: int) -> dict[str, ModuleSpec]:
        return super().modules(hidden_size) | {"mlp_gate": _GATE}

    def load(self, parameters: Parameters[Weight], slot: CacheSlot, is_last: bool) -> Sublayer[Weight]:
        return _CrossMlp(self, parameters)


class _CrossAttention(Sublayer[Weight]):
    def __init__(self, spec: CrossAttention, parameters: Parameters[Weight], slot: CacheSlot) -> None:
        self._shape = CacheShape(slot.slots, spec.kv_heads, spec.head_size)
        self._query, self._out = parameters.linear("cross.q"), parameters.linear("cross.o")
        self._gate = math.tanh(parameters.constant("attn_gate"))
        self._settings = AttentionSettings(
            heads=spec.heads,
            scale=spec.head_size**-0.5,
            window=None,
            soft_cap=None,
            query_norm=parameters.norm("cross.q_norm", spec.query_norm),
            key_norm=None,
            group=slot.group,
            slot=slot.slot,
        )

    def __call__(self, context: ForwardContext[Value, Weight], x: Value) -> Value:
        ops = context.ops
        return ops.linear(ops.cross_attention(ops.linear(x, self._query), self._shape, self._settings), self._out)

    def add_to_residual(self, ops: Ops[Value, Weight], residual: Value, result: Value) -> Value:
        return ops.add_gated(residual, result, self._gate, after_image=False)


class _CrossMlp(Mlp[Weight]):
    def __init__(self, spec: CrossDense, parameters: Parameters[Weight]) -> None:
        super().__init__(spec, parameters)
        self._gate = math.tanh(parameters.constant("mlp_gate"))

    def add_to_residual(self, ops: Ops[Value, Weight], residual: Value, result: Value) -> Value:
        return ops.add_gated(residual, result, self._gate, after_image=True)
