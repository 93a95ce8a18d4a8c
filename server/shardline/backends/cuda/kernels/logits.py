"""What comes before and after a draw, for all rows at once: penalties, masks, biases, min-p, drafts and top-n.

A `table` is that of a `SamplingStep`. `tokens` are the step's own, and `counts` is int32, [slots, vocabulary].
"""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from shardline.backends.batch_sampler import Column

# A count is this for a token of the prompt, plus that for each time that it was generated.
IN_PROMPT, GENERATED = 1, tl.constexpr(2)

_COLUMNS = tl.constexpr(len(Column))
(
    _TEMPERATURE, _, _, _, _, _REPETITION, _FREQUENCY, _PRESENCE, _MIN_P, _MASK, _BIASES, _FIRST_BIAS,
    _SLOT, _TOKEN, _DRAFTS, _DRAFT_FOLLOWS, _TARGET,
) = (tl.constexpr(column.value) for column in Column)  # fmt: skip
_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)
_LAST_ID = tl.constexpr(2**31 - 1)
_NO_KEY = tl.constexpr(-(2**63))
_TOKENS = 1024


def fill_in(tokens: Tensor, last_tokens: Tensor) -> Tensor:
    """Replaces each negative token, in place, by the last token of the slot with that number."""
    _fill_in[(triton.cdiv(len(tokens), _TOKENS),)](tokens, last_tokens, len(tokens), _TOKENS)
    return tokens


def process(logits: Tensor, table: Tensor, tokens: Tensor, counts: Tensor, masks: Tensor, biases: Tensor) -> None:
    count, width = logits.shape
    _process[(count,)](
        logits,
        table,
        tokens,
        counts,
        masks,
        biases,
        masks.shape[1],
        logits.stride(0),
        width,
        block(width),
        num_warps=16,
    )


def accept(logits: Tensor, table: Tensor, drawn: Tensor, tokens: Tensor, counts: Tensor, last_tokens: Tensor) -> Tensor:
    """Notes the tokens that their sequences take. Gives each row's token, logprob, score, and its target's score."""
    out = drawn.new_empty(len(drawn), 4)
    _accept[(len(drawn),)](
        logits, table, drawn, tokens, counts, last_tokens, out, logits.stride(0), logits.shape[1], num_warps=1
    )
    return out


def top_keys(logits: Tensor, rows: Tensor, count: int) -> Tensor:
    """The highest scores of those rows, as `from_keys` takes them. No two keys tie, so no batch changes the choice."""
    width = logits.shape[1]
    count, size = min(count, width), block(width)
    each = size if count >= min(size, width) else count
    keys = rows.new_empty(len(rows), triton.cdiv(width, size), each)
    _top_keys[keys.shape[:2]](logits, rows, keys, each, logits.stride(0), width, size, num_warps=8)
    return keys.flatten(1).topk(count).values


