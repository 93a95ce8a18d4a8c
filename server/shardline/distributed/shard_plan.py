"""Which part of the model a rank holds.

A block's first products are cut by outputs, so that a rank has some heads and some of the feed-forward network's
units to itself. Its last products are cut by inputs, and their results summed. The vocabulary is cut by tokens.
"""

from dataclasses import replace
from itertools import accumulate

from shardline.checkpoint.slicing import TensorSlice
from shardline.checkpoint.weights import Weights
from shardline.distributed.rank import Rank
from shardline.models.spec import ModelSpec
from shardline.quantization.matrix import BLOCK

# The commonest size of a quantized group.
_GROUP = 128


class ShardPlan:
    def __init__(self, whole: ModelSpec, rank: Rank) -> None:
        self.whole, self.rank = whole, rank
        heads, kv_heads = whole.heads // rank.count, max(whole.kv_heads // rank.count, 1)
        first_kv_head = rank.index * whole.kv_heads // rank.count
        self.kv_heads = range(first_kv_head, first_kv_head + kv_heads)
        self.embedded = _tokens(whole.vocab_size + whole.extra_embeddings, rank.count)
        self.predicted = _tokens(whole.vocab_size, rank.count)
        queries = range(rank.index * heads * whole.head_size, (rank.index + 1) * heads * whole.head_size)
        keys = range(self.kv_heads.start * whole.head_size, self.kv_heads.stop * whole.head_size)
        units = _units(whole.mlp_size, rank)
        self.spec = replace(whole, heads=heads, kv_heads=kv_heads, mlp_size=len(units))

        all_keys = whole.kv_heads * whole.head_size
        block = {
            **dict.fromkeys(("attn.q", "cross.q"), TensorSlice(0, [queries])),
            **dict.fromkeys(("attn.k", "attn.v"), TensorSlice(0, [keys])),
            "attn.qkv": _fused((queries, keys, keys), (whole.heads * whole.head_size, all_keys)),
            **dict.fromkeys(("attn.o", "cross.o"), TensorSlice(1, [queries])),
            **dict.fromkeys(("mlp.gate", "mlp.up"), TensorSlice(0, [units])),
            "mlp.gate_up": _fused((units, units), (whole.mlp_size,)),
            "mlp.down": TensorSlice(1, [units]),
        }
        cuts = {f"text.layers.{i}.{name}": cut for i in range(len(whole.layers)) for name, cut in block.items()}
        cuts["text.embed"] = TensorSlice(0, [self.embedded[rank.index]])
        cuts["text.head"] = TensorSlice(0, [self.predicted[rank.index]])
        shapes = whole.tensor_shapes()
        # By canonical module. Every rank holds the others whole.
        self.cuts = {module: cut for module, cut in cuts.items() if f"{module}.weight" in shapes}

    def adds_bias(self, cut: TensorSlice) -> bool:
        """What is added to a sum must be added once."""
        return cut.axis == 0 or self.rank.index == 0

    def weights(self, whole: Weights) -> Weights:
        if self.rank.count == 1:
            return whole
        cuts = {f"{module}.weight": cut for module, cut in self.cuts.items()}
        cuts |= {f"{module}.bias": cut for module, cut in self.cuts.items() if cut.axis == 0}
        others = {f"{module}.bias" for module, cut in self.cuts.items() if not self.adds_bias(cut)}
        kept = {name: tensor for name, tensor in whole.tensors.items() if name not in others}
        return replace(whole, tensors=kept).sliced(cuts)


def _fused(parts: tuple[range, ...], widths: tuple[int, ...]) -> TensorSlice:
    """`widths` are those of the whole tensor's sections, but for the last."""
    starts = accumulate(widths, initial=0)
    return TensorSlice(
        0, [range(start + part.start, start + part.stop) for start, part in zip(starts, parts, strict=True)]
    )


def _units(size: int, rank: Rank) -> range:
    """Cut between quantized groups, unless that would leave the ranks too unequal."""
    fitting = (step for step in (_GROUP, BLOCK) if size % (step * rank.count) == 0 or size >= 8 * step * rank.count)
    step = next(fitting, 1)
    steps = -(-size // step)
    return range(steps * rank.index // rank.count * step, min(steps * (rank.index + 1) // rank.count * step, size))


def _tokens(size: int, count: int) -> list[range]:
    """For each rank. They are equally long, as a gather needs, so the last ones may overlap."""
    length = -(-size // count)
    starts = (min(index * length, size - length) for index in range(count))
    return [range(start, start + length) for start in starts]
