"""Attention whose queries are normalized across all heads together, and whose keys are too, as in OLMo and MiniMax."""

from collections.abc import Sequence
from typing import Self

from msgspec.structs import replace

from shardline.backends.interface import Value, Weight
from shardline.checkpoint.slicing import TensorSlice
from shardline.layers.attention import Attention, SelfAttention
from shardline.layers.cache import CacheSlot
from shardline.layers.kind import ForwardContext, Sublayer
from shardline.layers.parameters import ModuleSpec, NormSpec, Parameters
from shardline.layers.tensor_parallel import TensorRank, features


class FullNormAttention(Attention, frozen=True, kw_only=True):
    """Ranks gather each other's queries and keys, since the norms span them all."""

    norm: NormSpec
    rank: TensorRank = TensorRank(0, 1)
    all_kv_heads: int | None = None  # on a rank

    def modules(self, hidden_size: int) -> dict[str, ModuleSpec]:
        return super().modules(hidden_size) | {
            "attn.q_norm": self.norm.module(self.rank.ranks * self.heads * self.head_size),
            "attn.k_norm": self.norm.module((self.all_kv_heads or self.kv_heads) * self.head_size),
        }

    def split(self, rank: TensorRank) -> tuple[Self, dict[str, TensorSlice]]:
        share, slices = super().split(rank)
        return replace(share, rank=rank, all_kv_heads=self.kv_heads), slices

    def load(self, parameters: Parameters[Weight], slot: CacheSlot, is_last: bool) -> Sublayer[Weight]:
        return _FullNormAttention(self, parameters.within("attn"), slot, is_last)


class _FullNormAttention(SelfAttention[Weight]):
    def __init__(self, spec: FullNormAttention, parameters: Parameters[Weight], slot: CacheSlot, is_last: bool) -> None:
        super().__init__(spec, parameters, slot, is_last)
        self._norms = parameters.norm("q_norm", spec.norm), parameters.norm("k_norm", spec.norm)
        rank, kv_heads, size = spec.rank, spec.all_kv_heads or spec.kv_heads, spec.head_size
        queries, keys = spec.heads * size, spec.kv_heads * size
        self._width = width = queries + 2 * keys
        starts = range(0, rank.ranks * width, width)
        # Of the gathered values. Ranks that share a key-value head give it once.
        self._all_queries = [range(start, start + queries) for start in starts]
        self._all_keys = [range(s + queries, s + queries + keys) for s in starts[:: max(rank.ranks // kv_heads, 1)]]
        self._own_queries = features(rank.heads(rank.ranks * spec.heads), size)
        self._own_keys = features(rank.heads(kv_heads), size)
        self._values = range(queries + keys, width)

    def project(self, context: ForwardContext[Value, Weight], x: Value) -> Value:
        ops, own = context.ops, super().project(context, x)
        gathered = context.all_gather(own, self._width)
        queries, keys = (
            ops.norm(ops.columns([(gathered, columns) for columns in parts]), norm)
            for parts, norm in zip((self._all_queries, self._all_keys), self._norms, strict=True)
        )
        kept: list[tuple[Value, Sequence[int]]] = [(queries, self._own_queries), (keys, self._own_keys)]
        return ops.columns([*kept, (own, self._values)])
