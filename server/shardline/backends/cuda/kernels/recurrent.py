"""The operations of recurrent layers. A state stays in registers, in float32, while a row's tokens go through it.

`rows` is [rows, 3]: a row's first token, its count of tokens, and the slot of its source. `tokens` is [tokens, 2]: a
token's row, and the slot that takes the state after it. A negative slot is none.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.backends.cuda.kernels.rowwise import norm_vector
from shardline.backends.interface import ConvSettings, DeltaSettings, GatedNormSettings, ScanSettings
from shardline.backends.recurrent import LENGTH_EPS

SCAN_CHUNK = 16  # tokens; more would spill registers. A shorter row goes token by token

_ENDLESS = 2**31 - 1
_CHANNELS = 512  # that a program convolves
_COLUMNS = 32  # of a head's state, that a program holds
_BLOCK = 2048  # values that a program normalizes, unless one group is more


def causal_conv(x: Tensor, history: Tensor, rows: Tensor, tokens: Tensor, settings: ConvSettings) -> Tensor:
    """`history` is one layer's, [slots, taps - 1, channels]."""
    (taps, channels), x = settings.weight.shape, x[:, settings.column :]
    out = x.new_empty(len(x), channels, dtype=torch.float32)
    # A copy, since tokens run side by side and a save may overwrite its row's source.
    sources = history.index_select(0, rows[:, 2].clamp(min=0))
    _causal_conv[(len(x), triton.cdiv(channels, _CHANNELS))](
        *(x, settings.weight, settings.bias, sources, history, rows, tokens, out),
        *(x.stride(0), channels, taps, settings.silu, _CHANNELS),
    )
    return out


