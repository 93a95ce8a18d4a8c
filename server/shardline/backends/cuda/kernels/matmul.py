"""Matmuls with quantized weights, and with plain ones in an order that no batch changes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.backends.cuda.kernels.numerics import from_fp4, from_fp8
from shardline.quantization.matrix import K_BLOCKS, Code

WIDEST_TILE = 128
FEW_ROWS = 16
_SPANNING_TILE = 64
_PADDING = tl.constexpr(WIDEST_TILE)


@dataclass(frozen=True)
class QuantizedWeight:
    """A `Quantized` on the device. Its columns are padded to the widest tile.

    A row of `codes` that are shorter than bytes has, one after another: their low four bits, their other bits, a
    K-quant's block scales, and its minimums. Within a byte, the earlier code has the lower bits.
    """

    code: Code
    codes: Tensor  # uint8, [outputs, bytes]
    scales: Tensor  # [groups, outputs], as are `zeros`; with minimums, each group has a second row for their scale
    zeros: Tensor | int
    levels: Tensor | None  # what each nf4 code stands for
    factors: Tensor | None  # float32, [outputs]: fp4's, by row so that parts with different ones can be joined
    group: int
    columns: int  # without the padding
    inputs: int
    order: Tensor | None  # the input of each column, or `inputs` for none

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def tile(self) -> int:
        """Those of fp4 and of GGUF's own codes span several scales."""
        return _SPANNING_TILE if self.code in ("fp4", "int5", *K_BLOCKS) else math.gcd(self.group, WIDEST_TILE)


class Tiling(NamedTuple):
    """What the shapes of tiles depend on, beside the operands."""

    batch_invariant: bool = False  # one shape serves every count of rows
    tensor_cores: bool = True  # without them, operands are widened to float32, and a large tile spills

    def matmul(self, few_rows: bool) -> tuple[int, int]:
        """The rows and the outputs that one program computes."""
        return (FEW_ROWS, 32) if (few_rows and not self.batch_invariant) or not self.tensor_cores else (64, 64)


def matmul(x: Tensor, weight: Tensor | QuantizedWeight, bias: Tensor | None, tiling: Tiling) -> Tensor:
    """`x` has the weight's columns."""
    out = x.new_empty(len(x), len(weight))
    rows, outputs = tiling.matmul(len(x) <= FEW_ROWS)
    _matmul[triton.cdiv(len(x), rows), triton.cdiv(len(weight), outputs)](
        x, bias, out, len(x), *weight_arguments(weight), rows, outputs, num_stages=2 if x.itemsize == 4 else 3
    )
    return out


