"""A matrix that reaches the back end quantized."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from shardline.checkpoint.formats import StoredTensor
from shardline.problem import Problem
from shardline.quantized import Quantized


@dataclass(frozen=True, kw_only=True)
class StoredQuantized(StoredTensor):
    """Its shape is [outputs, inputs], and `read` gives plain values, as an adapter's merge needs them."""

    unpack: Callable[[range], Quantized]  # those rows
    packed_bytes: int

    def held_bytes(self, dtype: torch.dtype) -> int:
        return self.packed_bytes

    def without_bias(self, bias: StoredTensor) -> "StoredQuantized":
        """AutoGPTQ saved a bias of zeros for each layer that has none. That they are zeros shows only on loading."""

        def checked() -> StoredQuantized:
            if bias.read().any():
                raise Problem(
                    f"{bias.name} is not zero, but config.json gives that layer no bias",
                    "Use the config.json that was saved with these weights",
                )
            return self

        return replace(self, read=lambda: checked().read(), unpack=lambda rows: checked().unpack(rows))
