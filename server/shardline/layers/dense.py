"""The ordinary feed-forward network: up, an activation, and down."""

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

    @property
    def up_modules(self) -> tuple[str, ...]:
        return ("mlp.up",) if not self.gated else ("mlp.gate_up",) if self.fused else ("mlp.gate", "mlp.up")

    def modules(self, hidden_size: int) -> dict[str, ModuleSpec]:
        up = ModuleSpec((self.size * (1 + (self.gated and self.fused)), hidden_size), self.bias)
        return dict.fromkeys(self.up_modules, up) | {"mlp.down": ModuleSpec((hidden_size, self.size), self.bias)}

    def divides(self, ranks: int) -> bool:
        return ranks <= self.size

    def split(self, rank: TensorRank) -> tuple[Self, dict[str, TensorSlice]]:
        width = rank.width(self.size)
        section = width, self.size
        return replace(self, size=len(width)), {
            "mlp.gate": by_outputs(section),
            "mlp.up": by_outputs(section),
            "mlp.gate_up": by_outputs(section, section),
            "mlp.down": by_inputs(width),
        }

    def load(self, parameters: Parameters[Weight], slot: CacheSlot, is_last: bool) -> Sublayer[Weight]:
        return Mlp(self, parameters)


class Mlp(Sublayer[Weight]):
    def __init__(self, spec: Dense, parameters: Parameters[Weight]) -> None:
        self._spec = spec
        self._up = parameters.linear(*spec.up_modules)
        self._down = parameters.linear("mlp.down")

    def __call__(self, context: ForwardContext[Value, Weight], x: Value) -> Value:
        ops, spec = context.ops, self._spec
        return ops.linear(ops.activate(ops.linear(x, self._up), spec.activation, spec.gated), self._down)
