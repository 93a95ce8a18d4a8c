"""A checkpoint's tensors before they are read: plain, or quantized all the way to the back end."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shardline.errors import Problem
from shardline.quantization.matrix import Quantized

Shape = tuple[int, ...]

# malloc keeps freed buffers of up to 32 MiB that lie among live ones. Small pieces leave it little to keep.
_PIECE_VALUES = 1 << 18


@dataclass(frozen=True)
class BlockReader:
    """A `read_rows` that takes slices of further dimensions too. Whatever replaces it gives that up, as it must."""

    read: Callable[..., Tensor]

    def __call__(self, *index: slice) -> Tensor:
        return self.read(*index)


@dataclass(frozen=True)
class BlockUnpacker:
    """The same for `unpack`, with rows and inputs."""

    unpack: Callable[[range, range], Quantized]
    inputs: int

    def __call__(self, rows: range) -> Quantized:
        return self.unpack(rows, range(self.inputs))


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: Shape
    dtype: torch.dtype
    read: Callable[[], Tensor]
    read_rows: Callable[[slice], Tensor] | None = None  # absent if a row's values do not lie together
    outputs_first: bool = (
        False  # [outputs, inputs] even in a family that stores the reverse, as quantizers leave a matrix
    )

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def held_bytes(self, dtype: torch.dtype) -> int:
        """Once loaded into a back end of that dtype."""
        return self.count * dtype.itemsize

    def transposed(self) -> "StoredTensor":
        return replace(self, shape=self.shape[::-1], read=lambda: self.read().T, read_rows=None)

    def rows(self, rows: range) -> Tensor:
        index = slice(rows.start, rows.stop)
        return self.read()[index] if self.read_rows is None else self.read_rows(index)

    def block(self, rows: range, *columns: range) -> Tensor:
        """Reads no more than that, if its source allows."""
        index = [slice(run.start, run.stop) for run in (rows, *columns)]
        if isinstance(self.read_rows, BlockReader):
            return self.read_rows(*index)
        return self.rows(rows)[:, *index[1:]]

    def select(self, index: int) -> "StoredTensor":
        """One entry of its first dimension, such as one of a layer's fused experts."""
        entry = StoredTensor(self.name, self.shape[1:], self.dtype, lambda: self.rows(range(index, index + 1))[0])
        if not isinstance(read := self.read_rows, BlockReader):
            return entry
        return replace(entry, read_rows=BlockReader(lambda *rest: read(slice(index, index + 1), *rest)[0]))

    def parts(self) -> Iterator[Tensor | Quantized]:
        """A matrix as `Backend.pack` takes it."""
        return self.pieces(range(self.shape[0]))

    def pieces(self, rows: range, *columns: range) -> Iterator[Tensor]:
        """That block, a few rows at a time."""
        step = 32 * -(-_PIECE_VALUES // (32 * math.prod(self.shape[1:])))
        if self.read_rows is None:
            yield from self.block(rows, *columns).split(step)
        else:
            yield from (self.block(rows[first : first + step], *columns) for first in range(0, len(rows), step))


@dataclass(frozen=True, kw_only=True)
class StoredQuantized(StoredTensor):
    """Its shape is [outputs, inputs], and `read` gives plain values, as an adapter's merge needs them."""

    unpack: Callable[[range], Quantized]  # those rows
    packed_bytes: int
    rows_stand_alone: bool = False  # their scales lie among them, so a few are unpacked as cheaply as many

    def held_bytes(self, dtype: torch.dtype) -> int:
        return self.packed_bytes

    def parts(self) -> Iterator[Tensor | Quantized]:
        rows = range(self.shape[0])
        # A code is a byte, where a plain value has up to four.
        step = 32 * -(-4 * _PIECE_VALUES // (32 * self.shape[1])) if self.rows_stand_alone else len(rows)
        return (self.unpack(rows[first : first + step]) for first in range(0, len(rows), step))

    def unpack_block(self, rows: range, inputs: range) -> Quantized:
        if isinstance(self.unpack, BlockUnpacker):
            return self.unpack.unpack(rows, inputs)
        return self.unpack(rows).for_inputs(inputs)

    def without_bias(self, bias: StoredTensor) -> "StoredQuantized":
        """AutoGPTQ saved a bias of zeros for each layer that has none. That they are zeros shows only on loading."""

        def checked() -> StoredQuantized:
            if bias.read().any():
                raise Problem(
                    f"{bias.name} is not zero, but config.json gives that layer no bias",
                    "Use the config.json that was saved with these weights",
                )
            return self

        unpack = BlockUnpacker(lambda rows, inputs: checked().unpack_block(rows, inputs), self.shape[1])
        return replace(self, read=lambda: checked().read(), unpack=unpack)


class RoundedToInt8(StoredQuantized):
    """Plain in the checkpoint. `read` gives those values, so a back end may round them in its own way."""
