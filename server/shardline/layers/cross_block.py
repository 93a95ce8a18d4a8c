"""A decoder layer that attends to images. Tokens of a sequence without any pass through it unchanged."""

import math
from typing import Generic

from shardline.backends.interface import AttentionSettings, CacheShape, Ops, Value, Weight
from shardline.layers.block import Mlp
from shardline.layers.parameters import Parameters
from shardline.models.spec import ModelSpec


class CrossBlock(Generic[Weight]):
    def __init__(self, spec: ModelSpec, index: int, place: tuple[int, int], parameters: Parameters[Weight]) -> None:
        name = f"text.layers.{index}"
        self._state = CacheShape(sum(layer.cross for layer in spec.layers), spec.kv_heads, spec.head_size)
        self._attn_norm, self._mlp_norm = parameters.norm(f"{name}.attn_norm"), parameters.norm(f"{name}.mlp_norm")
        self._query, self._out = parameters.linear(f"{name}.cross.q"), parameters.linear(f"{name}.cross.o")
        self._mlp = Mlp(spec, index, parameters)
        self._attn_gate, self._mlp_gate = (math.tanh(parameters.scalar(f"{name}.{n}_gate")) for n in ("attn", "mlp"))
        self._settings = AttentionSettings(
            heads=spec.heads,
            scale=spec.layers[index].attention_scale,
            window=None,
            soft_cap=None,
            query_norm=parameters.norm(f"{name}.cross.q_norm"),
            key_norm=None,
            group=place[0],
            slot=place[1],
        )

    def __call__(self, ops: Ops[Value, Weight], x: Value, cos_sin: Value | None) -> Value:
        seen = ops.cross_attention(ops.linear(ops.norm(x, self._attn_norm), self._query), self._state, self._settings)
        x = ops.add_gated(x, ops.linear(seen, self._out), self._attn_gate, after_image=False)
        return ops.add_gated(x, self._mlp(ops, ops.norm(x, self._mlp_norm)), self._mlp_gate, after_image=True)
