"""Hands a checkpoint's matrices to a back end, a few rows at a time."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

from torch import Tensor

from shardline.quantization.matrix import Quantized
from shardline.quantization.stored import RoundedToInt8, StoredTensor

Weight_co = TypeVar("Weight_co", covariant=True)
PackPlain = Callable[[Iterable[Tensor], tuple[int, int], Tensor | None], Weight_co]


class Packing(Protocol[Weight_co]):
    def pack(self, parts: Iterable[Tensor | Quantized], shape: tuple[int, int], bias: Tensor | None) -> Weight_co:
        """A matrix of `shape`, [outputs, inputs], from `parts` of its rows. It holds one part at a time."""

    @property
    def pack_int8(self) -> PackPlain[Weight_co] | None:
        """Like `pack`, if it has a way of its own to round plain rows to 8 bits."""


def pack_stored(backend: Packing[Weight_co], tensors: Sequence[StoredTensor], bias: Tensor | None) -> Weight_co:
    """One matrix with the outputs of all `tensors`."""
    shape = sum(tensor.shape[0] for tensor in tensors), tensors[0].shape[1]
    if backend.pack_int8 and all(isinstance(tensor, RoundedToInt8) for tensor in tensors):
        pieces = (piece for tensor in tensors for piece in tensor.pieces(range(tensor.shape[0])))
        return backend.pack_int8(pieces, shape, bias)
    return backend.pack((part for tensor in tensors for part in tensor.parts()), shape, bias)
