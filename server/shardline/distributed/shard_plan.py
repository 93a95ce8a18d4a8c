"""Which part of the model a rank holds. Each kind of layer splits itself; the vocabulary is split by tokens."""

from dataclasses import replace

from msgspec import structs

from shardline.checkpoint.slicing import TensorSlice
from shardline.checkpoint.weights import Weights
from shardline.distributed.rank import Rank
from shardline.layers.tensor_parallel import TensorRank
from shardline.models.spec import ModelSpec


class ShardPlan:
    def __init__(self, whole: ModelSpec, rank: Rank) -> None:
        self.whole, self.rank = whole, rank
        # The tokens that each rank embeds, and those that it has logits for.
        self.embedded = _tokens(whole.vocab_size + whole.extra_embeddings, rank.count)
        self.predicted = _tokens(whole.vocab_size, rank.count)
        slices = {
            "text.embed": TensorSlice(0, [self.embedded[rank.index]]),
            "text.per_layer.embed": TensorSlice(0, [self.embedded[rank.index]]),
            "text.head": TensorSlice(0, [self.predicted[rank.index]]),
        }
        layers = []
        for index, layer in enumerate(whole.layers):
            share, own = layer.split(TensorRank(rank.index, rank.count))
            layers.append(share)
            slices |= {f"text.layers.{index}.{name}": part for name, part in own.items()}
        self.spec = structs.replace(whole, layers=tuple(layers))
        modules = whole.modules()
        # By canonical module. Every rank holds the others whole.
        self.slices = {module: part for module, part in slices.items() if module in modules}

    def adds_bias(self, part: TensorSlice) -> bool:
        """What is added to a sum must be added once."""
        return part.axis == 0 or self.rank.index == 0

    def weights(self, whole: Weights) -> Weights:
        if self.rank.count == 1:
            return whole
        slices = {f"{module}.weight": part for module, part in self.slices.items()}
        slices |= {f"{module}.bias": part for module, part in self.slices.items() if part.axis == 0}
        others = {f"{module}.bias" for module, part in self.slices.items() if not self.adds_bias(part)}
        kept = {name: tensor for name, tensor in whole.tensors.items() if name not in others}
        return replace(whole, tensors=kept).sliced(slices)


def _tokens(size: int, count: int) -> list[range]:
    """For each rank. They are equally long, as an all-gather needs, so the last ones may overlap."""
    length = -(-size // count)
    starts = (min(index * length, size - length) for index in range(count))
    return [range(start, start + length) for start in starts]
