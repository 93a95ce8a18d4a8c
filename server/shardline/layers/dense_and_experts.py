"""Gemma 4's mixture of experts, which runs beside a dense network. Each of the two has norms of its own."""

from typing import ClassVar, Self

from msgspec.structs import replace

from shardline.backends.interface import Value, Weight
from shardline.checkpoint.slicing import TensorSlice
from shardline.layers.cache import CacheSlot
from shardline.layers.dense import Dense, Mlp
from shardline.layers.experts import Experts, MixtureOfExperts
from shardline.layers.kind import ForwardContext, Kind, Sublayer
from shardline.layers.parameters import ModuleSpec, NormSpec, Parameters
from shardline.layers.tensor_parallel import TensorRank

_NORMS = ("mlp_norm", "mlp.dense_out_norm", "mlp.router_norm", "mlp.routed_norm", "mlp.routed_out_norm")


class DenseAndExperts(Kind, frozen=True, kw_only=True):
    normalizes: ClassVar[bool] = True

    dense: Dense
    experts: Experts
    norm: NormSpec

    def modules(self, hidden_size: int) -> dict[str, ModuleSpec]:
        norms = dict.fromkeys(_NORMS, self.norm.module(hidden_size))
        return norms | self.dense.modules(hidden_size) | self.experts.modules(hidden_size)

    def divides(self, ranks: int) -> bool:
        return self.dense.divides(ranks) and self.experts.divides(ranks)

    def split(self, rank: TensorRank) -> tuple[Self, dict[str, TensorSlice]]:
        (dense, dense_slices), (experts, expert_slices) = self.dense.split(rank), self.experts.split(rank)
        return replace(self, dense=dense, experts=experts), dense_slices | expert_slices

    def extra_activations(self, hidden_size: int) -> int:
        return self.experts.extra_activations(hidden_size)

    def load(self, parameters: Parameters[Weight], slot: CacheSlot, is_last: bool) -> Sublayer[Weight]:
        return _DenseAndExperts(self, parameters)


class _DenseAndExperts(Sublayer[Weight]):
    reduces = True  # a norm needs the whole sum

    def __init__(self, spec: DenseAndExperts, parameters: Parameters[Weight]) -> None:
        self._dense, self._experts = Mlp(spec.dense, parameters), MixtureOfExperts(spec.experts, parameters)
        self._norms = [parameters.norm(name, spec.norm) for name in _NORMS]
        self._hidden_size = parameters.shape("mlp_norm")[0]

    def __call__(self, context: ForwardContext[Value, Weight], x: Value) -> Value:
        ops, width = context.ops, self._hidden_size
        dense_norm, dense_out_norm, router_norm, routed_norm, routed_out_norm = self._norms
        dense = ops.norm(context.all_reduce(self._dense(context, ops.norm(x, dense_norm)), width), dense_out_norm)
        logits = ops.linear(ops.scale(ops.norm(x, router_norm), width**-0.5), self._experts.router)
        routed = context.all_reduce(self._experts.routed(context, ops.norm(x, routed_norm), logits), width)
        return ops.add(dense, ops.norm(routed, routed_out_norm))
