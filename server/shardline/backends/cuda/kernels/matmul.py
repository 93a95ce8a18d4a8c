"""Matmuls with quantized weights, and with plain ones in an order that no batch changes."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.backends.cuda.kernels.numerics import from_fp8
from shardline.quantization.matrix import Code

WIDEST_TILE = 128
_FEW_ROWS = 16


@dataclass(frozen=True)
class QuantizedWeight:
    """A `Quantized` on the device. Its columns are padded to whole tiles, and no tile spans two groups."""

    code: Code
    codes: Tensor  # uint8, [outputs, bytes]; of two 4-bit codes, the earlier has the low bits
    scales: Tensor  # [groups, outputs], as are `zeros`
    zeros: Tensor | int
    levels: Tensor | None  # what each nf4 code stands for
    group: int
    columns: int  # without the padding
    inputs: int
    order: Tensor | None  # the input of each column, or `inputs` for none

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def tile(self) -> int:
        return math.gcd(self.group, WIDEST_TILE)


def matmul(x: Tensor, weight: Tensor | QuantizedWeight, bias: Tensor | None, batch_invariant: bool) -> Tensor:
    """`x` has the weight's columns. With `batch_invariant`, one tile shape serves every count of rows."""
    out = x.new_empty(len(x), len(weight))
    rows, outputs = (_FEW_ROWS, 32) if len(x) <= _FEW_ROWS and not batch_invariant else (64, 64)
    _matmul[triton.cdiv(len(x), rows), triton.cdiv(len(weight), outputs)](
        x, bias, out, len(x), *_arguments(weight), rows, outputs, num_stages=2 if x.itemsize == 4 else 3
    )
    return out


def dequantize(weight: QuantizedWeight, ids: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Those rows, or all, with the weight's columns."""
    count = len(weight if ids is None else ids)
    out = weight.codes.new_empty(count, weight.columns, dtype=dtype)
    _dequantize[triton.cdiv(count, 32), triton.cdiv(weight.columns, weight.tile)](
        ids, out, count, *_arguments(weight), 32
    )
    return out


def _arguments(weight: Tensor | QuantizedWeight) -> tuple[object, ...]:
    if isinstance(weight, Tensor):
        return weight, None, None, None, "plain", 0, weight.stride(0), *weight.shape, 64, 64
    zeros, zero = (None, weight.zeros) if isinstance(weight.zeros, int) else (weight.zeros, 0)
    sizes = weight.codes.stride(0), len(weight), weight.columns, weight.group, weight.tile
    return weight.codes, weight.scales, zeros, weight.levels, weight.code, zero, *sizes


@triton.jit
def _codes(
    rows, first, groups, zeros, levels, DTYPE: tl.constexpr, CODE: tl.constexpr, ZERO: tl.constexpr, TILE: tl.constexpr
):
    """What a tile's codes stand for, less their zeros. Except for nf4, 16 bits hold that exactly."""
    if CODE == "int4" or CODE == "nf4":
        pairs = tl.load(rows + first // 2 + tl.arange(0, TILE // 2)[None, :])
        codes = tl.interleave(pairs & 15, pairs >> 4)
    else:
        codes = tl.load(rows + first + tl.arange(0, TILE)[None, :])
    if CODE == "nf4":
        values = tl.load(levels + codes.to(tl.int32))
    elif CODE == "fp8":
        values = from_fp8(codes, 4)
    elif zeros is not None:
        values = codes.to(tl.int16) - tl.load(zeros + groups).to(tl.int16)
    else:
        values = codes.to(tl.int16) - ZERO
    return values.to(DTYPE)


@triton.jit(do_not_specialize=["count"])
def _matmul(
    x, bias, out, count, weight, scales, zeros, levels,
    CODE: tl.constexpr, ZERO: tl.constexpr, STRIDE: tl.constexpr, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr,
    GROUP: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tokens = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[None, :]
    outputs = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    read = outputs % OUTPUTS  # past the last, any row will do
    rows = weight + read.to(tl.int64) * STRIDE
    # The weights are the left operand, which tensor cores take from registers, where they are dequantized.
    total = tl.zeros((BLOCK, ROWS), tl.float32)
    for first in range(0, COLUMNS, TILE):
        columns = first + tl.arange(0, TILE)
        right = tl.load(x + tokens * COLUMNS + columns[:, None], (tokens < count) & (columns[:, None] < COLUMNS), 0.0)
        if CODE == "plain":
            left = tl.load(rows + columns[None, :], columns[None, :] < COLUMNS, 0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
        else:
            groups = first // GROUP * OUTPUTS + read
            left = _codes(rows, first, groups, zeros, levels, x.dtype.element_ty, CODE, ZERO, TILE)
            total += tl.dot(left, right, input_precision="ieee") * tl.load(scales + groups).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + read).to(tl.float32)
    tl.store(out + tokens * OUTPUTS + outputs, total, (tokens < count) & (outputs < OUTPUTS))


@triton.jit(do_not_specialize=["count"])
def _dequantize(
    ids, out, count, weight, scales, zeros, levels,
    CODE: tl.constexpr, ZERO: tl.constexpr, STRIDE: tl.constexpr, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr,
    GROUP: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    places = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    read = tl.minimum(places, count - 1)
    if ids is not None:
        read = tl.load(ids + read)
    first = tl.program_id(1) * TILE
    groups, columns = first // GROUP * OUTPUTS + read, (first + tl.arange(0, TILE))[None, :]
    values = _codes(weight + read * STRIDE, first, groups, zeros, levels, tl.float32, CODE, ZERO, TILE)
    values *= tl.load(scales + groups).to(tl.float32)
    tl.store(out + places * COLUMNS + columns, values, (places < count) & (columns < COLUMNS))
