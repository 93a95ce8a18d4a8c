"""How layers are split over ranks.

A sublayer's first linear layers are sliced by outputs, so that a rank has some heads or some of the intermediate
width to itself. Its last one is sliced by inputs, and the ranks' results are summed.
"""

from itertools import accumulate
from typing import NamedTuple

from shardline.checkpoint.slicing import TensorSlice
from shardline.quantization.matrix import BLOCK

# The commonest size of a quantized group.
_GROUP = 128


class TensorRank(NamedTuple):
    rank: int
    ranks: int

    def heads(self, count: int) -> range:
        """Ranks have as many heads each. If there are too few, several ranks hold the same one."""
        first = self.rank * count // self.ranks
        return range(first, first + max(count // self.ranks, 1))

    def width(self, size: int) -> range:
        """Sliced between quantized groups, unless that would leave the ranks too unequal."""
        fitting = (step for step in (_GROUP, BLOCK) if size % (step * self.ranks) == 0 or size >= 8 * step * self.ranks)
        step = next(fitting, 1)
        steps = -(-size // step)
        first, last = (steps * rank // self.ranks * step for rank in (self.rank, self.rank + 1))
        return range(first, min(last, size))


def divides_heads(heads: int, kv_heads: int, ranks: int) -> bool:
    return heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)


def features(heads: range, head_size: int) -> range:
    return range(heads.start * head_size, heads.stop * head_size)


def by_outputs(*sections: tuple[range, int]) -> TensorSlice:
    """A fused tensor has several sections. Each is given as the rank's part and the whole section's size."""
    starts = accumulate((size for _, size in sections), initial=0)
    return TensorSlice(
        0, [range(start + part.start, start + part.stop) for start, (part, _) in zip(starts, sections, strict=False)]
    )


def by_inputs(inputs: range) -> TensorSlice:
    return TensorSlice(1, [inputs])
