"""Mamba-2: a selective state-space model with one rate of decay for each head."""

import math
from typing import Self

from msgspec.structs import replace

from shardline.backends.interface import GatedNormSettings, ScanSettings, Value, Weight
from shardline.checkpoint.slicing import TensorSlice
from shardline.errors import Problem
from shardline.layers.cache import CacheSlot, RecurrentState
from shardline.layers.kind import ForwardContext, Kind, Sublayer
from shardline.layers.parameters import ModuleSpec, NormSpec, Parameters
from shardline.layers.recurrent import conv_module, head_module, load_conv, load_decay
from shardline.layers.tensor_parallel import TensorRank, by_inputs, by_outputs, features


class StateSpace(Kind, frozen=True, kw_only=True):
    """Its input gives the norm's gates, then `x`, `B` and `C`, and then each head's time step."""

    heads: int
    head_size: int
    groups: int  # of heads, which share `B` and `C` and are normalized together
    state_size: int
    taps: int
    norm: NormSpec
    step_limits: tuple[float, float] = (0, math.inf)
    bias: bool = False
    conv_bias: bool = True
    within_group: TensorRank | None = None  # on a rank, if the model's only group is split

    def __post_init__(self) -> None:
        if self.groups < 1 or self.heads % self.groups:
            raise Problem(f"config.json has {self.describe_split()}", "Correct it: the groups must divide the heads")

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def channels(self) -> int:
        return self.width + 2 * self.groups * self.state_size

    def modules(self, hidden_size: int) -> dict[str, ModuleSpec]:
        return {
            "ssm.in": ModuleSpec((self.width + self.channels + self.heads, hidden_size), self.bias),
            "ssm.conv": conv_module(self.channels, self.taps, self.conv_bias),
            **dict.fromkeys(("ssm.dt_bias", "ssm.a_log", "ssm.skip"), head_module(self.heads)),
            "ssm.norm": self.norm.module(self.width * (self.within_group.ranks if self.within_group else 1)),
            "ssm.out": ModuleSpec((hidden_size, self.width), self.bias),
        }

    def divides(self, ranks: int) -> bool:
        return (self.groups if self.groups > 1 else self.heads) % ranks == 0

    def describe_split(self) -> str:
        return f"{self.heads} Mamba heads" + f" in {self.groups} groups" * (self.groups != 1)

    def split(self, rank: TensorRank) -> tuple[Self, dict[str, TensorSlice]]:
        heads, groups = rank.heads(self.heads), rank.heads(self.groups)
        x = features(heads, self.head_size), self.width
        b = features(groups, self.state_size), self.groups * self.state_size
        slices = {
            "ssm.in": by_outputs(x, x, b, b, (heads, self.heads)),
            "ssm.conv": by_outputs(x, b, b),
            **dict.fromkeys(("ssm.dt_bias", "ssm.a_log", "ssm.skip"), by_outputs((heads, self.heads))),
            "ssm.out": by_inputs(x[0]),
        }
        share = replace(self, heads=len(heads), groups=len(groups))
        if rank.ranks > self.groups:
            return replace(share, within_group=rank), slices
        return share, slices | {"ssm.norm": by_outputs(x)}

    def cache(self) -> RecurrentState:
        return RecurrentState(self.channels, self.taps, self.heads, self.state_size, self.head_size)

    def load(self, parameters: Parameters[Weight], slot: CacheSlot, is_last: bool) -> Sublayer[Weight]:
        return _StateSpace(self, parameters.within("ssm"), slot.slot)


class _StateSpace(Sublayer[Weight]):
    def __init__(self, spec: StateSpace, parameters: Parameters[Weight], layer: int) -> None:
        self._spec = spec
        self._in = parameters.linear("in")
        self._conv = load_conv(parameters, layer, column=spec.width)
        decay, skip = load_decay(parameters, spec.width + spec.channels), parameters.constant("skip")
        self._scan = ScanSettings(spec.groups, decay, skip, spec.step_limits, layer)
        norm = parameters.norm("norm", spec.norm)
        self._norm = GatedNormSettings(norm, spec.width // spec.groups, 0, gate_first=True)
        self._out = parameters.linear("out")

    def __call__(self, context: ForwardContext[Value, Weight], x: Value) -> Value:
        ops = context.ops
        projected = ops.linear(x, self._in)
        mixed = ops.selective_scan(ops.causal_conv(projected, self._conv), projected, self._scan)
        if rank := self._spec.within_group:
            return ops.linear(self._norm_across_ranks(context, mixed, projected, rank), self._out)
        return ops.linear(ops.gated_norm(mixed, projected, self._norm), self._out)

    def _norm_across_ranks(
        self, context: ForwardContext[Value, Weight], mixed: Value, projected: Value, rank: TensorRank
    ) -> Value:
        ops, width = context.ops, self._spec.width
        gated = ops.activate(ops.columns([(projected, range(width)), (mixed, range(width))]), "silu", gated=True)
        normed = ops.norm(context.all_gather(gated, width), self._norm.norm)
        return ops.columns([(normed, range(rank.rank * width, (rank.rank + 1) * width))])
