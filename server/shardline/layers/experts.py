"""A mixture of experts: a router sends each token to a few of many small feed-forward networks."""

from collections.abc import Sequence
from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import asdict, replace

from shardline.backends.interface import Activation, ClampedSwiglu, ExpertSettings, Routing, Value, Weight
from shardline.checkpoint.slicing import TensorSlice
from shardline.errors import Problem
from shardline.layers.cache import CacheSlot
from shardline.layers.dense import Dense, Mlp
from shardline.layers.kind import ForwardContext, Kind, Sublayer
from shardline.layers.parameters import ModuleSpec, Parameters
from shardline.layers.tensor_parallel import TensorRank, by_inputs, by_outputs

SHARED = "mlp.shared"


class RoutingSpec(Struct, frozen=True):
    """As the back ends' `Routing`, without its tensor."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    groups: int = 1
    top_groups: int = 1
    normalize: bool = True
    eps: float = 1e-20
    scale: float = 1


class Experts(Kind, frozen=True, kw_only=True):
    """Every rank has all experts, and a part of each one's width."""

    count: int
    size: int  # each expert's intermediate width
    routing: RoutingSpec
    activation: Activation | ClampedSwiglu
    gated: bool = True
    bias: bool = False  # in the experts and the router
    correction_bias: bool = False  # steers the choice of experts, but not their weights
    expert_scales: bool = False  # a learned factor of each expert's weight
    shared: Dense | None = None  # takes every token; its name is `SHARED`
    shared_gate: bool = False  # a sigmoid scales the shared expert's result

    def __post_init__(self) -> None:
        groups, top_groups, top_k = self.routing.groups, self.routing.top_groups, self.routing.top_k
        is_grouped = 0 < top_groups <= groups and self.count % groups == 0 and (groups == 1 or self.count >= 2 * groups)
        if not is_grouped or not 0 < top_k <= self.count // groups * top_groups:
            raise Problem(
                f"config.json sends each token to {top_k} of {self.count} experts"
                + f", in {top_groups} of {groups} groups" * (groups != 1 or top_groups != 1),
                "Use the config.json that was saved with these weights",
            )

    @property
    def up_modules(self) -> tuple[str, ...]:
        return ("gate", "up") if self.gated else ("up",)

    def modules(self, hidden_size: int) -> dict[str, ModuleSpec]:
        # Rounding a router would change the choice of experts.
        modules = {"mlp.router": ModuleSpec((self.count, hidden_size), self.bias, "full")}
        if self.correction_bias:
            modules["mlp.correction_bias"] = ModuleSpec((self.count,), adaptable=False)
        if self.expert_scales:
            modules["mlp.expert_scales"] = ModuleSpec((self.count,), adaptable=False)
        expert = dict.fromkeys(self.up_modules, ModuleSpec((self.size, hidden_size), self.bias))
        expert["down"] = ModuleSpec((hidden_size, self.size), self.bias)
        modules |= {f"mlp.experts.{e}.{name}": module for e in range(self.count) for name, module in expert.items()}
        if self.shared_gate:
            modules["mlp.shared_gate"] = ModuleSpec((1, hidden_size), precision="full")
        return modules | (self.shared.modules(hidden_size) if self.shared else {})

    def fused_modules(self) -> dict[str, dict[str, Sequence[int]]]:
        return self.shared.fused_modules() if self.shared else {}

    def divides(self, ranks: int) -> bool:
        return ranks <= self.size and (self.shared is None or self.shared.divides(ranks))

    def split(self, rank: TensorRank) -> tuple[Self, dict[str, TensorSlice]]:
        width = rank.width(self.size)
        expert = dict.fromkeys(self.up_modules, by_outputs((width, self.size))) | {"down": by_inputs(width)}
        shared, slices = self.shared.split(rank) if self.shared else (None, {})
        slices |= {f"mlp.experts.{e}.{name}": part for e in range(self.count) for name, part in expert.items()}
        return replace(self, size=len(width), shared=shared), slices

    def extra_activations(self, hidden_size: int) -> int:
        # For each chosen expert: its input, both of its halves, their product and its result, and packed copies.
        return self.routing.top_k * (3 * hidden_size + 5 * self.size)

    def load(self, parameters: Parameters[Weight], slot: CacheSlot, is_last: bool) -> Sublayer[Weight]:
        return MixtureOfExperts(self, parameters)


class MixtureOfExperts(Sublayer[Weight]):
    def __init__(self, spec: Experts, parameters: Parameters[Weight]) -> None:
        self.router = parameters.linear("mlp.router")
        self._up: list[Weight] = []
        self._down: list[Weight] = []
        for index in range(spec.count):
            expert = parameters.within(f"mlp.experts.{index}")
            self._up.append(expert.linear(*spec.up_modules))
            self._down.append(expert.linear("down"))
        bias = parameters.constant("mlp.correction_bias") if spec.correction_bias else None
        scales = parameters.constant("mlp.expert_scales") if spec.expert_scales else None
        routing = Routing(**asdict(spec.routing), bias=bias, expert_scales=scales)
        self._settings = ExpertSettings(routing, spec.activation, spec.gated)
        self._shared = Mlp(spec.shared, parameters) if spec.shared else None
        self._shared_gate = parameters.linear("mlp.shared_gate") if spec.shared_gate else None
        self._hidden_size = parameters.shape("mlp.router")[1]

    def __call__(self, context: ForwardContext[Value, Weight], x: Value) -> Value:
        ops = context.ops
        routed = self.routed(context, x, ops.linear(x, self.router))
        if self._shared is None:
            return routed
        shared = self._shared(context, x)
        if self._shared_gate is not None:
            gate = ops.linear(x, self._shared_gate), [0] * self._hidden_size
            shared = ops.activate(ops.columns([gate, (shared, range(self._hidden_size))]), "sigmoid", gated=True)
        return ops.add(routed, shared)

    def routed(self, context: ForwardContext[Value, Weight], x: Value, router_logits: Value) -> Value:
        return context.ops.experts(x, router_logits, self._up, self._down, self._settings)
