"""A rotary embedding's cosines and sines. The host sends angles only where they are not the usual ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TOKENS = 16


def cos_sin(positions: Tensor, frequencies: Tensor, starts: Tensor, angles: Tensor, scale: float) -> Tensor:
    """[tokens, 2 * pairs]. A token whose start is not 0 has its own angles there."""
    count, pairs = len(positions), len(frequencies)
    out = positions.new_empty(count, 2 * pairs, dtype=torch.float32)
    _cos_sin[(triton.cdiv(count, _TOKENS),)](
        positions, frequencies, starts, angles, out, count, float(scale), pairs, _TOKENS, triton.next_power_of_2(pairs)
    )
    return out


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["angles"])
def _cos_sin(
    positions, frequencies, starts, angles, out, count, scale,
    PAIRS: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    tokens, pairs = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None], tl.arange(0, COLUMNS)[None, :]
    inside, start = (tokens < count) & (pairs < PAIRS), tl.load(starts + tokens, tokens < count, 0)
    position = tl.load(positions + tokens, tokens < count, 0).to(tl.float32)
    usual = position * tl.load(frequencies + pairs, pairs < PAIRS, 0.0)
    angle = tl.where(start > 0, tl.load(angles + start + pairs, inside & (start > 0), 0.0), usual)
    tl.store(out + tokens * 2 * PAIRS + pairs, tl.cos(angle) * scale, inside)
    tl.store(out + tokens * 2 * PAIRS + PAIRS + pairs, tl.sin(angle) * scale, inside)
