"""The two ends of a mixture of experts: routing, which also sorts the tokens by expert, and the weighted sum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.backends.cuda.kernels.grouped import Assignment
from shardline.backends.interface import Routing

_SCORES = 512  # that a program holds, unless one token has more
_SUMS = 2048


def route(logits: Tensor, routing: Routing) -> tuple[Assignment, Tensor]:
    """Each expert's rows, and the weights, [tokens, top_k]. A token's experts differ even if its logits are NaN."""
    count, experts = logits.shape
    weights = logits.new_empty(count, routing.top_k, dtype=torch.float32)
    counts, rows = logits.new_zeros(experts, dtype=torch.int32), logits.new_empty(experts, count, dtype=torch.int32)
    columns = max(16, triton.next_power_of_2(experts))
    tokens = max(1, _SCORES // columns)
    _route[(triton.cdiv(count, tokens),)](
        *(
            logits,
            routing.bias,
            routing.expert_scales,
            weights,
            counts,
            rows,
            count,
            float(routing.eps),
            float(routing.scale),
        ),
        *(experts, routing.top_k, routing.scoring, routing.groups, routing.top_groups, routing.normalize),
        *(tokens, columns, triton.next_power_of_2(routing.top_k)),
    )
    return Assignment(count, routing.top_k, experts, counts, rows), weights


def combine(results: Tensor, weights: Tensor) -> Tensor:
    """Sums each token's rows of `results` in order, in float32."""
    (count, top_k), width = weights.shape, results.shape[1]
    out = results.new_empty(count, width)
    _combine[(triton.cdiv(out.numel(), _SUMS),)](results, weights, out, count, width, top_k, _SUMS)
    return out


@triton.jit
def _best(values, free, ids):
    """Of each row's `free` places: the highest value, and the lowest id that has it."""
    highest = tl.max(tl.where(free, values, -float("inf")), 1)[:, None]
    return highest, tl.min(tl.where(free & (values == highest), ids, 1 << 30), 1)[:, None]


@triton.jit
def _within_best_groups(ranks, ids, EXPERTS: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr):
    groups, totals = ids // (EXPERTS // GROUPS), tl.zeros_like(ranks)
    for group in range(GROUPS):
        first, place = _best(ranks, groups == group, ids)
        second, _ = _best(ranks, (groups == group) & (ids != place), ids)
        totals = tl.where(groups == group, first + second, totals)
    barred = tl.broadcast_to(ids < EXPERTS, ranks.shape)
    for _choice in range(TOP_GROUPS):
        barred &= groups != _best(totals, barred, groups)[1]
    return tl.where(barred, -float("inf"), ranks)


@triton.jit(do_not_specialize=["count"])
def _route(
    logits, bias, expert_scales, weights, counts, rows, count, eps, scale,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SCORING: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    NORMALIZE: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr, CHOICES: tl.constexpr,
):  # fmt: skip
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    ids, choices = tl.arange(0, COLUMNS)[None, :], tl.arange(0, CHOICES)[None, :]
    source = logits + tl.minimum(tokens, count - 1).to(tl.int64) * EXPERTS + ids
    scores = tl.load(source, ids < EXPERTS, -float("inf")).to(tl.float32)
    if SCORING == "softmax":
        scores = tl.exp(scores - tl.max(scores, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    else:
        scores = tl.sigmoid(scores)
    ranks = scores
    if bias is not None:
        ranks += tl.load(bias + ids, ids < EXPERTS, 0.0)
    ranks = tl.where(ranks == ranks, ranks, -float("inf"))
    if TOP_GROUPS < GROUPS:
        ranks = _within_best_groups(ranks, ids, EXPERTS, GROUPS, TOP_GROUPS)

    free = tl.broadcast_to(ids < EXPERTS, (TOKENS, COLUMNS))
    chosen, shares = tl.zeros((TOKENS, CHOICES), tl.int32), tl.zeros((TOKENS, CHOICES), tl.float32)
    for choice in range(TOP_K):
        _, expert = _best(ranks, free, ids)
        free &= ids != expert
        chosen = tl.where(choices == choice, expert, chosen)
        shares = tl.where(choices == choice, tl.sum(tl.where(ids == expert, scores, 0.0), 1)[:, None], shares)
    if NORMALIZE:
        shares /= tl.sum(shares, 1)[:, None] + eps
    if expert_scales is not None:
        shares *= tl.load(expert_scales + chosen)
    own, live = tokens * TOP_K + choices, (tokens < count) & (choices < TOP_K)
    tl.store(weights + own, shares * scale, live)
    # The order within an expert's list varies from run to run. No row's arithmetic depends on its place.
    places = tl.atomic_add(counts + chosen, 1, live, sem="relaxed")
    tl.store(rows + chosen.to(tl.int64) * count + places, own, live)


@triton.jit(do_not_specialize=["count"])
def _combine(results, weights, out, count, WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tokens, total = places // WIDTH, tl.zeros((BLOCK,), tl.float32)
    for choice in range(TOP_K):
        rows = tokens * TOP_K + choice
        values = tl.load(results + rows * WIDTH + places % WIDTH, tokens < count, 0.0).to(tl.float32)
        total += values * tl.load(weights + rows, tokens < count, 0.0)
    tl.store(out + places, total, tokens < count)
