"""Grouped matmuls: each row goes through one of many matrices, which are found by address and stay where they are.

A launch has as many tiles as the worst assignment needs, so that it depends on shapes alone. Spare tiles return.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.backends.cuda.kernels.lora import RUN_TOKENS
from shardline.backends.cuda.kernels.matmul import (
    FEW_ROWS,
    QuantizedWeight,
    Tiling,
    accumulate,
    weight_arguments,
    widest_tile,
)

# A matrix's words in a `Table`. All but the last two are addresses.
_WEIGHT, _SCALES, _ZEROS, _FACTORS, _ORDER, _BIAS, _STRIDE, _COLUMNS, _WORDS = map(tl.constexpr, range(9))


class Assignment(NamedTuple):
    """Which rows each matrix takes. Token `t` has the rows from `t * per_token` on, each for another matrix."""

    tokens: int
    per_token: int
    matrices: int
    # int32, [matrices] and [matrices, tokens]. Without them, matrix `m` takes row `m` of every token.
    counts: Tensor | None = None
    rows: Tensor | None = None

    def most_tiles(self, height: int) -> int:
        if self.counts is None:
            return self.matrices * -(-self.tokens // height)
        used = min(self.matrices, self.tokens * self.per_token)
        return used + (self.tokens * self.per_token - used) // height

    def arguments(self) -> tuple[object, ...]:
        return self.counts, self.rows, self.tokens, self.matrices, max(16, triton.next_power_of_2(self.matrices))


class Table(NamedTuple):
    """What one launch serves: the matrices' parts that have one format, and give the same outputs."""

    words: Tensor  # int64, [matrices, words]; zeros for a matrix without such a part
    weight: Tensor | QuantizedWeight  # any of the parts, with its bias
    bias: Tensor | None
    column: int  # of the first output


def table_words(weight: Tensor | QuantizedWeight | None, bias: Tensor | None) -> list[int]:
    if weight is None:
        return [0] * _WORDS.value
    if isinstance(weight, Tensor):
        tensors, sizes = [weight, None, None, None, None, bias], [weight.stride(0), weight.shape[1]]
    else:
        zeros = None if isinstance(weight.zeros, int) else weight.zeros
        tensors = [weight.codes, weight.scales, zeros, weight.factors, weight.order, bias]
        sizes = [weight.codes.stride(0), weight.columns]
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors] + sizes


