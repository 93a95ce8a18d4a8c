"""A matrix that reaches the back end quantized."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from shardline.checkpoint.formats import StoredTensor
from shardline.quantized import Quantized


@dataclass(frozen=True, kw_only=True)
class StoredQuantized(StoredTensor):
    """Its shape is [outputs, inputs], and `read` gives plain values, as an adapter's merge needs them."""

    unpack: Callable[[range], Quantized]  # those rows
    packed_bytes: int

    def held_bytes(self, dtype: torch.dtype) -> int:
        return self.packed_bytes
