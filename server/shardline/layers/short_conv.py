"""LFM2's mixer: a causal convolution over a few tokens, with a gate on each side."""

from typing import Self

from msgspec.structs import replace

from shardline.backends.interface import Value, Weight
from shardline.checkpoint.slicing import TensorSlice
from shardline.layers.cache import CacheSlot, RecurrentState
from shardline.layers.kind import ForwardContext, Kind, Sublayer
from shardline.layers.parameters import ModuleSpec, Parameters
from shardline.layers.recurrent import conv_module, load_conv
from shardline.layers.tensor_parallel import TensorRank, by_inputs, by_outputs, features


class ShortConv(Kind, frozen=True, kw_only=True):
    """Its input gives the gate before the convolution, the gate after it, and the values."""

    channels: int
    taps: int
    bias: bool = False

    def modules(self, hidden_size: int) -> dict[str, ModuleSpec]:
        return {
            "conv.in": ModuleSpec((3 * self.channels, hidden_size), self.bias),
            "conv.conv": conv_module(self.channels, self.taps, self.bias),
            "conv.out": ModuleSpec((hidden_size, self.channels), self.bias),
        }

    def divides(self, ranks: int) -> bool:
        """Evenly, since the router counts one size of state for all ranks."""
        return self.channels % ranks == 0

    def describe_split(self) -> str:
        return f"{self.channels} convolution channels"

    def split(self, rank: TensorRank) -> tuple[Self, dict[str, TensorSlice]]:
        channels = rank.heads(self.channels)
        section = channels, self.channels
        return replace(self, channels=len(channels)), {
            "conv.in": by_outputs(section, section, section),
            "conv.conv": by_outputs(section),
            "conv.out": by_inputs(channels),
        }

    def cache(self) -> RecurrentState:
        return RecurrentState(self.channels, self.taps)

    def load(self, parameters: Parameters[Weight], slot: CacheSlot, is_last: bool) -> Sublayer[Weight]:
        return _ShortConv(self, parameters.within("conv"), slot.slot)


class _ShortConv(Sublayer[Weight]):
    def __init__(self, spec: ShortConv, parameters: Parameters[Weight], layer: int) -> None:
        self._thirds = [features(range(third, third + 1), spec.channels) for third in range(3)]
        self._in = parameters.linear("in")
        self._conv = load_conv(parameters, layer, silu=False)
        self._out = parameters.linear("out")

    def __call__(self, context: ForwardContext[Value, Weight], x: Value) -> Value:
        ops, (first, second, third) = context.ops, self._thirds
        projected = ops.linear(x, self._in)
        gated = ops.activate(ops.columns([(projected, [*first, *third])]), "identity", gated=True)
        mixed = ops.causal_conv(gated, self._conv)
        gated = ops.activate(ops.columns([(projected, second), (mixed, first)]), "identity", gated=True)
        return ops.linear(gated, self._out)
