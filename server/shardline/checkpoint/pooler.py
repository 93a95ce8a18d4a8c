"""How a model that does not generate turns its tokens' outputs into one vector: an embedding, or a logit a label."""

import re
from collections.abc import Collection
from typing import Literal

from msgspec import Struct

from shardline.quantization.stored import Shape

# By sentence-transformers' names.
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def module_weights(files: Collection[str]) -> dict[str, str]:
    """The weight file of each of sentence-transformers' modules that has one, such as 2_Dense, by its folder."""
    names = ("pytorch_model.bin", "model.safetensors")  # the later one wins
    found = (re.fullmatch(rf"([0-9]+_[^/]+)/{re.escape(name)}", file) for name in names for file in sorted(files))
    return {match[1]: match[0] for match in found if match and "modules.json" in files}


class Linear(Struct, frozen=True, tag=True):
    module: str
    inputs: int
    outputs: int
    bias: bool = True
    activation: str = "identity"
    residual: bool = False  # the input is added to the result


class LayerNorm(Struct, frozen=True, tag=True):
    module: str
    size: int
    eps: float
    bias: bool = True


class Normalize(Struct, frozen=True, tag=True):
    pass


class Truncate(Struct, frozen=True, tag=True):
    size: int


class LogitScore(Struct, frozen=True, tag=True):
    """A language model as a reranker: the logit of its "yes", less that of its "no"."""

    true_token: int
    false_token: int | None


HeadLayer = Linear | LayerNorm | Normalize | Truncate | LogitScore


class Pooler(Struct, frozen=True):
    modes: tuple[Mode, ...]  # their results lie side by side
    head: tuple[HeadLayer, ...] = ()
    folders: tuple[str, ...] = ()  # hold the head's tensors, if the model's own files do not

    @property
    def reads_logits(self) -> bool:
        """Rather than the last hidden states."""
        return any(isinstance(layer, LogitScore) for layer in self.head)

    @property
    def reads_one_token(self) -> bool:
        return self.modes in (("cls",), ("lasttoken",))

    def tensor_shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for layer in self.head:
            if isinstance(layer, Linear | LayerNorm):
                shape = (layer.outputs, layer.inputs) if isinstance(layer, Linear) else (layer.size,)
                shapes[f"{layer.module}.weight"] = shape
                shapes |= {f"{layer.module}.bias": shape[:1]} if layer.bias else {}
        return shapes
