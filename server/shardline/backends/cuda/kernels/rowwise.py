"""Norms, fused with the sum before them, and activations, fused with their gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.backends.cuda.kernels.lora import module_word
from shardline.backends.cuda.kernels.numerics import tanh
from shardline.backends.interface import Activation, ClampedSwiglu, Norm

_BLOCK = 2048  # values that a program holds, unless one row is more


def normalize(
    x: Tensor, y: Tensor | None, norm: Norm, adapters: Tensor | None, module: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The norm of `x + y` in `dtype`, and that sum in float32. `x` may be [tokens, heads, width], if it is alone."""
    width, heads = x.shape[-1], x.shape[1] if x.dim() == 3 else 1
    out = x.new_empty(x.shape, dtype=dtype)
    total = x if y is None else x.new_empty(x.shape, dtype=torch.float32)
    columns = triton.next_power_of_2(width)
    rows = max(1, _BLOCK // columns)
    _normalize[(triton.cdiv(len(x) * heads, rows),)](
        *(x, y, total, out, norm.weight, norm.bias, adapters, module, len(x), norm.eps),
        *(x.stride(0), heads, width, norm.centered, rows, columns),
        num_warps=8 if columns > _BLOCK else 4,
    )
    return out, total


def activate(x: Tensor, function: Activation | ClampedSwiglu, gated: bool) -> Tensor:
    if isinstance(function, ClampedSwiglu):
        out = x.new_empty(len(x), x.shape[1] // 2)
        _clamped_swiglu[(triton.cdiv(out.numel(), _BLOCK),)](
            x, out, len(x), out.shape[1], float(function.alpha), float(function.limit), _BLOCK
        )
        return out
    out = x.new_empty(len(x), x.shape[1] // (1 + gated))
    _activate[(triton.cdiv(out.numel(), _BLOCK),)](x, out, len(x), out.shape[1], function, gated, _BLOCK)
    return out


@triton.jit(do_not_specialize=["module", "count"])
def _normalize(
    x, y, total, out, weight, bias, adapters, module, count, eps,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, CENTERED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    tokens, columns = rows // HEADS, tl.arange(0, COLUMNS)[None, :]
    inside, dense = (tokens < count) & (columns < WIDTH), rows * WIDTH + columns
    values = tl.load(x + tokens * STRIDE + rows % HEADS * WIDTH + columns, inside, 0.0).to(tl.float32)
    if y is not None:
        values += tl.load(y + dense, inside, 0.0).to(tl.float32)
        tl.store(total + dense, values, inside)
    if CENTERED:
        values = tl.where(inside, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    values *= norm_vector(weight, adapters, module, 0, tokens, count, columns, WIDTH)
    if bias is not None:
        values += norm_vector(bias, adapters, module, 1, tokens, count, columns, WIDTH)
    tl.store(out + dense, values, inside)


@triton.jit
def norm_vector(base, adapters, module, WORD: tl.constexpr, tokens, count, columns, WIDTH: tl.constexpr):
    values = tl.load(base + columns, columns < WIDTH, 0.0)
    if adapters is not None:
        own = module_word(adapters, tokens, count, module, WORD)
        replaced = tl.load(own.to(tl.pointer_type(tl.float32)) + columns, (own != 0) & (columns < WIDTH), 0.0)
        values = tl.where(own != 0, replaced, values)
    return values


@triton.jit(do_not_specialize=["count"])
def _clamped_swiglu(x, out, count, WIDTH: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    source, inside = x + places + places // WIDTH * WIDTH, places // WIDTH < count
    gate, up = tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
    gate, up = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL), tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL)
    tl.store(out + places, gate * tl.sigmoid(ALPHA * gate) * (up + 1), inside)


@triton.jit(do_not_specialize=["count"])
def _activate(x, out, count, WIDTH: tl.constexpr, FUNCTION: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places // WIDTH < count
    source = x + places
    if GATED:
        source += places // WIDTH * WIDTH
    values = tl.load(source, inside, 0.0).to(tl.float32)
    if FUNCTION == "silu":
        values *= tl.sigmoid(values)
    elif FUNCTION == "gelu":
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    elif FUNCTION == "gelu_tanh":
        values *= 0.5 + 0.5 * tanh(0.7978845608028654 * (values + 0.044715 * values * values * values))
    elif FUNCTION == "relu":
        values = tl.where(values < 0, 0.0, values)
    elif FUNCTION == "relu2":
        values = tl.where(values < 0, 0.0, values * values)
    elif FUNCTION == "sigmoid":
        values = tl.sigmoid(values)
    else:
        tl.static_assert(FUNCTION == "identity")
    if GATED:
        values *= tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + places, values, inside)
