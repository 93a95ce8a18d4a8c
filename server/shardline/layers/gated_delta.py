"""Gated DeltaNet: linear attention whose state is corrected, by the delta rule, towards each token's value."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Self

from msgspec.structs import replace

from shardline.backends.interface import DeltaSettings, GatedNormSettings, Value, Weight
from shardline.checkpoint.slicing import TensorSlice
from shardline.errors import Problem
from shardline.layers.cache import CacheSlot, RecurrentState
from shardline.layers.kind import ForwardContext, Kind, Sublayer
from shardline.layers.parameters import ModuleSpec, NormSpec, Parameters
from shardline.layers.recurrent import conv_module, head_module, load_conv, load_decay
from shardline.layers.tensor_parallel import TensorRank, by_inputs, by_outputs, features


class GatedDelta(Kind, frozen=True, kw_only=True):
    """Its input gives queries, keys and values; the norm's gates `z`; and each head's beta `b` and time step `a`."""

    heads: int  # of values
    key_heads: int
    key_size: int
    value_size: int
    taps: int
    norm: NormSpec
    interleaved: bool = False  # they are stored as `qkvz` and `ba`, each in order of key heads

    def __post_init__(self) -> None:
        if self.key_heads < 1 or self.heads % self.key_heads:
            raise Problem(
                f"config.json has {self.heads} linear-attention value heads over {self.key_heads} key heads",
                "Correct it: the key heads must divide the value heads",
            )

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        return self.heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.keys + self.values

    @property
    def projections(self) -> dict[str, int]:
        """The outputs of each."""
        if self.interleaved:
            return {"qkvz": self.channels + self.values, "ba": 2 * self.heads}
        return {"qkv": self.channels, "z": self.values, "b": self.heads, "a": self.heads}

    def modules(self, hidden_size: int) -> dict[str, ModuleSpec]:
        # An error in a head's decay lasts for as long as its state does.
        modules = {
            name: ModuleSpec((size, hidden_size), precision="high" if name in ("b", "a", "ba") else "any")
            for name, size in self.projections.items()
        }
        modules |= {
            "conv": conv_module(self.channels, self.taps, bias=False),
            "dt_bias": head_module(self.heads),
            "a_log": head_module(self.heads),
            "norm": self.norm.module(self.value_size),
            "out": ModuleSpec((hidden_size, self.values)),
        }
        return {f"delta.{name}": module for name, module in modules.items()}

    def fused_modules(self) -> dict[str, dict[str, Sequence[int]]]:
        if self.interleaved:
            return {}
        rows, qkvz = _deinterleaving(self), self.channels + self.values
        ba = [row - qkvz for row in rows[qkvz:]]
        return {
            "delta.qkvz": {"delta.qkv": rows[: self.channels], "delta.z": rows[self.channels : qkvz]},
            "delta.ba": {"delta.b": ba[: self.heads], "delta.a": ba[self.heads :]},
        }

    def divides(self, ranks: int) -> bool:
        return self.key_heads % ranks == 0

    def describe_split(self) -> str:
        return f"{self.key_heads} linear-attention key heads"

    def split(self, rank: TensorRank) -> tuple[Self, dict[str, TensorSlice]]:
        heads, key_heads = rank.heads(self.heads), rank.heads(self.key_heads)
        keys, values = (features(key_heads, self.key_size), self.keys), (features(heads, self.value_size), self.values)
        slices = dict.fromkeys(("qkv", "conv"), by_outputs(keys, keys, values))
        slices |= dict.fromkeys(("dt_bias", "a_log"), by_outputs((heads, self.heads)))
        # The other projections are in order of key heads throughout.
        for name, size in self.projections.items():
            slices.setdefault(name, by_outputs((features(key_heads, size // self.key_heads), size)))
        slices["out"] = by_inputs(values[0])
        share = replace(self, heads=len(heads), key_heads=len(key_heads))
        return share, {f"delta.{name}": part for name, part in slices.items()}

    def cache(self) -> RecurrentState:
        return RecurrentState(self.channels, self.taps, self.heads, self.key_size, self.value_size)

    def load(self, parameters: Parameters[Weight], slot: CacheSlot, is_last: bool) -> Sublayer[Weight]:
        return _GatedDelta(self, parameters.within("delta"), slot.slot)


class _GatedDelta(Sublayer[Weight]):
    def __init__(self, spec: GatedDelta, parameters: Parameters[Weight], layer: int) -> None:
        self._in = parameters.linear(*spec.projections)
        self._order = _deinterleaving(spec) if spec.interleaved else None
        self._conv = load_conv(parameters, layer)
        betas = spec.channels + spec.values
        self._rule = DeltaSettings(spec.key_heads, load_decay(parameters, betas + spec.heads), betas, layer)
        norm = parameters.norm("norm", spec.norm)
        self._norm = GatedNormSettings(norm, spec.value_size, spec.channels, gate_first=False)
        self._out = parameters.linear("out")

    def __call__(self, context: ForwardContext[Value, Weight], x: Value) -> Value:
        ops = context.ops
        projected = ops.linear(x, self._in)
        if self._order:
            projected = ops.columns([(projected, self._order)])
        mixed = ops.gated_delta(ops.causal_conv(projected, self._conv), projected, self._rule)
        return ops.linear(ops.gated_norm(mixed, projected, self._norm), self._out)


def _deinterleaving(spec: GatedDelta) -> list[int]:
    """The columns of `qkvz` and `ba`, in the order of the four separate projections."""
    sharing, columns = spec.heads // spec.key_heads, list[int]()
    for sizes in ([spec.key_size] * 2 + [sharing * spec.value_size] * 2, [sharing] * 2):
        starts = range(len(columns), len(columns) + spec.key_heads * sum(sizes), sum(sizes))
        for first, end in pairwise(accumulate(sizes, initial=0)):
            columns += (start + column for start in starts for column in range(first, end))
    return columns
