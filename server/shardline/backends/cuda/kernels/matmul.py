"""Matmuls with quantized weights, and with plain ones in an order that no batch changes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.backends.cuda.kernels.numerics import from_fp4, from_fp8, to_fp8
from shardline.quantization.matrix import K_BLOCKS, Code

WIDEST_TILE = 128
FEW_ROWS = 16
# Beyond so many rows, a matmul is bound by arithmetic and no longer by memory.
MANY_ROWS = 128
_MOST_SPLITS, _LEAST_TILES = 8, 2  # the latter in each split
_SUMS = 1024
_LARGEST_FP8 = tl.constexpr(448.0)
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
        """The columns that a program reads at once. Those of one short group would not fill a memory transaction."""
        return _SPANNING_TILE if self.code in ("fp4", "int5", *K_BLOCKS) else WIDEST_TILE


class Tiling(NamedTuple):
    """What the shapes of tiles depend on, beside the operands."""

    batch_invariant: bool = False  # one shape serves every count of rows
    tensor_cores: bool = True  # without them, operands are widened to float32, and a large tile spills
    fp8: bool = False  # whether they also multiply FP8
    multiprocessors: int = 1

    def matmul(self, few_rows: bool) -> tuple[int, int]:
        """The rows and the outputs that one program computes."""
        return (FEW_ROWS, 32) if (few_rows and not self.batch_invariant) or not self.tensor_cores else (64, 64)


def matmul(x: Tensor, weight: Tensor | QuantizedWeight, bias: Tensor | None, tiling: Tiling) -> Tensor:
    """`x` has the weight's columns. While there are too few tiles to fill the GPU, those are split among programs."""
    count, out = len(x), x.new_empty(len(x), len(weight))
    (rows, outputs), widest = tiling.matmul(count <= FEW_ROWS), widest_tile(x)
    if count > MANY_ROWS and x.itemsize == 2 and tiling.tensor_cores and not tiling.batch_invariant:
        if tiling.fp8 and isinstance(weight, QuantizedWeight) and weight.code == "fp8" and weight.group % widest == 0:
            return _matmul_in_fp8(x, weight, bias, out)
        rows, outputs, widest = MANY_ROWS, 128, 64
    grid, splits = (triton.cdiv(count, rows), triton.cdiv(len(weight), outputs)), 1
    if count and not tiling.batch_invariant:
        wanted = (4 if rows == FEW_ROWS else 2) * tiling.multiprocessors // math.prod(grid)
        splits = max(1, min(wanted, _MOST_SPLITS, x.shape[1] // (_LEAST_TILES * WIDEST_TILE)))
    parts = x.new_empty(splits, *out.shape, dtype=torch.float32) if splits > 1 else out
    _matmul[(*grid, splits)](
        *(x, bias, parts, count, *weight_arguments(weight, widest), rows, outputs),
        num_stages=2 if x.itemsize == 4 else 3,
        num_warps=8 if rows == MANY_ROWS else 4,
    )
    if splits > 1:
        _sum_splits[(triton.cdiv(out.numel(), _SUMS),)](parts, out, count, splits, len(weight), _SUMS)
    return out


def _matmul_in_fp8(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, out: Tensor) -> Tensor:
    """Rounds `x` to FP8 too, with a scale for each tile of each row."""
    count, tiles = len(x), triton.cdiv(weight.columns, WIDEST_TILE)
    codes = x.new_empty(count, tiles * WIDEST_TILE, dtype=torch.uint8)
    scales = x.new_empty(count, tiles, dtype=torch.float32)
    _round_to_fp8[triton.cdiv(count, 16), tiles](x, codes, scales, count, weight.columns, WIDEST_TILE, 16)
    _fp8_matmul[triton.cdiv(count, 64), triton.cdiv(len(weight), 128)](
        *(codes.view(torch.float8_e4m3fn), scales, weight.codes.view(torch.float8_e4m3fn), weight.scales, bias, out),
        *(count, weight.codes.stride(0), len(weight), tiles, weight.group, WIDEST_TILE, 64, 128),
        num_stages=3,
    )
    return out


def dequantize(weight: QuantizedWeight, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """Those rows, with the weight's columns."""
    count = len(ids)
    out = weight.codes.new_empty(count, weight.columns, dtype=dtype)
    _dequantize[triton.cdiv(count, 32), triton.cdiv(weight.columns, weight.tile)](
        ids, out, count, *weight_arguments(weight), 32
    )
    return out


def widest_tile(x: Tensor) -> int:
    """Of float32, half as many columns fit in shared memory."""
    return WIDEST_TILE * 2 // x.itemsize


def weight_arguments(weight: Tensor | QuantizedWeight, widest: int = WIDEST_TILE) -> tuple[object, ...]:
    """The kernels' parameters from `weight` to `SPAN`, which is how many of a tile's columns share a scale."""
    if isinstance(weight, Tensor):
        return weight, None, None, None, None, "plain", 0, weight.stride(0), *weight.shape, 64, 64, 64
    zeros, zero = (None, weight.zeros) if isinstance(weight.zeros, int) else (weight.zeros, 0)
    tile = min(weight.tile, widest)
    sizes = weight.codes.stride(0), len(weight), weight.columns, weight.group, tile
    span = K_BLOCKS.get(weight.code) or math.gcd(weight.group, tile)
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
        values = _offset_float(codes) - _offset_float(tl.load(zeros + groups))
    else:
        values = _offset_float(codes) - (8388608.0 + ZERO)
    return values.to(DTYPE)


@triton.jit
def _offset_float(codes):
    """A byte plus 2**23. A GPU converts integers to floats too slowly to keep up with its memory."""
    return (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _scaled_weights(
    rows, read, first, width, scales, zeros, levels, factors,
    CODE: tl.constexpr, ZERO: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr,
    SPAN: tl.constexpr,
):  # fmt: skip
    """A tile's weights in float32. It may span several groups."""
    starts = first + tl.arange(0, TILE // SPAN)[None, :] * SPAN
    groups = starts // GROUP * OUTPUTS + read
    scale = tl.load(scales + groups, starts < width, 0.0).to(tl.float32)
    if factors is not None:
        scale *= tl.load(factors + read)
    values = _codes(rows, first, None, None, levels, tl.float32, CODE, ZERO, TILE)
    spans = tl.reshape(values, (read.shape[0], TILE // SPAN, SPAN))
    if zeros is not None:
        spans -= tl.load(zeros + groups, starts < width, 0).to(tl.float32)[:, :, None]
    spans *= scale[:, :, None]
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
    elif (CODE == "int5" or CODE == "q4_k") or (CODE == "q5_k" or CODE == "q6_k"):
        left = _gguf_weights(rows, read, first, width, scales, CODE, ZERO, OUTPUTS, GROUP, TILE, SPAN)
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    elif SPAN < TILE or (CODE == "fp4" or right.shape[1] > 64):  # with many rows, the weights are the fewer to scale
        left = _scaled_weights(
            rows, read, first, width, scales, zeros, levels, factors, CODE, ZERO, OUTPUTS, GROUP, TILE, SPAN
        )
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
    split, share = tl.program_id(2), tl.cdiv((COLUMNS + TILE - 1) // TILE, tl.num_programs(2))
    for tile in range(split * share, tl.minimum((split + 1) * share, (COLUMNS + TILE - 1) // TILE)):
        first = tl.multiple_of(tile * TILE, TILE)
        columns = first + tl.arange(0, TILE)
        right = tl.load(x + tokens * COLUMNS + columns[:, None], (tokens < count) & (columns[:, None] < COLUMNS), 0.0)
        total = accumulate(
            total, right, rows, read, first, COLUMNS, scales, zeros, levels, factors,
            CODE, ZERO, OUTPUTS, GROUP, TILE, SPAN,
        )  # fmt: skip
    if bias is not None:
        total += tl.where(split == 0, tl.load(bias + read).to(tl.float32), 0.0)
    tl.store(out + (split * count + tokens) * OUTPUTS + outputs, total, (tokens < count) & (outputs < OUTPUTS))


@triton.jit(do_not_specialize=["count", "splits"])
def _sum_splits(parts, out, count, splits, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr):
    places, size = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), count * OUTPUTS
    total = tl.zeros((BLOCK,), tl.float32)
    for split in range(splits):
        total += tl.load(parts + split * size + places, places < size, 0.0)
    tl.store(out + places, total, places < size)


@triton.jit(do_not_specialize=["count"])
def _round_to_fp8(x, codes, scales, count, COLUMNS: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr):
    TILES: tl.constexpr = (COLUMNS + TILE - 1) // TILE
    tokens = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    values = tl.load(x + tokens * COLUMNS + columns, (tokens < count) & (columns < COLUMNS), 0.0).to(tl.float32)
    # The codes hold no NaN, so the scale passes one on.
    scale = tl.maximum(tl.max(tl.abs(values), 1)[:, None], 1e-20) / _LARGEST_FP8 + tl.sum(values * 0, 1)[:, None]
    tl.store(codes + tokens * TILES * TILE + columns, to_fp8(values / scale, 4), tokens < count)
    tl.store(scales + tokens * TILES + tl.program_id(1), scale, tokens < count)


@triton.jit(do_not_specialize=["count"])
def _fp8_matmul(
    x, x_scales, weight, scales, bias, out, count, STRIDE: tl.constexpr, OUTPUTS: tl.constexpr, TILES: tl.constexpr,
    GROUP: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tokens = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    outputs = (tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[None, :]
    given, read = tl.minimum(tokens, count - 1), outputs % OUTPUTS
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(TILES):
        columns = tile * TILE + tl.arange(0, TILE)
        left = tl.load(x + given * TILES * TILE + columns[None, :])
        right = tl.load(weight + read * STRIDE + columns[:, None])
        scale = tl.load(scales + tile * TILE // GROUP * OUTPUTS + read).to(tl.float32)
        total += tl.dot(left, right) * tl.load(x_scales + given * TILES + tile) * scale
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
    read = tl.load(ids + tl.minimum(places, count - 1))
    first, rows = tl.program_id(1) * TILE, weight + read * STRIDE
    if (CODE == "int5" or CODE == "q4_k") or (CODE == "q5_k" or CODE == "q6_k"):
        values = _gguf_weights(rows, read, first, COLUMNS, scales, CODE, ZERO, OUTPUTS, GROUP, TILE, SPAN)
    else:
        values = _scaled_weights(
            rows, read, first, COLUMNS, scales, zeros, levels, factors, CODE, ZERO, OUTPUTS, GROUP, TILE, SPAN
        )
    columns = (first + tl.arange(0, TILE))[None, :]
    tl.store(out + places * COLUMNS + columns, values, (places < count) & (columns < COLUMNS))
