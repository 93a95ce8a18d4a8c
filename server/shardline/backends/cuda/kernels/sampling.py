"""Filters and draws, one program a row: no sort, and nothing that another row could change."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.backends.cuda.kernels.logits import block


def sample(logits: Tensor, draws: Tensor) -> Tensor:
    """`draws` is float64, and a row starts with a `Draw`. Gives tokens and logprobs; leaves the scores drawn from."""
    count, width = logits.shape
    out = draws.new_empty(count, 2, dtype=torch.float64)
    _sample[(count,)](logits, draws, out, logits.stride(0), draws.stride(0), width, block(width), num_warps=16)
    return out


@triton.jit
def _block(row, first, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    ids = first + tl.arange(0, BLOCK)
    return ids, tl.load(row + ids, ids < WIDTH, -float("inf"))


@triton.jit
def _softmax_stats(row, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """The highest score and its first id; the sum of `exp(score - highest)`; and the expected score."""
    best, ids_of_best = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, WIDTH, BLOCK):
        ids, scores = _block(row, first, WIDTH, BLOCK)
        ids_of_best, best = tl.where(scores > best, ids, ids_of_best), tl.where(scores > best, scores, best)
    max_score = tl.max(best)
    probs, moments = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        _, scores = _block(row, first, WIDTH, BLOCK)
        prob = tl.exp(scores - max_score)
        probs, moments = probs + prob, moments + prob * tl.where(prob > 0, scores, 0.0)
    total = tl.sum(probs)
    return max_score, tl.min(tl.where(best == max_score, ids_of_best, WIDTH - 1)), total, tl.sum(moments) / total


@triton.jit
def _keep_nearest(row, center, needed, counting, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Keeps the scores within the least distance of `center` that holds `needed` tokens, or that much `exp(score)`.

    Distances order as their bits do, so the least is found two bits a pass.
    """
    bound = tl.zeros((), tl.uint32)
    for index in range(16):
        step = tl.full((), 1 << 30, tl.uint32) >> (2 * index)
        one, two, three = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
        for first in range(0, WIDTH, BLOCK):
            _, scores = _block(row, first, WIDTH, BLOCK)
            bits, probs = tl.abs(scores - center).to(tl.uint32, bitcast=True), tl.where(counting, 1.0, tl.exp(scores))
            one += tl.where(bits < bound + step, probs, 0.0)
            two += tl.where(bits < bound + 2 * step, probs, 0.0)
            three += tl.where(bits < bound + 3 * step, probs, 0.0)
        short = (tl.sum(one) < needed).to(tl.uint32) + (tl.sum(two) < needed).to(tl.uint32)
        bound += (short + (tl.sum(three) < needed).to(tl.uint32)) * step
    tl.debug_barrier()
    for first in range(0, WIDTH, BLOCK):
        ids, scores = _block(row, first, WIDTH, BLOCK)
        tl.store(
            row + ids, -float("inf"), (ids < WIDTH) & (tl.abs(scores - center).to(tl.uint32, bitcast=True) > bound)
        )
    tl.debug_barrier()


@triton.jit
def _inverse_cdf(row, max_score, point, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """The last possible token with no more than `point` of `exp(score - max_score)` before it."""
    before, token = tl.zeros((), tl.float64), tl.zeros((), tl.int32)
    for first in range(0, WIDTH, BLOCK):
        ids, scores = _block(row, first, WIDTH, BLOCK)
        probs = tl.exp(scores - max_score).to(tl.float64)
        reached = (probs > 0) & ((before + (tl.cumsum(probs, 0) - probs)) <= point)
        token, before = tl.maximum(token, tl.max(tl.where(reached, ids, 0))), before + tl.sum(probs)
    return token


@triton.jit
def _sample(
    logits, draws, out, STRIDE: tl.constexpr, DRAW_STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row, draw = logits + tl.program_id(0).to(tl.int64) * STRIDE, draws + DRAW_STRIDE * tl.program_id(0)
    temperature = tl.load(draw).to(tl.float32)
    max_score, token, total, expected = _softmax_stats(row, WIDTH, BLOCK)
    if (temperature > 0) & (total > 0):  # not if the total is NaN
        tl.debug_barrier()
        for first in range(0, WIDTH, BLOCK):
            ids, scores = _block(row, first, WIDTH, BLOCK)
            tl.store(row + ids, tl.div_rn(scores - max_score, temperature), ids < WIDTH)
        tl.debug_barrier()
        # The temperature is stage 0; then come top-k, top-p and typical-p, each on what the last has left.
        for stage in range(4):
            setting = tl.load(draw + stage).to(tl.float32)
            if (setting > 0) & ((stage != 1) | (setting < WIDTH)):
                if stage > 0:
                    needed = tl.where(stage == 1, setting, setting * total * tl.exp(max_score))
                    _keep_nearest(row, tl.where(stage == 3, expected, 0.0), needed, stage == 1, WIDTH, BLOCK)
                max_score, token, total, expected = _softmax_stats(row, WIDTH, BLOCK)
        token = _inverse_cdf(row, max_score, tl.load(draw + 4) * total.to(tl.float64), WIDTH, BLOCK)
    tl.store(out + 2 * tl.program_id(0), token.to(tl.float64))
    tl.store(out + 2 * tl.program_id(0) + 1, (tl.load(row + token) - max_score - tl.log(total)).to(tl.float64))
