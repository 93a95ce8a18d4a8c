"""Nemotron's latent mixture of experts: the routed experts work on a narrower projection of each token."""

from typing import Self

from shardline.backends.interface import Value, Weight
from shardline.checkpoint.slicing import TensorSlice
from shardline.layers.cache import CacheSlot
from shardline.layers.experts import Experts, MixtureOfExperts
from shardline.layers.kind import ForwardContext, Sublayer
from shardline.layers.parameters import ModuleSpec, Parameters
from shardline.layers.tensor_parallel import TensorRank, by_inputs


class LatentExperts(Experts, frozen=True, kw_only=True):
    latent_size: int
    latent_bias: bool = False

    def modules(self, hidden_size: int) -> dict[str, ModuleSpec]:
        narrow = {name: module for name, module in super().modules(self.latent_size).items() if ".experts." in name}
        return super().modules(hidden_size) | {
            **narrow,
            "mlp.to_latent": ModuleSpec((self.latent_size, hidden_size), self.latent_bias, "high"),
            "mlp.from_latent": ModuleSpec((hidden_size, self.latent_size), self.latent_bias, "high"),
        }

    def split(self, rank: TensorRank) -> tuple[Self, dict[str, TensorSlice]]:
        """Each rank projects its own share of the experts' result back. As a slice, that adds its bias only once."""
        share, slices = super().split(rank)
        return share, slices | {"mlp.from_latent": by_inputs(range(self.latent_size))}

    def load(self, parameters: Parameters[Weight], slot: CacheSlot, is_last: bool) -> Sublayer[Weight]:
        return _LatentExperts(self, parameters)


class _LatentExperts(MixtureOfExperts[Weight]):
    def __init__(self, spec: LatentExperts, parameters: Parameters[Weight]) -> None:
        super().__init__(spec, parameters)
        self._to_latent, self._from_latent = parameters.linear("mlp.to_latent"), parameters.linear("mlp.from_latent")

    def routed(self, context: ForwardContext[Value, Weight], x: Value, router_logits: Value) -> Value:
        ops = context.ops
        return ops.linear(super().routed(context, ops.linear(x, self._to_latent), router_logits), self._from_latent)
