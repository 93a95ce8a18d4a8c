"""What a format's file provides, and what it has to work with."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from shardline.errors import Problem
from shardline.quantization.matrix import BITS, Code, Quantized
from shardline.quantization.stored import BlockUnpacker, Shape, StoredQuantized, StoredTensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float8_e8m0fnu)
INTEGER_CODES: dict[int, Code] = {4: "int4", 8: "int8"}
# For activations and the cache, which Shardline does not round as the checkpoint would have it.
OTHER_SCALES = ("input_scale", "output_scale", "activation_scale", "kv_scale", "q_scale", "k_scale", "v_scale")


class Unsupported(Exception):
    """Names a variant of a format that cannot be read."""


@dataclass(frozen=True)
class Format:
    description: str
    flags: tuple[str, ...]  # the values of --quantize that agree with it
    matrix: Callable[["Module"], StoredTensor | None]  # None for a module that is not quantized
    unused: tuple[str, ...] = ()  # the last parts of names to pass over


class ScaleGrid(NamedTuple):
    """All of a matrix but its codes."""

    scales: Tensor  # [outputs, groups], as are the zeros
    zeros: Tensor | int
    groups: Tensor  # each input's
    factor: float = 1


class Module:
    """The tensors of one module, by the ends of their names. Those that the format does not take stay as they are."""

    def __init__(self, name: str, tensors: dict[str, StoredTensor]) -> None:
        self.name = name
        self.tensors = tensors

    def take(self, part: str, dtypes: Iterable[torch.dtype], *shapes: tuple[int | None, ...]) -> StoredTensor:
        """It must have one of the shapes, if any are given. None stands for any size."""
        if (tensor := self.tensors.pop(part, None)) is None:
            raise self.mismatch(f"{part} is missing")
        if tensor.dtype not in dtypes:
            raise self.mismatch(f"{part} is {str(tensor.dtype).removeprefix('torch.')}")
        if shapes and not any(_fits(tensor.shape, shape) for shape in shapes):
            expected = ", ".join("any" if size is None else str(size) for size in shapes[0])
            raise self.mismatch(f"{part} is {list(tensor.shape)} where [{expected}] is expected")
        return tensor

    def mismatch(self, what: str) -> Problem:
        return Problem(
            f"The quantized layer {self.name} does not fit its format: {what}",
            "Use the config that was saved with these weights, and check that all of their files are there",
        )

    def group_size(self, inputs: int, groups: int, stated: Iterable[int]) -> int:
        """Configs can make exceptions for some layers, so the shapes have the last word."""
        for size in stated:
            if size > 0 and ceil_div(inputs, size) == groups:
                return size
        if inputs % groups:
            raise self.mismatch(f"{groups} groups do not divide {inputs} inputs")
        return inputs // groups

    def groups(self, inputs: int, count: int, stated: Sequence[int], part: str = "") -> Callable[[], Tensor]:
        """Reads each input's group: from that part, which act-order shuffles, or else they are in order."""
        if part not in self.tensors:
            size = self.group_size(inputs, count, stated)
            return lambda: torch.arange(inputs) // size
        stored = self.take(part, (torch.int32, torch.int64), (inputs,))

        def read() -> Tensor:
            groups = stored.read().long()
            # Tools without act-order may leave it as they allocated it: all 0 for GPTQ, all -1 for compressed-tensors.
            if groups.unique().tolist() in ([0], [-1]):
                return torch.arange(inputs) // self.group_size(inputs, count, stated)
            if groups.min() < 0 or groups.max() >= count:
                raise self.mismatch(f"{part} names a group outside 0 to {count - 1}")
            return groups

        return read

    def quantized(
        self,
        code: Code,
        shape: Shape,
        codes: Callable[[range, range], Tensor],
        grid: Callable[[], ScaleGrid],
        group_bytes: int,
    ) -> StoredQuantized:
        """`codes` reads some rows' codes for some inputs; more may follow. `group_bytes`: a row's scales and zeros."""
        outputs, inputs = shape

        def unpack(rows: range, wanted: range) -> Quantized:
            scales, zeros, groups, factor = grid()
            if isinstance(zeros, Tensor):
                zeros = int(zeros.max()) if zeros.min() == zeros.max() else zeros[rows.start : rows.stop]
            scales = scales[rows.start : rows.stop]
            scales = scales.float() if scales.itemsize == 1 else scales
            matrix = Quantized(code, codes(rows, wanted), scales, zeros, len(wanted), len(wanted), factor=factor)
            return matrix.regrouped(groups[wanted.start : wanted.stop])

        return StoredQuantized(
            f"{self.name}.weight",
            shape,
            torch.float32,
            lambda: unpack(range(outputs), range(inputs)).dequantize(),
            outputs_first=True,
            unpack=BlockUnpacker(unpack, inputs),
            packed_bytes=outputs * (inputs * BITS[code] // 8 + group_bytes),
        )


class BlockScales:
    """Scales that several rows may share."""

    def __init__(self, module: Module, part: str, outputs: int, heights: Iterable[int]) -> None:
        self._stored = module.take(part, FLOATS, (None, None), (outputs,), (1,), ())
        self.shape = self._stored.shape
        self.rows, self.groups = (*self.shape, 1, 1)[:2]
        self.row_bytes = self.groups * self._stored.dtype.itemsize
        self._outputs, self._height = outputs, module.group_size(outputs, self.rows, heights)

    def read(self) -> Tensor:
        return self.spread(self._stored.read())

    def spread(self, tiles: Tensor) -> Tensor:
        """[outputs, groups], from a value for each tile."""
        return tiles.reshape(self.rows, self.groups)[torch.arange(self._outputs) // self._height]


def fields(words: Tensor, bits: int) -> Tensor:
    """Splits each row's words into uint8 codes of 4 or 8 bits, the lowest bits first."""
    data = words.flatten().view(torch.uint8).view(len(words), -1)
    if bits == 8:
        return data
    pairs = data.short()
    return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)


def row_codes(words: StoredTensor, bits: int, rows: range, inputs: range) -> Tensor:
    """A format's `codes`, if it stores each output's in a row, as `fields` takes them."""
    each = math.prod(words.shape[2:]) * words.dtype.itemsize * 8 // bits
    return fields(words.block(rows, covering(inputs, each)), bits)[:, inputs.start % each :]


def covering(items: range, each: int) -> range:
    """The words that hold those items, if a word holds `each`."""
    return range(items.start // each, ceil_div(items.stop, each))


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def _fits(shape: Shape, pattern: tuple[int | None, ...]) -> bool:
    return len(shape) == len(pattern) and all(want in (None, size) for size, want in zip(shape, pattern, strict=True))
