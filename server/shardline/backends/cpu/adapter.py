"""An adapter as the kernels take it: for each module of the model, the address of its weights for it."""

from collections.abc import Hashable
from ctypes import Structure, addressof, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardline.backends.cpu import abi, bindings
from shardline.backends.cpu.arena import Arena
from shardline.backends.cpu.bindings import ALIGN, RANK_BLOCK
from shardline.backends.interface import AdapterWeights, Delta, Norm

# A replaced matrix is cut into slices of so many outputs, for the threads to share.
_DENSE_OUTPUTS = 1024


class ModuleIds:
    """Numbers the modules that an adapter can change, as a recording meets them."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def __len__(self) -> int:
        return len(self._numbers)

    def number(self, target: Hashable, as_embedding: bool = False) -> int:
        """A tied matrix is two modules: an embedding and a linear layer."""
        return self._numbers.setdefault((target, as_embedding), len(self._numbers))


def norm_weights(norm: Norm, module: int, kept: list[object]) -> int:
    """The address of the kernels' form, whose owners join `kept`."""
    bias = torch.zeros_like(norm.weight) if norm.bias is None else norm.bias
    weights = bindings.NormWeights(
        weight=norm.weight.data_ptr(), bias=bias.data_ptr(), module=module, eps=norm.eps, centered=norm.centered
    )
    kept.append((weights, norm.weight, bias))
    return addressof(weights)


class PackedAdapter:
    def __init__(self, adapter_weights: AdapterWeights[Any], modules: ModuleIds) -> None:
        self._arena = Arena(chunk_bytes=32 << 20)
        self._kept: list[object] = []
        self._table = (c_size_t * len(modules))()
        self.address = addressof(self._table)
        for norm, own in adapter_weights.norms.items():
            self._table[modules.number(norm)] = norm_weights(own, 0, self._kept)
        for table, rows in adapter_weights.embeddings.items():
            self._table[modules.number(table, as_embedding=True)] = self._keep(c_void_p(self._store(rows)))
        # In the order of their use, so that a step reads the arena front to back.
        for weight in sorted(adapter_weights.linears, key=modules.number):
            slices = [self._slice(part) for delta in adapter_weights.linears[weight] for part in _split(delta)]
            array = (bindings.LoraSlice * len(slices))(*slices)
            self._table[modules.number(weight)] = self._keep(
                bindings.LoraSlices(slices=self._keep(array), count=len(slices))
            )

    def _slice(self, delta: Delta) -> bindings.LoraSlice:
        rank, inputs = delta.down.shape
        ranks, depth = rank + -rank % RANK_BLOCK, abi.padded(inputs)
        down = functional.pad(delta.down, (0, depth - inputs, 0, ranks - rank))
        down = down.view(ranks // RANK_BLOCK, RANK_BLOCK, depth // ALIGN, ALIGN).transpose(1, 2)
        up = None
        if delta.up is not None:
            up = functional.pad(delta.up, (0, ranks - rank, 0, -delta.width % ALIGN))
            up = up.reshape(len(up) // ALIGN, ALIGN, ranks).transpose(1, 2)
        return bindings.LoraSlice(
            down=self._store(down),
            up=self._store(up),
            keep=self._store(delta.keep),
            shift=self._store(delta.shift),
            rank=ranks,
            column=delta.column,
            width=delta.width,
        )

    def _store(self, values: Tensor | None) -> int | None:
        if values is None:
            return None
        memory = self._arena.take(max(values.numel(), 1), values.dtype)  # an address even for a rank of zero
        memory[: values.numel()].view(values.shape).copy_(values)
        return memory.data_ptr()

    def _keep(self, value: Structure | Any) -> int:
        self._kept.append(value)
        return addressof(value)


def _split(delta: Delta) -> list[Delta]:
    if delta.up is not None:
        return [delta]

    def part(values: Tensor | None, start: int) -> Tensor | None:
        return None if values is None else values[start : start + _DENSE_OUTPUTS]

    return [
        Delta(
            delta.down[at : at + _DENSE_OUTPUTS], None, part(delta.keep, at), part(delta.shift, at), delta.column + at
        )
        for at in range(0, delta.width, _DENSE_OUTPUTS)
    ]
