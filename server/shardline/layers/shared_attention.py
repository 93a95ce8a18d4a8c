"""Attention to the keys and values of an earlier layer, as in the smaller models of Gemma 4.

Such layers end a model. They write nothing that a later token reads, so only tokens with logits pass through them.
"""

from shardline.backends.interface import AttentionSettings, Value, Weight
from shardline.layers.attention import Attention
from shardline.layers.cache import CacheSlot, CacheSpec, PagedKV, SharedKV
from shardline.layers.kind import ForwardContext, Sublayer
from shardline.layers.parameters import ModuleSpec, Parameters


class SharedAttention(Attention, frozen=True, kw_only=True):
    """Its settings are those of the layer that it reads."""

    def modules(self, hidden_size: int) -> dict[str, ModuleSpec]:
        unused = self.unused_modules()
        return {name: module for name, module in super().modules(hidden_size).items() if name not in unused}

    def unused_modules(self) -> tuple[str, ...]:
        return "attn.k", "attn.v", "attn.k_norm"

    def cache(self) -> CacheSpec:
        return SharedKV(PagedKV(self.kv_heads, self.head_size, self.window))

    def load(self, parameters: Parameters[Weight], slot: CacheSlot, is_last: bool) -> Sublayer[Weight]:
        return _SharedAttention(self, parameters.within("attn"), slot)


class _SharedAttention(Sublayer[Weight]):
    def __init__(self, spec: SharedAttention, parameters: Parameters[Weight], slot: CacheSlot) -> None:
        self._rope = spec.rope
        self._query, self._out = parameters.linear("q"), parameters.linear("o")
        self._settings = AttentionSettings(
            heads=spec.heads,
            scale=spec.scale,
            window=spec.window,
            soft_cap=spec.soft_cap,
            query_norm=parameters.norm("q_norm", spec.qk_norm) if spec.qk_norm else None,
            key_norm=None,
            group=slot.group,
            slot=slot.slot,
            always_causal=spec.always_causal,
        )

    def __call__(self, context: ForwardContext[Value, Weight], x: Value) -> Value:
        ops, cos_sin = context.ops, context.cos_sin[self._rope] if self._rope else None
        return ops.linear(ops.shared_attention(ops.linear(x, self._query), cos_sin, self._settings), self._out)
