"""An adapter as the kernels take it: for each site in the recording, the address of its change there."""

from collections.abc import Hashable
from ctypes import Structure, addressof, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardline.backends.cpu import abi
from shardline.backends.cpu.arena import Arena
from shardline.backends.interface import AdapterWeights, Delta, Norm

# A replaced matrix is cut into pieces of so many outputs, for the threads to share.
_DENSE_OUTPUTS = 1024


class Sites:
    """Numbers the places that an adapter can change, as a recording meets them."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def __len__(self) -> int:
        return len(self._numbers)

    def number(self, target: Hashable, as_table: bool = False) -> int:
        """A tied matrix is two sites: a table and a product."""
        return self._numbers.setdefault((target, as_table), len(self._numbers))


def norm_weights(norm: Norm, site: int, kept: list[object]) -> int:
    """The address of the kernels' form, whose owners join `kept`."""
    bias = torch.zeros_like(norm.weight) if norm.bias is None else norm.bias
    weights = abi.NormWeights(norm.weight.data_ptr(), bias.data_ptr(), site, norm.eps, norm.centered)
    kept.append((weights, norm.weight, bias))
    return addressof(weights)


class PackedAdapter:
    def __init__(self, adapter_weights: AdapterWeights[Any], sites: Sites) -> None:
        self._arena = Arena(chunk_bytes=32 << 20)
        self._kept: list[object] = []
        self._table = (c_size_t * len(sites))()
        self.address = addressof(self._table)
        for norm, own in adapter_weights.norms.items():
            self._table[sites.number(norm)] = norm_weights(own, 0, self._kept)
        for table, rows in adapter_weights.embeddings.items():
            self._table[sites.number(table, as_table=True)] = self._keep(c_void_p(self._store(rows)))
        # In the order of their use, so that a step reads the arena front to back.
        for weight in sorted(adapter_weights.linears, key=sites.number):
            pieces = [self._piece(part) for delta in adapter_weights.linears[weight] for part in _split(delta)]
            array = (abi.Piece * len(pieces))(*pieces)
            self._table[sites.number(weight)] = self._keep(abi.Pieces(self._keep(array), len(pieces)))

    def _piece(self, delta: Delta) -> abi.Piece:
        rank, inputs = delta.down.shape
        ranks, depth = rank + -rank % abi.RANK_BLOCK, abi.padded(inputs)
        down = functional.pad(delta.down, (0, depth - inputs, 0, ranks - rank))
        down = down.view(ranks // abi.RANK_BLOCK, abi.RANK_BLOCK, depth // abi.ALIGN, abi.ALIGN).transpose(1, 2)
        up = None
        if delta.up is not None:
            up = functional.pad(delta.up, (0, ranks - rank, 0, -delta.width % abi.ALIGN))
            up = up.reshape(len(up) // abi.ALIGN, abi.ALIGN, ranks).transpose(1, 2)
        return abi.Piece(*map(self._store, (down, up, delta.keep, delta.shift)), ranks, delta.column, delta.width)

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
