"""A native model's tensors by canonical name, ready to be read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from loguru import logger
from torch import Tensor

from shardline.checkpoint.slicing import TensorSlice
from shardline.quantization.stored import StoredTensor

EMBED, HEAD = "text.embed.weight", "text.head.weight"


@dataclass(frozen=True)
class Weights:
    """Exactly the spec's tensors, by canonical name; but without a head if that is the embedding."""

    tensors: Mapping[str, StoredTensor]
    stores_tied_head: bool = False  # the config ties the head, yet both are stored

    def held_bytes(self, dtype: torch.dtype) -> int:
        held = (tensor for name, tensor in self.tensors.items() if not (self.stores_tied_head and name == HEAD))
        return sum(tensor.held_bytes(dtype) for tensor in held)

    def read(self, name: str) -> Tensor:
        """Plain values, even of a quantized matrix."""
        return self.tensors[name].read()

    def parameter(self, module: str, parameter: str) -> Tensor | None:
        """That module's "weight" or "bias", if it has one."""
        name = f"{module}.{parameter}"
        name = EMBED if name == HEAD and HEAD not in self.tensors else name
        return self.read(name) if name in self.tensors else None

    def sliced(self, slices: Mapping[str, TensorSlice]) -> "Weights":
        tensors = {name: slices[name].of(tensor) if name in slices else tensor for name, tensor in self.tensors.items()}
        return replace(self, tensors=tensors)

    def without_duplicate_head(self) -> "Weights":
        """Drops a stored head that is the tied embedding again. One that differs is used, as transformers does."""
        if not self.stores_tied_head:
            return self
        embed, head = self.tensors[EMBED], self.tensors[HEAD]
        rows = range(head.shape[0])
        if embed.shape == head.shape and all(map(torch.equal, embed.pieces(rows), head.pieces(rows))):
            return Weights({name: tensor for name, tensor in self.tensors.items() if name != HEAD})
        logger.warning("config.json ties the output head to the embedding, but the stored head differs; using it")
        return Weights(self.tensors)