def from_keys(keys: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Ids and scores."""
    bits = (keys >> 32).astype(np.int32)
    return _LAST_ID.value - (keys & _LAST_ID.value), np.where(bits < 0, bits ^ 0x7FFFFFFF, bits).view(np.float32)


def block(width: int) -> int:
    """Of a row's scores, those that a program holds at once."""
    size: int = min(4096, triton.next_power_of_2(width))
    return size


@triton.jit(do_not_specialize=["count"])
def _fill_in(tokens, last_tokens, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    ids = tl.load(tokens + places, places < count, 0)
    tl.store(tokens + places, tl.load(last_tokens - ids, ids < 0, 0), ids < 0)


@triton.jit
def _integer(own, COLUMN: tl.constexpr):
    return tl.load(own + COLUMN).to(tl.int64)


@triton.jit
def _penalize(row, own, tokens, counts, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """As if the drafted tokens before this row had been accepted."""
    repetition, frequency = tl.load(own + _REPETITION).to(tl.float32), tl.load(own + _FREQUENCY).to(tl.float32)
    presence, drafted = tl.load(own + _PRESENCE).to(tl.float32), tokens + _integer(own, _TOKEN)
    if (repetition != 0) | (frequency != 0) | (presence != 0):
        for first in range(0, WIDTH, BLOCK):
            ids = first + tl.arange(0, BLOCK)
            seen = tl.load(counts + _integer(own, _SLOT) * WIDTH + ids, ids < WIDTH, 0)
            for back in range(_integer(own, _DRAFTS)):
                seen += tl.where(ids == tl.load(drafted - back), GENERATED, 0)
            changed = (seen != 0) & (ids < WIDTH)
            scores = tl.load(row + ids, changed, 0.0)
            if repetition != 0:
                scores = tl.where(scores < 0, scores * repetition, tl.div_rn(scores, repetition))
                scores = tl.clamp(scores, -_LARGEST, _LARGEST, tl.PropagateNan.ALL)
            times = (seen // GENERATED).to(tl.float32)
            tl.store(row + ids, scores - tl.where(times > 0, times * frequency + presence, 0.0), changed)


@triton.jit(do_not_specialize=["mask_bytes"])
def _process(
    logits, table, tokens, counts, masks, biases, mask_bytes,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, own = logits + tl.program_id(0).to(tl.int64) * STRIDE, table + tl.program_id(0) * _COLUMNS
    _penalize(row, own, tokens, counts, WIDTH, BLOCK)
    tl.debug_barrier()
    for start in range(0, _integer(own, _BIASES), BLOCK):
        places = start + tl.arange(0, BLOCK)
        pairs, listed = biases + 2 * (_integer(own, _FIRST_BIAS) + places), places < _integer(own, _BIASES)
        biased = tl.load(pairs, listed, 0.0).to(tl.int64)
        listed &= biased < WIDTH
        amounts = tl.load(pairs + 1, listed, 0.0).to(tl.float32)
        tl.store(row + biased, tl.load(row + biased, listed, 0.0) + amounts, listed)
    tl.debug_barrier()
    if _integer(own, _MASK) > 0:
        for first in range(0, WIDTH, BLOCK):
            ids = first + tl.arange(0, BLOCK)
            bits = tl.load(masks + (_integer(own, _MASK) - 1) * mask_bytes + ids // 8, ids // 8 < mask_bytes, 0)
            barred = (((bits.to(tl.int32) >> (ids % 8)) & 1) == 0) & (ids < WIDTH)
            # Added, so that a logit that is not finite still shows.
            tl.store(row + ids, tl.load(row + ids, barred, 0.0) - float("inf"), barred)
    tl.debug_barrier()
    if tl.load(own + _MIN_P) > 0:
        best = tl.full((BLOCK,), -float("inf"), tl.float32)
        for first in range(0, WIDTH, BLOCK):
            ids = first + tl.arange(0, BLOCK)
            best = tl.maximum(best, tl.load(row + ids, ids < WIDTH, -float("inf")))
        floor = tl.max(best) + (tl.load(own + _TEMPERATURE) * tl.log(tl.load(own + _MIN_P))).to(tl.float32)
        for first in range(0, WIDTH, BLOCK):
            ids = first + tl.arange(0, BLOCK)
            tl.store(row + ids, -float("inf"), (ids < WIDTH) & (tl.load(row + ids, ids < WIDTH, 0.0) < floor))


@triton.jit
def _accept(logits, table, drawn, tokens, counts, last_tokens, out, STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    row, own, token = logits + index * STRIDE, table + index * _COLUMNS, tl.load(drawn + 2 * index).to(tl.int64)
    slot, given = _integer(own, _SLOT), tokens + _integer(own, _TOKEN)
    taken = slot > 0
    for back in range(_integer(own, _DRAFTS)):
        taken &= tl.load(drawn + 2 * (index - 1 - back)).to(tl.int64) == tl.load(given - back)
    if taken:
        tl.atomic_add(counts + slot * WIDTH + token, GENERATED, sem="relaxed")
        if token != tl.load(given + 1, _integer(own, _DRAFT_FOLLOWS) != 0, -1):
            tl.store(last_tokens + slot, token)
    tl.store(out + 4 * index, token.to(tl.float64))
    tl.store(out + 4 * index + 1, tl.load(drawn + 2 * index + 1))
    tl.store(out + 4 * index + 2, tl.load(row + token).to(tl.float64))
    tl.store(out + 4 * index + 3, tl.load(row + tl.minimum(_integer(own, _TARGET), WIDTH - 1)).to(tl.float64))


@triton.jit(do_not_specialize=["each"])
def _top_keys(logits, rows, out, each, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """A key orders as its score does, and then by falling id. Each block of a row gives its `each` highest."""
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    scores = tl.load(logits + tl.load(rows + tl.program_id(0)) * STRIDE + ids, ids < WIDTH, 0.0)
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))  # both zeros alike
    keys = (tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64) << 32) | (ids ^ _LAST_ID).to(tl.int64)
    keys = tl.where(ids < WIDTH, keys, _NO_KEY)
    target = out + (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * each
    if each == BLOCK:
        tl.store(target + tl.arange(0, BLOCK), keys)
    else:
        for place in range(each):
            best = tl.max(keys)
            tl.store(target + place, best)
            keys = tl.where(keys == best, _NO_KEY, keys)
