"""What every kind of mixer and feed-forward network provides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, Self

from msgspec import Struct

from shardline.backends.interface import Ops, Value, Weight
from shardline.checkpoint.slicing import TensorSlice
from shardline.layers.cache import CacheSlot, CacheSpec
from shardline.layers.parameters import ModuleSpec, Parameters
from shardline.layers.rotary import Rope
from shardline.layers.tensor_parallel import TensorRank


@dataclass(frozen=True)
class ForwardContext(Generic[Value, Weight]):
    """What all layers of one forward pass share."""

    ops: Ops[Value, Weight]
    cos_sin: Mapping[Rope, Value]
    all_reduce: Callable[[Value, int], Value]  # sums a value of that width over the ranks
    all_gather: Callable[[Value, int], Value]  # puts all ranks' values of that width side by side


class Sublayer(Generic[Weight]):
    """A kind with its weights loaded."""

    # In the last layer, a mixer may give results only for the tokens whose logits are wanted.
    drops_tokens = False
    # It sums the ranks' shares itself, and gives the whole result.
    reduces = False

    def __call__(self, context: ForwardContext[Value, Weight], x: Value) -> Value:
        """This rank's share of the result. The layer sums the shares."""
        raise NotImplementedError

    def add_to_residual(self, ops: Ops[Value, Weight], residual: Value, result: Value) -> Value:
        return ops.add(residual, result)


class Kind(Struct, frozen=True, tag=True):
    """Plain data, which the start-up cache stores. Modules are named within their layer, such as `attn.q`."""

    # It takes the residual stream as it is, and has its own norms in place of the one before it.
    normalizes: ClassVar[bool] = False

    def modules(self, hidden_size: int) -> dict[str, ModuleSpec]:
        raise NotImplementedError

    def unused_modules(self) -> tuple[str, ...]:
        """What a checkpoint or an adapter may have, to no effect."""
        return ()

    def fused_modules(self) -> dict[str, dict[str, Sequence[int]]]:
        """What an adapter may have in place of several of its modules, with the rows of each."""
        return {}

    def divides(self, ranks: int) -> bool:
        """Whether so many ranks can split it."""
        raise NotImplementedError

    def describe_split(self) -> str | None:
        """What the number of ranks has to divide, in words."""
        return None

    def split(self, rank: TensorRank) -> tuple[Self, dict[str, TensorSlice]]:
        """That rank's share, and its slice of each module that it does not hold whole."""
        raise NotImplementedError

    def cache(self) -> CacheSpec | None:
        return None

    def extra_activations(self, hidden_size: int) -> int:
        """Values that a step holds for each token, if they can be many more than a dense layer's."""
        return 0

    def ropes(self) -> tuple[Rope, ...]:
        return ()

    def load(self, parameters: Parameters[Weight], slot: CacheSlot, is_last: bool) -> Sublayer[Weight]:
        raise NotImplementedError
