"""The slice of a stored tensor that one rank reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from shardline.quantization.matrix import Quantized
from shardline.quantization.stored import StoredQuantized, StoredTensor


@dataclass(frozen=True)
class TensorSlice:
    """Some ranges of a tensor's outputs (axis 0), joined in order; or one range of its inputs (axis 1)."""

    axis: Literal[0, 1]
    ranges: Sequence[range]

    def of(self, tensor: StoredTensor) -> StoredTensor:
        shape = (*tensor.shape[: self.axis], sum(map(len, self.ranges)), *tensor.shape[self.axis + 1 :])

        def read(rows: slice = slice(None)) -> Tensor:
            wanted = range(shape[0])[rows]
            if self.axis:
                return tensor.block(wanted, self._inputs)
            return torch.cat([tensor.rows(run) for run in self._rows(wanted)])

        sliced = replace(tensor, shape=shape, read=read, read_rows=read if tensor.read_rows else None)
        if not (isinstance(tensor, StoredQuantized) and isinstance(sliced, StoredQuantized)):
            return sliced
        return replace(
            sliced, unpack=self._unpack(tensor), packed_bytes=sliced.packed_bytes * sliced.count // tensor.count
        )

    def _unpack(self, whole: StoredQuantized) -> Callable[[range], Quantized]:
        if self.axis:
            return lambda rows: whole.unpack_block(rows, self._inputs)
        return lambda rows: Quantized.joined([whole.unpack(run) for run in self._rows(rows)])

    @property
    def _inputs(self) -> range:
        (inputs,) = self.ranges
        return inputs

    def _rows(self, rows: range) -> list[range]:
        """Where those rows of the slice are in the whole."""
        runs, first = [], 0
        for run in self.ranges:
            runs.append(run[max(0, rows.start - first) : max(0, rows.stop - first)])
            first += len(run)
        return [run for run in runs if run] or [range(0)]
