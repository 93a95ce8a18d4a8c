"""One tensor of a GGUF file, and the ways to undo what llama.cpp's converter did to it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from shardline.checkpoint.stamps import Stamp, check_unchanged
from shardline.checkpoint.weight_files import read_values
from shardline.errors import Problem
from shardline.quantization.formats.ggml import PACKED
from shardline.quantization.matrix import Quantized
from shardline.quantization.stored import Shape, StoredQuantized, StoredTensor

FETCH_AGAIN = "Download or copy that file again"
PLAIN = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16, Type.F64: torch.float64}


def corrupt(path: object, what: str) -> Problem:
    return Problem(f"{path} is not a readable GGUF file ({what})", FETCH_AGAIN)


@dataclass(frozen=True, eq=False)
class GgufTensor:
    name: str  # in the file
    type: Type
    shape: Shape  # in torch's order
    path: Path
    listed: Stamp | None
    start: int
    rows: Tensor | None = None  # the stored row for each of ours
    inputs: Tensor | None = None  # the input that each stored column multiplies
    factor: "GgufTensor | None" = None  # NVFP4's scale for a whole matrix
    compute: Callable[[], Tensor] | None = None  # gives its values, in place of the file's

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def stored_bytes(self) -> int:
        values, size = gguf.GGML_QUANT_SIZES[self.type]
        return self.count * size // values

    @property
    def stays_packed(self) -> bool:
        if self.type == Type.NVFP4 and self.inputs is not None:
            return False  # columns move in runs that are longer than its groups
        return self.type.name in PACKED and len(self.shape) == 2 and self.compute is None

    def entry(self, index: int) -> "GgufTensor":
        """Of its first dimension, such as one expert."""
        if self.compute is not None:
            return self.computed(lambda values: values[index], self.shape[1:])
        factor = self.factor and self.factor.take(torch.tensor([index]))
        start = self.start + index * self.stored_bytes // self.shape[0]
        return replace(self, shape=self.shape[1:], start=start, factor=factor)

    def take(self, rows: Tensor) -> "GgufTensor":
        """Blocks lie within rows, so this is exact for every type."""
        if rows.max() >= self.shape[0]:
            raise ValueError(f"{self.name} has only {self.shape[0]} rows")
        shape = (len(rows), *self.shape[1:])
        if self.compute is not None:
            return self.computed(lambda values: values[rows], shape)
        return replace(self, shape=shape, rows=rows if self.rows is None else self.rows[rows])

    def computed(self, change: Callable[[Tensor], Tensor], shape: Shape | None = None) -> "GgufTensor":
        """It is then read whole, and not packed."""
        own = self.shape if shape is None else shape
        return replace(self, shape=own, inputs=None, compute=lambda: change(self.read().float()).reshape(own))

    def reshaped(self, *shape: int) -> "GgufTensor":
        """One size may be -1."""
        return self.computed(lambda values: values, tuple(torch.empty(self.shape, device="meta").view(shape).shape))

    def read(self, index: slice = slice(None)) -> Tensor:
        if self.compute is not None:
            return self.compute()[index]
        data = self._read_bytes(range(self.shape[0])[index])
        if self.type in PLAIN:
            values = data.view(PLAIN[self.type])
        else:
            values = torch.from_numpy(gguf.dequantize(data.numpy(), self.type))
        values = self._finite(values).view(-1, *self.shape[1:])
        values = values * self.factor.read() if self.factor else values
        return values if self.inputs is None else values[:, self.inputs.argsort()]

    def stored(self, name: str) -> StoredTensor:
        dtype = torch.float32 if self.compute else PLAIN.get(self.type, torch.float32)
        if not self.stays_packed:
            return StoredTensor(name, self.shape, dtype, self.read, None if self.compute else self.read, True)
        size = int(self.count * PACKED[self.type.name].bits / 8)
        return StoredQuantized(
            name,
            self.shape,
            dtype,
            self.read,
            self.read,
            True,
            unpack=self._unpack,
            packed_bytes=size,
            rows_stand_alone=True,
        )

    def _unpack(self, rows: range) -> Quantized:
        blocks = self._read_bytes(rows).unflatten(1, (-1, gguf.GGML_QUANT_SIZES[self.type][1]))
        matrix = PACKED[self.type.name].unpack(blocks)
        for scales in (matrix.scales, matrix.minimum_scales):
            if scales is not None:
                self._finite(scales)
        matrix = replace(matrix, factor=float(self.factor.read())) if self.factor else matrix
        return matrix if self.inputs is None else matrix.reordered(self.inputs, self.shape[1])

    def _read_bytes(self, rows: range) -> Tensor:
        """uint8, [rows, bytes]."""
        wanted, width = None, self.stored_bytes // self.shape[0]
        if self.rows is not None:
            wanted = self.rows[rows.start : rows.stop]
            rows = range(int(wanted.min()), int(wanted.max()) + 1)
        data = read_values(self.path, self.start + rows.start * width, len(rows) * width, torch.uint8).view(-1, width)
        check_unchanged(self.path, self.listed)
        return data if wanted is None else data[wanted - rows.start]

    def _finite(self, values: Tensor) -> Tensor:
        """The format has no checksum. This is what damaged data most often shows."""
        if values.numel() and not all(extreme.isfinite() for extreme in values.aminmax()):
            raise corrupt(self.path, f"{self.name} has values that are not finite")
        return values
