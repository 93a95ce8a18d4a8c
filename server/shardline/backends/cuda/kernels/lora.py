"""Multi-LoRA. Each token's own adapter, found by address: one graph serves any mix of adapters, of any ranks.

An adapter's address leads to two words for each module of the model, which are zero where it changes nothing:
a norm's weight and bias; an embedding table; or a linear layer's list of slices and their count.
`adapter.py` writes them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# A run is an adapter's address and this many of its tokens, or -1.
RUN_TOKENS = tl.constexpr(16)
# A slice's words. A low-rank slice has a rank; one that leads straight to the outputs has dense inputs.
DOWN, UP, KEEP, SHIFT, RANK, FIRST_RANK, DENSE_INPUTS, COLUMN, WIDTH, SLICE_WORDS = map(tl.constexpr, range(10))

# The inputs are split, so that one token still keeps many multiprocessors busy.
_MOST_SPLITS, _SPLIT_INPUTS = 8, 256
_LANES = tl.constexpr(3)  # slices side by side: queries, keys and values
_RANKS = tl.constexpr(16)
_INPUTS = tl.constexpr(64)
_OUTPUTS = tl.constexpr(128)


def apply_lora(x: Tensor, out: Tensor, runs: Tensor, module: int, ranks: int) -> None:
    """Changes `out` in place. No adapter's slices at this module have more than `ranks` together.

    The runs count the rows of `out`. It may have several in a row for each of `x`, as a token's experts do.
    """
    inputs, outputs, repeat = x.shape[1], out.shape[1], len(out) // len(x) if len(x) else 1
    splits = min(_MOST_SPLITS, triton.next_power_of_2(triton.cdiv(inputs, _SPLIT_INPUTS)))
    low = x.new_empty(len(out), splits, ranks, dtype=torch.float32)
    _shrink[len(runs), splits, _LANES.value](x, low, runs, module, ranks, inputs, repeat, splits)
    _expand[len(runs), triton.cdiv(outputs, _OUTPUTS.value)](
        x, low, out, runs, module, ranks, inputs, outputs, repeat, splits, num_stages=2
    )


def replace_embeddings(rows: Tensor, ids: Tensor, adapters: Tensor, module: int) -> None:
    """Replaces the looked-up rows of the tokens whose adapter has a table of its own."""
    count, width = rows.shape
    _replace_embeddings[triton.cdiv(count, RUN_TOKENS.value), triton.cdiv(width, _OUTPUTS.value)](
        rows, ids, adapters, module, count, width
    )


@triton.jit
def module_word(adapters, tokens, count, module, WORD: tl.constexpr):
    adapter = tl.load(adapters + tokens, tokens < count, 0)
    return tl.load(adapter.to(tl.pointer_type(tl.int64)) + 2 * module + WORD, adapter != 0, 0)


@triton.jit
def _run(runs, module):
    """This program's tokens, and their adapter's slices with their count."""
    run = runs + tl.program_id(0) * (1 + RUN_TOKENS)
    adapter = tl.load(run)
    words = adapter.to(tl.pointer_type(tl.int64)) + 2 * module
    slices, count = tl.load(words, adapter != 0, 0).to(tl.pointer_type(tl.int64)), tl.load(words + 1, adapter != 0, 0)
    return tl.load(run + 1 + tl.arange(0, RUN_TOKENS))[:, None], slices, count.to(tl.int32)


@triton.jit
def _matrix(word, like):
    return tl.multiple_of(tl.load(word).to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit
def _times_down(x, tokens, down, rows, wanted, start, end, total, INPUTS: tl.constexpr, REPEAT: tl.constexpr):
    source = x + tokens // REPEAT * INPUTS
    for first in range(start, end, _INPUTS):
        inputs = tl.multiple_of(first, _INPUTS) + tl.arange(0, _INPUTS)
        left = tl.load(source + inputs[None, :], (tokens >= 0) & (inputs[None, :] < INPUTS), 0.0)
        right = tl.load(down + rows * INPUTS + inputs[:, None], wanted & (inputs[:, None] < INPUTS), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["module", "ranks"])
def _shrink(x, low, runs, module, ranks, INPUTS: tl.constexpr, REPEAT: tl.constexpr, SPLITS: tl.constexpr):
    SHARE: tl.constexpr = (INPUTS + SPLITS * _INPUTS - 1) // (SPLITS * _INPUTS) * _INPUTS
    split = tl.program_id(1)
    start, end = split * SHARE, tl.minimum((split + 1) * SHARE, INPUTS)
    tokens, slices, count = _run(runs, module)
    for index in range(tl.program_id(2), count, _LANES):
        part = slices + index * SLICE_WORDS
        down, rank = _matrix(part + DOWN, x), tl.load(part + RANK).to(tl.int32)
        target = low + (tokens * SPLITS + split) * ranks + tl.load(part + FIRST_RANK)
        for first in range(0, rank, _RANKS):
            rows = (first + tl.arange(0, _RANKS))[None, :]
            total = tl.zeros((RUN_TOKENS, _RANKS), tl.float32)
            total = _times_down(x, tokens, down, rows, rows < rank, start, end, total, INPUTS, REPEAT)
            tl.store(target + rows, total, (tokens >= 0) & (rows < rank))


@triton.jit(do_not_specialize=["module", "ranks"])
def _expand(
    x, low, out, runs, module, ranks,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, REPEAT: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    start = tl.program_id(1) * _OUTPUTS
    columns = (start + tl.arange(0, _OUTPUTS))[None, :]
    tokens, slices, count = _run(runs, module)
    if count == 0:
        return
    place, inside = out + tokens * OUTPUTS + columns, (tokens >= 0) & (columns < OUTPUTS)
    values = tl.load(place, inside, 0.0).to(tl.float32)
    for index in range(count):
        part = slices + index * SLICE_WORDS
        column, width = tl.load(part + COLUMN), tl.load(part + WIDTH)
        if (column < start + _OUTPUTS) & (start < column + width):
            rows = columns - column
            own = (rows >= 0) & (rows < width)
            keep, shift = tl.load(part + KEEP), tl.load(part + SHIFT)
            if keep != 0:
                values *= tl.load(keep.to(tl.pointer_type(tl.float32)) + rows, own, 1.0)
            if shift != 0:
                values += tl.load(shift.to(tl.pointer_type(tl.float32)) + rows, own, 0.0)
            up, rank = _matrix(part + UP, x), tl.load(part + RANK).to(tl.int32)
            source = low + tokens * SPLITS * ranks + tl.load(part + FIRST_RANK)
            for first in range(0, rank, _RANKS):
                inner = first + tl.arange(0, _RANKS)
                splits = tl.arange(0, SPLITS)[:, None, None] * ranks
                present = (tokens >= 0) & (inner[None, :] < rank)
                left = tl.sum(tl.load((source + inner[None, :])[None, :, :] + splits, present[None, :, :], 0.0), 0)
                right = tl.load(up + rows * rank + inner[:, None], own & (inner[:, None] < rank), 0.0)
                values = tl.dot(left.to(right.dtype), right, values, input_precision="ieee")
            dense = tl.load(part + DENSE_INPUTS).to(tl.int32)
            values = _times_down(x, tokens, _matrix(part + DOWN, x), rows, own, 0, dense, values, INPUTS, REPEAT)
    tl.store(place, values, inside)


@triton.jit(do_not_specialize=["module", "count"])
def _replace_embeddings(rows, ids, adapters, module, count, SIZE: tl.constexpr):
    tokens = (tl.program_id(0).to(tl.int64) * RUN_TOKENS + tl.arange(0, RUN_TOKENS))[:, None]
    columns = (tl.program_id(1) * _OUTPUTS + tl.arange(0, _OUTPUTS))[None, :]
    table = module_word(adapters, tokens, count, module, 0)
    source = table.to(tl.pointer_type(rows.dtype.element_ty)) + tl.load(ids + tokens, table != 0, 0) * SIZE + columns
    replaced = (table != 0) & (columns < SIZE)
    tl.store(rows + tokens * SIZE + columns, tl.load(source, replaced), replaced)
