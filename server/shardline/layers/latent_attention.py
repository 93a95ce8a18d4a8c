"""DeepSeek's multi-head latent attention (MLA). The KV cache holds one latent and one rotary key for each token.

`kv_b` would expand the latent into every head's key and value. It is absorbed instead: its key half is applied to the
queries, and its value half to what they attend to. All heads then share one key, whose end is also the value.
"""

from collections.abc import Iterator, Sequence
from typing import Self

import torch
from msgspec.structs import replace
from torch import Tensor

from shardline.backends.interface import AttentionSettings, Delta, Value, Weight
from shardline.checkpoint.slicing import TensorSlice
from shardline.layers.cache import CacheSlot, PagedKV
from shardline.layers.kind import ForwardContext, Kind, Sublayer
from shardline.layers.parameters import ModuleSpec, NormSpec, Parameters
from shardline.layers.rotary import Rope
from shardline.layers.tensor_parallel import TensorRank, by_inputs, by_outputs, features


class LatentAttention(Kind, frozen=True, kw_only=True):
    heads: int
    query_rank: int | None  # if set, queries have a latent of their own, which is not cached
    latent_size: int
    # A head's query and key have a part without positions, and then a rotary part.
    nope_size: int
    rope_size: int
    value_size: int
    scale: float
    rope: Rope
    interleaved: bool  # a rotary pair is two neighbours, rather than one value from each half
    norm: NormSpec  # of the latents
    bias: bool = False

    def modules(self, hidden_size: int) -> dict[str, ModuleSpec]:
        queries = self.heads * (self.nope_size + self.rope_size)
        modules = {
            "attn.kv_a": ModuleSpec((self.latent_size + self.rope_size, hidden_size), self.bias, "high"),
            "attn.kv_a_norm": self.norm.module(self.latent_size),
            "attn.kv_b": ModuleSpec(
                (self.heads * (self.nope_size + self.value_size), self.latent_size),
                precision="full",
                stays_packed=False,
            ),
            "attn.o": ModuleSpec((hidden_size, self.heads * self.value_size), self.bias),
        }
        if self.query_rank is None:
            return modules | {"attn.q": ModuleSpec((queries, hidden_size))}
        return modules | {
            "attn.q_a": ModuleSpec((self.query_rank, hidden_size), self.bias),
            "attn.q_a_norm": self.norm.module(self.query_rank),
            "attn.q_b": ModuleSpec((queries, self.query_rank)),
        }

    def divides(self, ranks: int) -> bool:
        return self.heads % ranks == 0

    def describe_split(self) -> str:
        return f"{self.heads} attention heads"

    def split(self, rank: TensorRank) -> tuple[Self, dict[str, TensorSlice]]:
        """Every rank computes and caches the whole latent."""
        heads = rank.heads(self.heads)

        def by_heads(size: int) -> TensorSlice:
            return by_outputs((features(heads, size), self.heads * size))

        slices = dict.fromkeys(("attn.q", "attn.q_b"), by_heads(self.nope_size + self.rope_size))
        slices["attn.kv_b"] = by_heads(self.nope_size + self.value_size)
        slices["attn.o"] = by_inputs(features(heads, self.value_size))
        return replace(self, heads=len(heads)), slices

    def cache(self) -> PagedKV:
        return PagedKV(1, self.rope_size + self.latent_size, None, self.latent_size)

    def extra_activations(self, hidden_size: int) -> int:
        # Each head's query, absorbed query and result, and their copies on the way to and from the grouped matmuls.
        return self.heads * (6 * self.latent_size + 4 * (self.nope_size + self.rope_size + self.value_size))

    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope,)

    def load(self, parameters: Parameters[Weight], slot: CacheSlot, is_last: bool) -> Sublayer[Weight]:
        return _LatentAttention(self, parameters.within("attn"), slot, is_last)


