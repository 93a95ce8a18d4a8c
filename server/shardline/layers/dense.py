"""The ordinary feed-forward network: up, an activation, and down."""

from collections.abc import Sequence
from typing import Self

from msgspec.structs import replace

from shardline.backends.interface import Activation, Value, Weight
from shardline.checkpoint.slicing import TensorSlice
from shardline.layers.cache import CacheSlot
from shardline.layers.kind import ForwardContext, Kind, Sublayer
from shardline.layers.parameters import ModuleSpec, Parameters
from shardline.layers.tensor_parallel import TensorRank, by_inputs, by_outputs


class Dense(Kind, frozen=True, kw_only=True):
    size: int  # the intermediate width
    activation: Activation
    gated: bool = True
    bias: bool = False
    fused: bool = False  # gate and up are stored as one tensor
    name: str = "mlp"  # of its module

    @property
    def up_modules(self) -> tuple[str, ...]:
        parts = ("up",) if not self.gated else ("gate_up",) if self.fused else ("gate", "up")
        return tuple(f"{self.name}.{part}" for part in parts)

    def modules(self, hidden_size: int) -> dict[str, ModuleSpec]:
        up = ModuleSpec((self.size * (1 + (self.gated and self.fused)), hidden_size), self.bias)
        return dict.fromkeys(self.up_modules, up) | {
            f"{self.name}.down": ModuleSpec((hidden_size, self.size), self.bias)
        }

    def fused_modules(self) -> dict[str, dict[str, Sequence[int]]]:
        halves = range(self.size), range(self.size, 2 * self.size)
        is_split = self.gated and not self.fused
        return {f"{self.name}.gate_up": dict(zip(self.up_modules, halves, strict=True))} if is_split else {}

    def divides(self, ranks: int) -> bool:
        return ranks <= self.size

    def split(self, rank: TensorRank) -> tuple[Self, dict[str, TensorSlice]]:
        width = rank.width(self.size)
        section = width, self.size
        return replace(self, size=len(width)), {
            f"{self.name}.gate": by_outputs(section),
            f"{self.name}.up": by_outputs(section),
            f"{self.name}.gate_up": by_outputs(section, section),
            f"{self.name}.down": by_inputs(width),
        }

    def load(self, parameters: Parameters[Weight], slot: CacheSlot, is_last: bool) -> Sublayer[Weight]:
        return Mlp(self, parameters)


class Mlp(Sublayer[Weight]):
    def __init__(self, spec: Dense, parameters: Parameters[Weight]) -> None:
        self._spec = spec
        self._up = parameters.linear(*spec.up_modules)
        self._down = parameters.linear(f"{spec.name}.down")

    def __call__(self, context: ForwardContext[Value, Weight], x: Value) -> Value:
        ops, spec = context.ops, self._spec
        return ops.linear(ops.activate(ops.linear(x, self._up), spec.activation, spec.gated), self._down)