def scan(
    x: Tensor,
    gates: Tensor,
    matrices: Tensor,
    rows: Tensor,
    tokens: Tensor,
    settings: DeltaSettings | ScanSettings,
    chunked: bool,
) -> Tensor:
    """The gated delta rule or the selective scan. `matrices` is one layer's, [slots, heads, key size, value size].

    If `chunked`, long rows take a second launch, in which tensor cores do a chunk of tokens at once.
    """
    (_, heads, key_size, value_size), decay = matrices.shape, settings.decay
    out = x.new_empty(len(x), heads * value_size, dtype=torch.float32)
    if isinstance(settings, DeltaSettings):
        key_heads, betas, skip, limits = settings.key_heads, gates[:, settings.beta_column :], None, (0.0, 0.0)
        queries, keys, values = x.tensor_split([key_heads * key_size, 2 * key_heads * key_size], 1)
    else:
        key_heads, betas, skip, limits = settings.groups, None, settings.skip, settings.step_limits
        values, keys, queries = x.tensor_split([out.shape[1], out.shape[1] + key_heads * key_size], 1)
    # Each launch takes the rows whose size is within its bounds.
    launches = [(1, 1, SCAN_CHUNK), (SCAN_CHUNK, SCAN_CHUNK, _ENDLESS)] if chunked else [(1, 1, _ENDLESS)]
    for chunk, shortest, too_long in launches:
        _scan[(len(rows), heads, triton.cdiv(value_size, _COLUMNS))](
            *(queries, keys, values, gates[:, decay.column :], betas, decay.bias, decay.rates, skip),
            *(matrices, rows, tokens, out, shortest, too_long, float(limits[0]), float(limits[1]), LENGTH_EPS),
            *(x.stride(0), gates.stride(0), heads, heads // key_heads, key_size, value_size),
            *(max(16, triton.next_power_of_2(key_size)), _COLUMNS, chunk),
        )
    return out


def gated_norm(
    x: Tensor, gates: Tensor, settings: GatedNormSettings, adapters: Tensor | None, module: int, dtype: torch.dtype
) -> Tensor:
    out, norm, gates = x.new_empty(x.shape, dtype=dtype), settings.norm, gates[:, settings.column :]
    groups, columns = x.shape[1] // settings.group_size, triton.next_power_of_2(settings.group_size)
    rows = max(1, _BLOCK // columns)
    _gated_norm[(triton.cdiv(len(x) * groups, rows),)](
        *(x, gates, out, norm.weight, adapters, module, len(x), norm.eps),
        *(gates.stride(0), groups, settings.group_size, len(norm.weight), settings.gate_first, rows, columns),
        num_warps=8 if columns > _BLOCK else 4,
    )
    return out


@triton.jit
def _causal_conv(
    x, weight, bias, sources, history, rows, tokens, out,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < CHANNELS
    row, save = tl.load(tokens + 2 * token), tl.load(tokens + 2 * token + 1)
    earlier, source = token - tl.load(rows + 3 * row), tl.load(rows + 3 * row + 2)
    total = tl.load(bias + channels, inside, 0.0)
    for tap in tl.static_range(TAPS):
        values = tl.zeros((BLOCK,), tl.float32)
        if earlier + tap >= TAPS - 1:
            values = tl.load(x + (token + tap - (TAPS - 1)) * STRIDE + channels, inside, 0.0).to(tl.float32)
        elif source >= 0:
            values = tl.load(sources + (row * (TAPS - 1) + earlier + tap) * CHANNELS + channels, inside, 0.0)
        total += values * tl.load(weight + tap * CHANNELS + channels, inside, 0.0)
        if tap > 0 and save >= 0:
            tl.store(history + (save * (TAPS - 1) + tap - 1) * CHANNELS + channels, values, inside)
    if SILU:
        total *= tl.sigmoid(total)
    tl.store(out + token * CHANNELS + channels, total, inside)


@triton.jit(do_not_specialize=["shortest", "too_long"])
def _scan(
    queries, keys, values, steps, betas, step_bias, rates, skip, matrices, rows, tokens, out,
    shortest, too_long, least, most, eps,
    STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr, HEADS: tl.constexpr, SHARING: tl.constexpr,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    row, head = rows + 3 * tl.program_id(0), tl.program_id(1)
    first, size, source = tl.load(row), tl.load(row + 1), tl.load(row + 2)
    if (size < shortest) | (size >= too_long):
        return
    depths, columns = tl.arange(0, KEYS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    in_key, in_value = depths < KEY_SIZE, columns < VALUE_SIZE
    inside = in_key[:, None] & in_value[None, :]
    places = matrices + (head * KEY_SIZE + depths[:, None]) * VALUE_SIZE + columns[None, :]
    state = tl.zeros((KEYS, COLUMNS), tl.float32)
    if source >= 0:
        state = tl.load(places + source * (HEADS * KEY_SIZE * VALUE_SIZE), inside, 0.0)
    bias, rate, end = tl.load(step_bias + head), tl.load(rates + head), first + size
    while first < end:
        # Values have a leading dimension for the chunk's tokens, if there are chunks. A save ends a chunk.
        if CHUNK == 1:
            token, last, live = first, first, tl.full((), 1, tl.int1)
        else:
            ahead = first + tl.arange(0, CHUNK)
            ends = (tl.load(tokens + 2 * ahead + 1, ahead < end, -1) >= 0) | (ahead == end - 1)
            token, last = ahead[:, None], tl.min(tl.where(ends, ahead, first + CHUNK - 1))
            live = token <= last
        shared = token * STRIDE + head // SHARING * KEY_SIZE + depths
        query = tl.load(queries + shared, live & in_key, 0.0).to(tl.float32)
        key = tl.load(keys + shared, live & in_key, 0.0).to(tl.float32)
        value = tl.load(values + token * STRIDE + head * VALUE_SIZE + columns, live & in_value, 0.0).to(tl.float32)
        step = _softplus(tl.load(steps + token * GATE_STRIDE + head, live, 0.0).to(tl.float32) + bias)
        if betas is not None:
            query *= tl.rsqrt((tl.sum(query * query, -1, keep_dims=True) + eps) * KEY_SIZE)
            key *= tl.rsqrt(tl.sum(key * key, -1, keep_dims=True) + eps)
            share = tl.sigmoid(tl.load(betas + token * GATE_STRIDE + head, live, 0.0).to(tl.float32))
        else:
            step = tl.minimum(tl.maximum(step, least), most)
            share = step
        if CHUNK == 1:
            state, result = _take_token(state, query, key, value, rate * step, share, betas is not None)
        else:
            decays = tl.where(live, rate * step, 0.0)
            state, result = _take_chunk(state, query, key, value, decays, share, betas is not None, CHUNK)
        if skip is not None:
            result += value * tl.load(skip + head)
        tl.store(out + (token * HEADS + head) * VALUE_SIZE + columns, result, live & in_value)
        save = tl.load(tokens + 2 * last + 1)
        if save >= 0:
            tl.store(places + save * (HEADS * KEY_SIZE * VALUE_SIZE), state, inside)
        first = last + 1


@triton.jit
def _take_token(state, query, key, value, decay, share, DELTA: tl.constexpr):
    """`decay` is a logarithm. The state takes a `share` of the value, less what it recalls under the delta rule."""
    state *= tl.exp(decay)
    if DELTA:
        value -= tl.sum(key[:, None] * state, 0)
    state += key[:, None] * (value * share)[None, :]
    return state, tl.sum(query[:, None] * state, 0)


@triton.jit
def _take_chunk(state, queries, keys, values, decays, shares, DELTA: tl.constexpr, CHUNK: tl.constexpr):
    """The same for a row of each per token. A row of zeros changes nothing."""
    later, earlier = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    # Sums from one token to another, since a difference of two sums from the start would lose the small decays.
    between = tl.where(later > earlier, decays, 0.0)
    kept = tl.where(later >= earlier, tl.exp(tl.cumsum(between, 0)), 0.0)
    from_start, to_end = tl.exp(tl.cumsum(decays, 0)), tl.exp(tl.sum(between, 0))[:, None]
    if DELTA:
        # What a token adds depends on what the chunk's earlier tokens have added: a triangular system.
        overlaps = tl.dot(keys, tl.trans(keys)) * kept * shares
        added = tl.dot(_invert(overlaps, CHUNK), (values - from_start * tl.dot(keys, state)) * shares)
    else:
        added = values * shares
    results = tl.dot(tl.dot(queries, tl.trans(keys)) * kept, added, from_start * tl.dot(queries, state))
    return tl.dot(tl.trans(keys), added * to_end, state * tl.exp(tl.sum(decays))), results


@triton.jit
def _invert(lower, SIZE: tl.constexpr):
    """The inverse of the identity plus what lies below the diagonal, from blocks that double in size.

    A series of powers would take fewer matmuls, but its terms cancel badly where keys repeat.
    """
    rows, columns = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    apart = tl.where(rows > columns, rows ^ columns, 0)
    inverse, block = tl.where(rows == columns, 1.0, tl.where(apart == 1, -lower, 0.0)), 2
    while block < SIZE:
        inverse -= tl.dot(inverse, tl.dot(tl.where(apart // block == 1, lower, 0.0), inverse))
        block *= 2
    return inverse


@triton.jit
def _softplus(x):
    """Far below zero, `1 + small` would round most of `small` away, so a series takes the logarithm's place."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit(do_not_specialize=["module", "count"])
def _gated_norm(
    x, gates, out, weight, adapters, module, count, eps,
    GATE_STRIDE: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr, WEIGHTS: tl.constexpr,
    GATE_FIRST: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    tokens, within = rows // GROUPS, tl.arange(0, COLUMNS)[None, :]
    inside, columns = (tokens < count) & (within < SIZE), rows % GROUPS * SIZE + within
    values = tl.load(x + rows * SIZE + within, inside, 0.0).to(tl.float32)
    gate = tl.load(gates + tokens * GATE_STRIDE + columns, inside, 0.0).to(tl.float32)
    gated = values * gate * tl.sigmoid(gate)
    if GATE_FIRST:
        values = gated
    gated *= tl.rsqrt(tl.sum(values * values, 1) / SIZE + eps)[:, None]
    gated *= norm_vector(weight, adapters, module, 0, tokens, count, columns % WEIGHTS, WEIGHTS)
    tl.store(out + rows * SIZE + within, gated, inside)