class _LatentAttention(Sublayer[Weight]):
    def __init__(self, spec: LatentAttention, parameters: Parameters[Weight], slot: CacheSlot, is_last: bool) -> None:
        self.drops_tokens = is_last
        self._spec = spec
        self._down = parameters.linear("q" if spec.query_rank is None else "q_a", "kv_a")
        self._query_up = None
        if spec.query_rank is not None:
            self._query_up = parameters.norm("q_a_norm", spec.norm), parameters.linear("q_b")
        self._latent_norm = parameters.norm("kv_a_norm", spec.norm)
        expansions = self._by_head(parameters.read("kv_b"))
        self._key_up = [parameters.pack(keys.T) for keys, _ in expansions]
        self._value_up = [parameters.pack(values) for _, values in expansions]
        parameters.adapt_with("kv_b", lambda delta: self._absorb(delta, parameters))
        self._out = parameters.linear("o")
        self._settings = AttentionSettings(
            heads=spec.heads,
            scale=spec.scale,
            window=None,
            soft_cap=None,
            query_norm=None,
            key_norm=None,
            group=slot.group,
            slot=slot.slot,
            logits_only=is_last,
        )

    def __call__(self, context: ForwardContext[Value, Weight], x: Value) -> Value:
        ops, spec = context.ops, self._spec
        head_size = spec.nope_size + spec.rope_size
        latent_start = spec.query_rank or spec.heads * head_size
        key_start = latent_start + spec.latent_size
        queries = down = ops.linear(x, self._down)
        if self._query_up is not None:
            norm, weight = self._query_up
            queries = ops.linear(ops.norm(ops.columns([(down, range(latent_start))]), norm), weight)
        latent = ops.norm(ops.columns([(down, range(latent_start, key_start))]), self._latent_norm)

        starts = range(0, spec.heads * head_size, head_size)
        nope = ops.columns([(queries, range(start, start + spec.nope_size)) for start in starts])
        absorbed = ops.grouped_linear(nope, self._key_up)
        parts: list[tuple[Value, Sequence[int]]] = []
        for head, start in enumerate(starts):
            parts.append((queries, self._rotary_columns(start + spec.nope_size)))
            parts.append((absorbed, features(range(head, head + 1), spec.latent_size)))
        parts += [(down, self._rotary_columns(key_start)), (latent, range(spec.latent_size))]

        attended = ops.attention(ops.columns(parts), context.cos_sin[spec.rope], self._settings)
        values = ops.grouped_linear(ops.logit_tokens(attended) if self.drops_tokens else attended, self._value_up)
        return ops.linear(values, self._out)

    def _rotary_columns(self, start: int) -> Sequence[int]:
        """In the order that attention rotates: all pairs' first values, and then their second ones."""
        columns = range(start, start + self._spec.rope_size)
        return [*columns[::2], *columns[1::2]] if self._spec.interleaved else columns

    def _by_head(self, outputs: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each head's keys and values, of anything that has a row for each output of `kv_b`."""
        return [
            (head[: self._spec.nope_size], head[self._spec.nope_size :]) for head in outputs.chunk(self._spec.heads)
        ]

    def _absorb(self, delta: Delta, parameters: Parameters[Weight]) -> Iterator[tuple[Weight, Delta]]:
        """An adapter on `kv_b`, for each head. A bias on the keys moves all scores alike, so it is left out."""
        shifts = None if delta.shift is None else self._by_head(delta.shift)
        if delta.up is not None and delta.keep is None:
            deltas = [(Delta(k.T, delta.down.T), Delta(delta.down, v)) for k, v in self._by_head(delta.up)]
        else:  # DoRA's scale for each output cannot be transposed, so the matrices are replaced
            whole = delta.merged(parameters.read("kv_b"))
            deltas = [(_replacement(keys.T), _replacement(values)) for keys, values in self._by_head(whole)]
        for head, (keys, values) in enumerate(deltas):
            yield self._key_up[head], keys
            yield self._value_up[head], Delta(values.down, values.up, values.keep, shifts[head][1] if shifts else None)


def _replacement(matrix: Tensor) -> Delta:
    return Delta(matrix.contiguous(), None, keep=torch.zeros(len(matrix), device=matrix.device))
