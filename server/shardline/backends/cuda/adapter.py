"""An adapter as the kernels find it: see `kernels/lora.py`."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from shardline.backends.cuda.trace import Module
from shardline.backends.cuda.weights import Matrix, aligned
from shardline.backends.interface import AdapterWeights, Delta


class PackedAdapter:
    """Owns all that its words point to. Memory is freed in the stream's order, so queued steps may still use it."""

    def __init__(
        self, adapter_weights: AdapterWeights[Matrix], modules: Mapping[Module, int], device: torch.device
    ) -> None:
        self.linears = {
            weight: [_aligned_delta(delta) for delta in deltas] for weight, deltas in adapter_weights.linears.items()
        }
        self.embeddings = {table: aligned(values) for table, values in adapter_weights.embeddings.items()}
        self.norms = adapter_weights.norms
        self.ranks = max((sum(map(_rank, deltas)) for deltas in self.linears.values()), default=0)

        slices = {weight: _slices(deltas) for weight, deltas in self.linears.items()}
        self._words = torch.empty(2 * len(modules) + sum(map(len, slices.values())), dtype=torch.int64, device=device)
        self.address = self._words.data_ptr()
        words = [0] * (2 * len(modules))

        def put(module: Module, first: int, second: int) -> None:
            words[2 * modules[module]], words[2 * modules[module] + 1] = first, second

        for weight, own in slices.items():
            put(("linear", weight), self.address + 8 * len(words), len(self.linears[weight]))
            words += own
        for table, values in self.embeddings.items():
            put(("embedding", table), values.data_ptr(), 0)
        for base, norm in self.norms.items():
            put(("norm", base), norm.weight.data_ptr(), _address(norm.bias))
        # A bit for each module that it changes.
        self.modules = sum(1 << module for module in range(len(modules)) if words[2 * module])
        self._words.copy_(torch.tensor(words, dtype=torch.int64))


def _slices(deltas: list[Delta]) -> list[int]:
    words: list[int] = []
    first_rank = 0
    for delta in deltas:
        words += map(_address, (delta.down, delta.up, delta.keep, delta.shift))
        words += [_rank(delta), first_rank, delta.down.shape[1] if delta.up is None else 0, delta.column, delta.width]
        first_rank += _rank(delta)
    return words


def _rank(delta: Delta) -> int:
    return 0 if delta.up is None else len(delta.down)


def _aligned_delta(delta: Delta) -> Delta:
    up, keep, shift = (None if values is None else aligned(values) for values in (delta.up, delta.keep, delta.shift))
    return replace(delta, down=aligned(delta.down), up=up, keep=keep, shift=shift)


def _address(values: Tensor | None) -> int:
    return 0 if values is None else values.data_ptr()
