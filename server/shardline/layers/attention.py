"""Causal self-attention over the paged KV cache, with grouped queries."""

from typing import Self

from msgspec.structs import replace

from shardline.backends.interface import AttentionSettings, QueryScaling, Value, Weight
from shardline.checkpoint.slicing import TensorSlice
from shardline.errors import Problem
from shardline.layers.cache import CacheSlot, CacheSpec, PagedKV
from shardline.layers.kind import ForwardContext, Kind, Sublayer
from shardline.layers.parameters import ModuleSpec, NormSpec, Parameters
from shardline.layers.rotary import Rope
from shardline.layers.tensor_parallel import TensorRank, by_inputs, by_outputs, divides_heads, features


class Attention(Kind, frozen=True, kw_only=True):
    heads: int
    kv_heads: int
    head_size: int
    scale: float  # of the scores
    rope: Rope | None = None
    window: int | None = None
    soft_cap: float | None = None
    qk_norm: NormSpec | None = None  # of each head's queries and keys
    value_norm_eps: float | None = None  # if set, each head's values get an RMS norm without weights
    keys_as_values: bool = False  # one linear layer gives both, before their norms and the rope
    always_causal: bool = False  # even among an image's tokens
    query_scaling: QueryScaling | None = None
    sinks: bool = False
    output_gate: bool = False  # each head's query is followed by as many values, whose sigmoid scales its result
    qkv_bias: bool = False
    out_bias: bool = False
    fused: bool = False  # queries, keys and values are stored as one tensor

    def __post_init__(self) -> None:
        if self.kv_heads < 1 or self.heads % self.kv_heads:
            raise Problem(
                f"config.json has {self.describe_split()}", "Correct it: the key-value heads must divide the heads"
            )
        if self.window is not None and not 0 < self.window < 2**32:
            raise Problem(
                f"config.json has a sliding window of {self.window}", "Set sliding_window to its length, or to null"
            )

    @property
    def query_size(self) -> int:
        """A head's outputs in the queries' linear layer."""
        return self.head_size * (1 + self.output_gate)

    @property
    def projections(self) -> dict[str, int]:
        """The linear layers before attention, with their outputs."""
        queries, keys = self.heads * self.query_size, self.kv_heads * self.head_size
        if self.fused:
            return {"qkv": queries + 2 * keys}
        return {"q": queries, "k": keys} | ({} if self.keys_as_values else {"v": keys})

    def modules(self, hidden_size: int) -> dict[str, ModuleSpec]:
        # Quantization errors cost most in values, and in keys that several heads share.
        sensitive = ("k", "v") if self.keys_as_values or self.kv_heads < self.heads else ("v",)
        modules = {
            f"attn.{name}": ModuleSpec((size, hidden_size), self.qkv_bias, "high" if name in sensitive else "any")
            for name, size in self.projections.items()
        }
        modules["attn.o"] = ModuleSpec((hidden_size, self.heads * self.head_size), self.out_bias)
        if self.sinks:
            modules["attn.sinks"] = ModuleSpec((self.heads,), adaptable=False)
        if self.qk_norm:
            modules |= dict.fromkeys(("attn.q_norm", "attn.k_norm"), self.qk_norm.module(self.head_size))
        return modules

    def divides(self, ranks: int) -> bool:
        return divides_heads(self.heads, self.kv_heads, ranks)

    def describe_split(self) -> str:
        return f"{self.heads} attention heads over {self.kv_heads} key-value heads"

    def split(self, rank: TensorRank) -> tuple[Self, dict[str, TensorSlice]]:
        heads, kv_heads = rank.heads(self.heads), rank.heads(self.kv_heads)
        queries = features(heads, self.query_size), self.heads * self.query_size
        keys = features(kv_heads, self.head_size), self.kv_heads * self.head_size
        return replace(self, heads=len(heads), kv_heads=len(kv_heads)), {
            "attn.q": by_outputs(queries),
            "attn.k": by_outputs(keys),
            "attn.v": by_outputs(keys),
            "attn.qkv": by_outputs(queries, keys, keys),
            "attn.sinks": by_outputs((heads, self.heads)),
            "attn.o": by_inputs(features(heads, self.head_size)),
        }

    def cache(self) -> CacheSpec:
        return PagedKV(self.kv_heads, self.head_size, self.window)

    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,) if self.rope else ()

    def load(self, parameters: Parameters[Weight], slot: CacheSlot, is_last: bool) -> Sublayer[Weight]:
        return SelfAttention(self, parameters.within("attn"), slot, is_last)


class SelfAttention(Sublayer[Weight]):
    def __init__(self, spec: Attention, parameters: Parameters[Weight], slot: CacheSlot, is_last: bool) -> None:
        self.drops_tokens = is_last  # of the others, only the keys and values are needed
        self._spec = spec
        self._qkv = parameters.linear(*spec.projections)
        self._out = parameters.linear("o")
        self._settings = AttentionSettings(
            heads=spec.heads,
            scale=spec.scale,
            window=spec.window,
            soft_cap=spec.soft_cap,
            query_norm=parameters.norm("q_norm", spec.qk_norm) if spec.qk_norm else None,
            key_norm=parameters.norm("k_norm", spec.qk_norm) if spec.qk_norm else None,
            group=slot.group,
            slot=slot.slot,
            logits_only=is_last,
            sinks=parameters.constant("sinks") if spec.sinks else None,
            query_scaling=spec.query_scaling,
            value_norm=None
            if spec.value_norm_eps is None
            else parameters.plain_norm(spec.head_size, spec.value_norm_eps),
            always_causal=spec.always_causal,
        )

    def __call__(self, context: ForwardContext[Value, Weight], x: Value) -> Value:
        ops, spec = context.ops, self._spec
        cos_sin, projected = context.cos_sin[spec.rope] if spec.rope else None, self.project(context, x)
        if spec.output_gate:
            attended = self._gated(context, projected, cos_sin)
        else:
            attended = ops.attention(projected, cos_sin, self._settings)
        del projected  # so that a back end may reuse its memory
        return ops.linear(ops.logit_tokens(attended) if self.drops_tokens else attended, self._out)

    def project(self, context: ForwardContext[Value, Weight], x: Value) -> Value:
        projected = context.ops.linear(x, self._qkv)
        if not self._spec.keys_as_values:
            return projected
        queries, keys = self._spec.projections.values()
        return context.ops.columns([(projected, [*range(queries + keys), *range(queries, queries + keys)])])

    def _gated(self, context: ForwardContext[Value, Weight], projected: Value, cos_sin: Value | None) -> Value:
        ops, heads, size = context.ops, self._spec.heads, self._spec.head_size
        parts = [(projected, range(start, start + size)) for start in range(0, 2 * heads * size, size)]
        keys_and_values = projected, range(2 * heads * size, 2 * (heads + self._spec.kv_heads) * size)
        attended = ops.attention(ops.columns([*parts[::2], keys_and_values]), cos_sin, self._settings)
        return ops.activate(ops.columns([*parts[1::2], (attended, range(heads * size))]), "sigmoid", gated=True)