def dequantize(weight: QuantizedWeight, ids: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Those rows, or all, with the weight's columns."""
    count = len(weight if ids is None else ids)
    out = weight.codes.new_empty(count, weight.columns, dtype=dtype)
    _dequantize[triton.cdiv(count, 32), triton.cdiv(weight.columns, weight.tile)](
        ids, out, count, *weight_arguments(weight), 32
    )
    return out


def weight_arguments(weight: Tensor | QuantizedWeight) -> tuple[object, ...]:
    """The kernels' parameters from `weight` to `SPAN`, which is how many of a tile's columns share a scale."""
    if isinstance(weight, Tensor):
        return weight, None, None, None, None, "plain", 0, weight.stride(0), *weight.shape, 64, 64, 64
    zeros, zero = (None, weight.zeros) if isinstance(weight.zeros, int) else (weight.zeros, 0)
    sizes = weight.codes.stride(0), len(weight), weight.columns, weight.group, weight.tile
    span = K_BLOCKS.get(weight.code) or math.gcd(weight.group, weight.tile)
    return weight.codes, weight.scales, zeros, weight.levels, weight.factors, weight.code, zero, *sizes, span


@triton.jit
def _codes(
    rows, first, groups, zeros, levels, DTYPE: tl.constexpr, CODE: tl.constexpr, ZERO: tl.constexpr, TILE: tl.constexpr
):
    """What a tile's codes stand for, less their zeros. Except for nf4, 16 bits hold that exactly."""
    if CODE == "int8" or CODE == "fp8":
        codes = tl.load(rows + first + tl.arange(0, TILE)[None, :])
    else:
        pairs = tl.load(rows + first // 2 + tl.arange(0, TILE // 2)[None, :])
        codes = tl.interleave(pairs & 15, pairs >> 4)
    if CODE == "nf4":
        values = tl.load(levels + codes.to(tl.int32))
    elif CODE == "fp4":
        values = from_fp4(codes)
    elif CODE == "fp8":
        values = from_fp8(codes, 4)
    elif zeros is not None:
        values = codes.to(tl.int16) - tl.load(zeros + groups).to(tl.int16)
    else:
        values = codes.to(tl.int16) - ZERO
    return values.to(DTYPE)


@triton.jit
def _fp4_weights(
    rows, read, first, width, scales, factors,
    OUTPUTS: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """float32. Groups are too short to be a tile each, so the scales go into the weights."""
    starts = first + tl.arange(0, TILE // SPAN)[None, :] * SPAN
    scale = tl.load(scales + starts // GROUP * OUTPUTS + read, starts < width, 0.0).to(tl.float32)
    values = _codes(rows, first, None, None, None, tl.float32, "fp4", 0, TILE)
    spans = tl.reshape(values, (read.shape[0], TILE // SPAN, SPAN)) * (scale * tl.load(factors + read))[:, :, None]
    return tl.reshape(spans, (read.shape[0], TILE))


@triton.jit
def _gguf_weights(
    rows, read, first, width, scales,
    CODE: tl.constexpr, ZERO: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr,
    SPAN: tl.constexpr,
):  # fmt: skip
    """The same for int5 and the K-quants."""
    HIGH_BITS: tl.constexpr = 2 if CODE == "q6_k" else 0 if CODE == "q4_k" else 1
    padded = (width + _PADDING - 1) // _PADDING * _PADDING
    pairs = tl.load(rows + first // 2 + tl.arange(0, TILE // 2)[None, :])
    codes = tl.interleave(pairs & 15, pairs >> 4).to(tl.int32)
    if HIGH_BITS > 0:
        high = tl.load(rows + padded // 2 + first // 8 * HIGH_BITS + tl.arange(0, TILE // 8 * HIGH_BITS)[None, :])
        fields = high.to(tl.int32)[:, :, None] >> (tl.arange(0, 8 // HIGH_BITS) * HIGH_BITS)[None, None, :]
        codes |= (tl.reshape(fields, (read.shape[0], TILE)) & (2 * HIGH_BITS - 1)) << 4
    spans = tl.reshape((codes - ZERO).to(tl.float32), (read.shape[0], TILE // SPAN, SPAN))

    blocks = first // SPAN + tl.arange(0, TILE // SPAN)[None, :]
    inside, integers = blocks * SPAN < width, rows + padded // 8 * (4 + HIGH_BITS) + blocks
    MINIMUMS: tl.constexpr = CODE == "q4_k" or CODE == "q5_k"
    floats = scales + blocks * SPAN // GROUP * (2 * OUTPUTS if MINIMUMS else OUTPUTS) + read
    scale = tl.load(floats, inside, 0.0).to(tl.float32)
    if CODE != "int5":
        scale *= tl.load(integers).to(tl.int8, bitcast=True).to(tl.float32)
    spans *= scale[:, :, None]
    if MINIMUMS:
        minimums = tl.load(integers + padded // SPAN).to(tl.int8, bitcast=True).to(tl.float32)
        spans -= (minimums * tl.load(floats + OUTPUTS, inside, 0.0).to(tl.float32))[:, :, None]
    return tl.reshape(spans, (read.shape[0], TILE))


@triton.jit
def accumulate(
    total, right, rows, read, first, width, scales, zeros, levels, factors,
    CODE: tl.constexpr, ZERO: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr,
    SPAN: tl.constexpr,
):  # fmt: skip
    """Adds a tile of the weights' rows `read`, which lie at `rows` and have `width` columns, times `right`.

    The weights are the left operand, which tensor cores take from registers, where they are dequantized.
    """
    if CODE == "plain":
        columns = first + tl.arange(0, TILE)[None, :]
        total = tl.dot(tl.load(rows + columns, columns < width, 0.0), right, total, input_precision="ieee")
    elif CODE == "fp4":
        left = _fp4_weights(rows, read, first, width, scales, factors, OUTPUTS, GROUP, TILE, SPAN)
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    elif (CODE == "int5" or CODE == "q4_k") or (CODE == "q5_k" or CODE == "q6_k"):
        left = _gguf_weights(rows, read, first, width, scales, CODE, ZERO, OUTPUTS, GROUP, TILE, SPAN)
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    else:
        groups = first // GROUP * OUTPUTS + read
        left = _codes(rows, first, groups, zeros, levels, right.dtype, CODE, ZERO, TILE)
        total += tl.dot(left, right, input_precision="ieee") * tl.load(scales + groups).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["count"])
def _matmul(
    x, bias, out, count, weight, scales, zeros, levels, factors,
    CODE: tl.constexpr, ZERO: tl.constexpr, STRIDE: tl.constexpr, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr,
    GROUP: tl.constexpr, TILE: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tokens = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[None, :]
    outputs = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    read = outputs % OUTPUTS  # past the last, any row will do
    rows = weight + read.to(tl.int64) * STRIDE
    total = tl.zeros((BLOCK, ROWS), tl.float32)
    for first in range(0, COLUMNS, TILE):
        columns = first + tl.arange(0, TILE)
        right = tl.load(x + tokens * COLUMNS + columns[:, None], (tokens < count) & (columns[:, None] < COLUMNS), 0.0)
        total = accumulate(
            total, right, rows, read, first, COLUMNS, scales, zeros, levels, factors,
            CODE, ZERO, OUTPUTS, GROUP, TILE, SPAN,
        )  # fmt: skip
    if bias is not None:
        total += tl.load(bias + read).to(tl.float32)
    tl.store(out + tokens * OUTPUTS + outputs, total, (tokens < count) & (outputs < OUTPUTS))


@triton.jit(do_not_specialize=["count"])
def _dequantize(
    ids, out, count, weight, scales, zeros, levels, factors,
    CODE: tl.constexpr, ZERO: tl.constexpr, STRIDE: tl.constexpr, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr,
    GROUP: tl.constexpr, TILE: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    places = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    read = tl.minimum(places, count - 1)
    if ids is not None:
        read = tl.load(ids + read)
    first, rows = tl.program_id(1) * TILE, weight + read * STRIDE
    if CODE == "fp4":
        values = _fp4_weights(rows, read, first, COLUMNS, scales, factors, OUTPUTS, GROUP, TILE, SPAN)
    elif (CODE == "int5" or CODE == "q4_k") or (CODE == "q5_k" or CODE == "q6_k"):
        values = _gguf_weights(rows, read, first, COLUMNS, scales, CODE, ZERO, OUTPUTS, GROUP, TILE, SPAN)
    else:
        groups = first // GROUP * OUTPUTS + read
        values = _codes(rows, first, groups, zeros, levels, tl.float32, CODE, ZERO, TILE)
        values *= tl.load(scales + groups).to(tl.float32)
    columns = (first + tl.arange(0, TILE))[None, :]
    tl.store(out + places * COLUMNS + columns, values, (places < count) & (columns < COLUMNS))