def grouped_matmul(x: Tensor, table: Table, assignment: Assignment, out: Tensor, tiling: Tiling) -> None:
    """Fills the table's columns of `out`. `x` has a row for each of those of `out`, or one for each token."""
    rows, outputs = tiling.matmul(len(out) <= FEW_ROWS * assignment.matrices)
    order = None if isinstance(table.weight, Tensor) else table.weight.order
    _grouped_matmul[(assignment.most_tiles(rows) * triton.cdiv(len(table.weight), outputs),)](
        *(x, out, table.words, table.bias, order, *assignment.arguments()),
        *weight_arguments(table.weight, widest_tile(x)),
        *(x.shape[1], len(out) // len(x), out.shape[1], table.column, rows, outputs),
        num_stages=2 if x.itemsize == 4 else 3,
    )


def lora_runs(assignment: Assignment, adapters: Tensor, modules: Tensor) -> Tensor:
    """Runs of rows that share both a matrix and an adapter, with addresses that make that matrix module 0.

    `adapters` has each token's address, and `modules` each matrix's number. Each row has a run; most are empty.
    """
    runs = adapters.new_empty(assignment.tokens * assignment.per_token, 1 + RUN_TOKENS.value, dtype=torch.int64)
    _lora_runs[(assignment.most_tiles(RUN_TOKENS.value),)](
        runs, adapters, modules, *assignment.arguments(), assignment.per_token
    )
    return runs


@triton.jit
def _tile(tile, counts, lists, tokens, MATRICES: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr):
    """A tile's matrix, which is past the last for a spare tile, and its rows or -1."""
    if counts is None:
        each = tl.cdiv(tokens, ROWS)
        matrix, at = tile // each, tile % each * ROWS + tl.arange(0, ROWS)
        rows = tl.where(at < tokens, at * MATRICES + matrix, -1)
    else:
        ids = tl.arange(0, PADDED)
        tiles = tl.cdiv(tl.load(counts + ids, ids < MATRICES, 0), ROWS)
        earlier = tl.cumsum(tiles, 0) <= tile
        matrix = tl.sum(earlier.to(tl.int32))
        at = (tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)
        count = tl.load(counts + matrix, matrix < MATRICES, 0)
        rows = tl.load(lists + matrix.to(tl.int64) * tokens + at, at < count, -1)
    return matrix, rows.to(tl.int64)


@triton.jit
def _pointer(word, like):
    return tl.multiple_of(tl.load(word).to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit(do_not_specialize=["tokens"])
def _grouped_matmul(
    x, out, table, bias, order, counts, lists, tokens, MATRICES: tl.constexpr, PADDED: tl.constexpr,
    weight, scales, zeros, levels, factors,
    CODE: tl.constexpr, ZERO: tl.constexpr, STRIDE: tl.constexpr, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr,
    GROUP: tl.constexpr, TILE: tl.constexpr, SPAN: tl.constexpr,
    INPUTS: tl.constexpr, REPEAT: tl.constexpr, WIDTH: tl.constexpr, FIRST_OUTPUT: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Of `weight` and the tensors that go with it, only the types count: the table has each matrix's own."""
    BLOCKS: tl.constexpr = (OUTPUTS + BLOCK - 1) // BLOCK
    matrix, own = _tile(tl.program_id(0) // BLOCKS, counts, lists, tokens, MATRICES, PADDED, ROWS)
    words = table + matrix * _WORDS
    if tl.load(words + _WEIGHT, matrix < MATRICES, 0) == 0:
        return
    if scales is not None:
        scales = _pointer(words + _SCALES, scales)
    if zeros is not None:
        zeros = _pointer(words + _ZEROS, zeros)
    if factors is not None:
        factors = _pointer(words + _FACTORS, factors)
    if order is None:
        stride, width = STRIDE, COLUMNS
    else:  # each order has its own padding
        order = _pointer(words + _ORDER, order)
        stride, width = tl.multiple_of(tl.load(words + _STRIDE), 16), tl.load(words + _COLUMNS).to(tl.int32)

    outputs = (tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK))[:, None]
    read, live = outputs % OUTPUTS, own[None, :] >= 0
    rows, source = _pointer(words + _WEIGHT, weight) + read.to(tl.int64) * stride, x + own[None, :] // REPEAT * INPUTS
    total = tl.zeros((BLOCK, ROWS), tl.float32)
    for first in range(0, width, TILE):
        inputs = first + tl.arange(0, TILE)
        if order is not None:
            inputs = tl.load(order + inputs, inputs < width, INPUTS)
        right = tl.load(source + inputs[:, None], live & (inputs[:, None] < INPUTS), 0.0)
        total = accumulate(
            total, right, rows, read, first, width, scales, zeros, levels, factors,
            CODE, ZERO, OUTPUTS, GROUP, TILE, SPAN,
        )  # fmt: skip
    if bias is not None:
        total += tl.load(_pointer(words + _BIAS, bias) + read).to(tl.float32)
    tl.store(out + own[None, :] * WIDTH + FIRST_OUTPUT + outputs, total, live & (outputs < OUTPUTS))


@triton.jit(do_not_specialize=["tokens"])
def _lora_runs(
    runs, adapters, modules, counts, lists, tokens, MATRICES: tl.constexpr, PADDED: tl.constexpr,
    PER_TOKEN: tl.constexpr,
):  # fmt: skip
    matrix, rows = _tile(tl.program_id(0), counts, lists, tokens, MATRICES, PADDED, RUN_TOKENS)
    places, own = tl.arange(0, RUN_TOKENS), tl.load(adapters + rows // PER_TOKEN, rows >= 0, 0)
    same = own[:, None] == own[None, :]
    # The tile's first row with an adapter holds the run of all that have it.
    leads = (own != 0) & (tl.min(tl.where(same, places[None, :], RUN_TOKENS), 1) == places)
    run = runs + rows * (1 + RUN_TOKENS)
    tl.store(run, tl.where(leads, own + 2 * 8 * tl.load(modules + matrix, matrix < MATRICES, 0), 0), rows >= 0)
    tl.store(run[:, None] + 1 + places[None, :], tl.where(same, rows[None, :], -1), rows[:, None] >= 0)
