"""RoPE fused with the KV cache's write, and paged attention for any head size, window, cap, sinks and image mask.

A latent cache has keys alone. A block of them is read once, and its last columns also serve as the values.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline.backends.batch import PAGE_TOKENS
from shardline.backends.cuda.kernels.numerics import from_fp8, tanh, to_fp8
from shardline.backends.interface import AttentionSettings, BidirectionalSettings, CacheShape, QueryScaling

_PAGE = tl.constexpr(PAGE_TOKENS)
_FP8_EXPONENTS = {torch.float8_e4m3fn: 4, torch.float8_e5m2: 5}
_NO_WINDOW = 2**30
_WRITTEN_TOKENS = 16
_MOST_SPLITS = 16
# The maximum before any key. It is finite, so that a block in which a query sees nothing changes none of its bits.
_FLOOR = tl.constexpr(-1e30)


class Pages(NamedTuple):
    """Where a step's tokens lie in one cache group."""

    positions: Tensor
    table_starts: Tensor  # of each token's sequence
    entries: Tensor  # one page for each of `groups`
    groups: int
    group: int


class Tile(NamedTuple):
    """What one program holds: query heads of one key head for a span of tokens, and a block of keys."""

    queries: int
    keys: int
    size: int  # of a value, padded
    heads: int
    tokens: int
    decoding: bool

    @staticmethod
    def of(heads: int, cache: CacheShape, dtype: torch.dtype, decoding: bool, tensor_cores: bool) -> "Tile":
        """The tile fits the 99 KiB of shared memory of sm_86 and sm_89, or without `tensor_cores` sm_75's 64."""
        size, group_size = _padded(cache.value_size), heads // cache.kv_heads
        keys, queries = (min(64, max(16, room // (size * dtype.itemsize))) for room in (16384, 32768))
        if not tensor_cores:
            keys, queries = 16, 16 if size <= 256 else 8
        if decoding:
            queries = min(queries, _padded(group_size))
        heads = min(group_size, queries)
        return Tile(queries, keys, size, heads, 1 if decoding else queries // heads, decoding)

    def programs(self, heads: int, kv_heads: int) -> int:
        """For one span."""
        return kv_heads * -(-heads // kv_heads // self.heads)


def rope_and_write_kv(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    cos_sin: Tensor | None,
    cache: Tensor,
    pages: Pages,
    scaling: QueryScaling | None,
) -> Tensor:
    """Gives rotated queries. Heads are [tokens, heads, size]; `cache` is [2 or 1, pages, tokens, kv heads, size]."""
    count, heads, size = q.shape
    out, (keys, values, exponent) = q.new_empty(q.shape), _bytes(cache)
    _rope_and_write_kv[triton.cdiv(count, _WRITTEN_TOKENS), heads + k.shape[1]](
        *(q, k, v, cos_sin, out, keys, values, *pages, count, *(scaling or (None, None))),
        *(q.stride(0), k.stride(0), 0 if v is None else v.stride(0), cache.stride(2), heads, size),
        *(0 if cos_sin is None else cos_sin.shape[1] // 2, exponent, _WRITTEN_TOKENS, triton.next_power_of_2(size)),
        num_warps=8 if size > 256 else 4,
    )
    return out


def attend(
    q: Tensor,
    cache: Tensor,
    value_size: int,
    pages: Pages,
    last_keys: Tensor,
    spans: Tensor,
    tile: Tile,
    settings: AttentionSettings,
    multiprocessors: int,
) -> Tensor:
    """`spans` holds first tokens and counts. A decoding tile's keys are split until the GPU is full."""
    (count, heads, size), kv_heads = q.shape, cache.shape[3]
    programs = tile.programs(heads, kv_heads)
    splits = min(_MOST_SPLITS, max(1, 2 * multiprocessors // (count * programs))) if tile.decoding else 1
    out, (keys, values, exponent) = q.new_empty(count, heads, value_size), _bytes(cache)
    parts = q.new_empty(count, heads, splits, value_size, dtype=torch.float32) if splits > 1 else out
    weights = q.new_empty(count, heads, splits, dtype=torch.float32) if splits > 1 else None
    _attend[len(spans), programs, splits](
        *(q, keys, values, settings.sinks, parts, weights, spans, last_keys, *pages),
        *(settings.window or _NO_WINDOW, settings.scale, settings.soft_cap or 0.0, heads, kv_heads, size, value_size),
        *(cache.stride(2), exponent, _padded(size - value_size), *tile[:4]),
        num_stages=2,
        num_warps=8 if tile.size > 256 else 4,
    )
    if splits > 1:
        _merge[(count * heads,)](parts, weights, out, splits, value_size, _MOST_SPLITS, tile.size)
    return out


def cross_attend(
    q: Tensor, words: Tensor, spans: Tensor, tile: Tile, kv_heads: int, settings: AttentionSettings
) -> Tensor:
    """A span is a first token, a count, and the start and end of its images among `words`.

    An image is three words: the address of [slots, 2, tokens, kv heads, size], those tokens, and how many are seen.
    """
    out = torch.zeros_like(q)
    _cross_attend[len(spans), tile.programs(q.shape[1], kv_heads)](
        q, out, spans, words, settings.slot, settings.scale, q.shape[1], kv_heads, q.shape[2], *tile[:4], num_stages=2
    )
    return out


def attend_bidirectionally(
    heads: Sequence[Tensor], cos_sin: Tensor | None, spans: Tensor, tile: Tile, settings: BidirectionalSettings
) -> Tensor:
    """Rotates queries and keys as it reads them. A span is a first token, a count, and its sequence's start and end."""
    q, k, v = heads
    out = q.new_empty(q.shape)
    _attend_bidirectionally[len(spans), tile.programs(settings.heads, settings.kv_heads)](
        *(q, k, v, cos_sin, out, spans, _NO_WINDOW if settings.window is None else settings.window, settings.scale),
        *(q.stride(0), k.stride(0), v.stride(0), settings.heads, settings.kv_heads, settings.head_size),
        *(0 if cos_sin is None else cos_sin.shape[1] // 2, *tile[:4]),
        num_stages=2 if cos_sin is None else 1,  # the cosines and sines of a block of keys take shared memory too
    )
    return out


def _padded(size: int) -> int:
    padded: int = max(16, triton.next_power_of_2(size))
    return padded


def _bytes(cache: Tensor) -> tuple[Tensor, Tensor | None, int]:
    """Triton has no float8_e4m3fn before sm_89, so the kernels take 8-bit caches as bytes."""
    exponent = _FP8_EXPONENTS.get(cache.dtype, 0)
    halves = cache.view(torch.uint8) if exponent else cache
    return halves[0], halves[1] if len(halves) == 2 else None, exponent


@triton.jit
def _places(entries, table_starts, groups, group, positions, wanted):
    return (
        tl.load(entries + (table_starts + positions // _PAGE) * groups + group, wanted, 0) * _PAGE + positions % _PAGE
    )


@triton.jit
def _rotated(head, cos_sin, tokens, columns, inside, PAIRS: tl.constexpr):
    values = tl.load(head + columns, inside, 0.0).to(tl.float32)
    if cos_sin is not None:
        rotated, pair = inside & (columns < 2 * PAIRS), cos_sin + tokens * 2 * PAIRS + columns % PAIRS
        partners = tl.load(head + (columns + PAIRS) % (2 * PAIRS), rotated, 0.0).to(tl.float32)
        partners = tl.where(columns < PAIRS, -partners, partners)
        values = values * tl.load(pair, rotated, 1.0) + partners * tl.load(pair + PAIRS, rotated, 0.0)
    return values


@triton.jit(do_not_specialize=["groups", "group", "count", "length"])
def _rope_and_write_kv(
    q, k, v, cos_sin, out, keys, values, positions, table_starts, entries, groups, group, count, beta, length,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, STRIDE: tl.constexpr, HEADS: tl.constexpr,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, EXPONENT: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    tokens = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    head, columns = tl.program_id(1), tl.arange(0, COLUMNS)[None, :]
    live = tokens < count
    inside = live & (columns < SIZE)
    position = tl.load(positions + tokens, live, 0)
    if head < HEADS:
        query = _rotated(q + tokens * Q_STRIDE + head * SIZE, cos_sin, tokens, columns, inside, PAIRS)
        if beta is not None:
            query *= 1 + beta * tl.log((1 + position // length).to(tl.float32))
        tl.store(out + (tokens * HEADS + head) * SIZE + columns, query, inside)
    else:
        offset = (head - HEADS) * SIZE
        key = _rotated(k + tokens * K_STRIDE + offset, cos_sin, tokens, columns, inside, PAIRS)
        own = tl.load(table_starts + tokens, live, 0)
        target = _places(entries, own, groups, group, position, live) * STRIDE + offset + columns
        _write(keys + target, key, inside, EXPONENT)
        if v is not None:
            _write(values + target, tl.load(v + tokens * V_STRIDE + offset + columns, inside, 0.0), inside, EXPONENT)


@triton.jit
def _write(target, values, inside, EXPONENT: tl.constexpr):
    if EXPONENT:
        values = to_fp8(values.to(tl.float32), EXPONENT)
    tl.store(target, values, inside)


@triton.jit
def _read(source, inside, DTYPE: tl.constexpr, EXPONENT: tl.constexpr):
    values = tl.load(source, inside, 0)
    if EXPONENT:
        values = from_fp8(values, EXPONENT).to(DTYPE)
    return values


@triton.jit
def _queries(span, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, QUERIES: tl.constexpr, TILE_HEADS: tl.constexpr):
    """The tile's key head, and its queries' tokens, heads and liveness. One that is not live repeats one that is."""
    GROUP_SIZE: tl.constexpr = HEADS // KV_HEADS
    index, count, kv_head = tl.arange(0, QUERIES), tl.load(span + 1), tl.program_id(1) % KV_HEADS
    tokens = tl.load(span) + tl.maximum(tl.minimum(index // TILE_HEADS, count - 1), 0)
    members = tl.program_id(1) // KV_HEADS * TILE_HEADS + index % TILE_HEADS
    live = (index // TILE_HEADS < count) & (members < GROUP_SIZE)
    return kv_head, tokens, kv_head * GROUP_SIZE + tl.minimum(members, GROUP_SIZE - 1), live


@triton.jit
def _online_softmax(scores, value, visible, max_score, total, result, CAP: tl.constexpr):
    """One more block of keys in an online softmax."""
    if CAP > 0:
        scores = tanh(scores / CAP) * CAP
    scores = tl.where(visible, scores, -float("inf"))
    new_max = tl.maximum(max_score, tl.max(scores, 1))
    probs, rescale = tl.exp(scores - new_max[:, None]), tl.exp(max_score - new_max)
    result = tl.dot(probs.to(value.dtype), value, result * rescale[:, None], input_precision="ieee")
    return new_max, total * rescale + tl.sum(probs, 1), result


@triton.jit(do_not_specialize=["groups", "group", "window"])
def _attend(
    q, keys, values, sinks, out, weights, spans, last_keys, positions, table_starts, entries, groups, group, window,
    scale, CAP: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    STRIDE: tl.constexpr, EXPONENT: tl.constexpr, FRONT_COLUMNS: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, TILE_HEADS: tl.constexpr,
):  # fmt: skip
    # What a key has before its latent is a matmul of its own: 576 columns would be padded to 1024, 64 and 512 are not.
    FRONT: tl.constexpr = SIZE - VALUE_SIZE
    span, split, splits = spans + 2 * tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    if tl.load(span + 1) == 0:  # a graph's spare one
        return
    kv_head, tokens, heads, live = _queries(span, HEADS, KV_HEADS, QUERIES, TILE_HEADS)
    rows, columns, front = tokens * HEADS + heads, tl.arange(0, COLUMNS)[None, :], tl.arange(0, FRONT_COLUMNS)[None, :]
    query = tl.load(q + rows[:, None] * SIZE + FRONT + columns, columns < VALUE_SIZE, 0.0)
    if FRONT:
        query_front = tl.load(q + rows[:, None] * SIZE + front, front < FRONT, 0.0)
    first = tl.maximum(tl.load(positions + tokens).to(tl.int32) + 1 - window, 0)
    last = tl.load(last_keys + tokens).to(tl.int32)
    start, end, own = tl.min(first), tl.max(last) + 1, tl.load(table_starts + tl.load(span))

    max_score, total = tl.full((QUERIES,), _FLOOR, tl.float32), tl.zeros((QUERIES,), tl.float32)
    if sinks is not None:
        sink = tl.where(split == 0, tl.load(sinks + heads), -float("inf"))
        max_score = tl.maximum(max_score, sink)
        total = tl.exp(sink - max_score)
    result = tl.zeros((QUERIES, COLUMNS), tl.float32)
    for block in range(start // KEYS + split, tl.cdiv(end, KEYS), splits):
        at = block * KEYS + tl.arange(0, KEYS)
        # What lies outside may be another sequence's, and not finite.
        wanted = (at >= start) & (at < end)
        source = _places(entries, own, groups, group, at, wanted)[:, None] * STRIDE + kv_head * SIZE
        inside = wanted[:, None] & (columns < VALUE_SIZE)
        key = _read(keys + source + FRONT + columns, inside, query.dtype, EXPONENT)
        value = key if values is None else _read(values + source + columns, inside, query.dtype, EXPONENT)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if FRONT:
            key_front = _read(keys + source + front, wanted[:, None] & (front < FRONT), query.dtype, EXPONENT)
            scores = tl.dot(query_front, tl.trans(key_front), scores, input_precision="ieee")
        visible = (at[None, :] >= first[:, None]) & (at[None, :] <= last[:, None])
        max_score, total, result = _online_softmax(scores * scale, value, visible, max_score, total, result, CAP)

    total = tl.where(total == 0, 1.0, total)  # a split without keys, whose maximum leaves it no weight
    target, stored = rows * splits + split, live[:, None] & (columns < VALUE_SIZE)
    tl.store(out + target[:, None] * VALUE_SIZE + columns, result / total[:, None], stored)
    if weights is not None:
        tl.store(weights + target, max_score + tl.log(total), live)


@triton.jit(do_not_specialize=["splits"])
def _merge(parts, weights, out, splits, SIZE: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr):
    index, columns = tl.arange(0, SPLITS), tl.arange(0, COLUMNS)
    places, present = tl.program_id(0) * splits + index, index < splits
    logs = tl.load(weights + places, present, -float("inf"))
    probs = tl.exp(logs - tl.max(logs))
    values = tl.load(
        parts + places[:, None] * SIZE + columns[None, :], present[:, None] & (columns[None, :] < SIZE), 0.0
    )
    merged = tl.sum(values * probs[:, None], 0) / tl.sum(probs)
    tl.store(out + tl.program_id(0) * SIZE + columns, merged, columns < SIZE)


@triton.jit(do_not_specialize=["slot"])
def _cross_attend(
    q, out, spans, words, slot, scale, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, TILE_HEADS: tl.constexpr,
):  # fmt: skip
    span = spans + 4 * tl.program_id(0)
    kv_head, tokens, heads, live = _queries(span, HEADS, KV_HEADS, QUERIES, TILE_HEADS)
    rows, columns = tokens * HEADS + heads, tl.arange(0, COLUMNS)[None, :]
    query = tl.load(q + rows[:, None] * SIZE + columns, columns < SIZE, 0.0)
    max_score, total = tl.full((QUERIES,), _FLOOR, tl.float32), tl.zeros((QUERIES,), tl.float32)
    result = tl.zeros((QUERIES, COLUMNS), tl.float32)
    for image in range(tl.load(span + 2), tl.load(span + 3), 3):
        state = tl.multiple_of(tl.load(words + image).to(tl.pointer_type(q.dtype.element_ty)), 16)
        half, seen = tl.load(words + image + 1) * KV_HEADS * SIZE, tl.load(words + image + 2).to(tl.int32)
        for first in range(0, seen, KEYS):
            at = first + tl.arange(0, KEYS)
            source = state + 2 * slot * half + (at[:, None] * KV_HEADS + kv_head) * SIZE + columns
            inside = (at[:, None] < seen) & (columns < SIZE)
            key, value = tl.load(source, inside, 0.0), tl.load(source + half, inside, 0.0)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
            max_score, total, result = _online_softmax(scores, value, at[None, :] < seen, max_score, total, result, 0.0)
    total = tl.where(total == 0, 1.0, total)
    tl.store(out + rows[:, None] * SIZE + columns, result / total[:, None], live[:, None] & (columns < SIZE))


@triton.jit(do_not_specialize=["window"])
def _attend_bidirectionally(
    q, k, v, cos_sin, out, spans, window, scale, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, TILE_HEADS: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = q.dtype.element_ty
    span, columns = spans + 4 * tl.program_id(0), tl.arange(0, COLUMNS)[None, :]
    kv_head, tokens, heads, live = _queries(span, HEADS, KV_HEADS, QUERIES, TILE_HEADS)
    stored, source = live[:, None] & (columns < SIZE), q + (tokens * Q_STRIDE + heads * SIZE)[:, None]
    query = _rotated(source, cos_sin, tokens[:, None], columns, stored, PAIRS).to(dtype)
    start = tl.maximum(tl.load(span + 2), tl.load(span) - window)
    end = tl.minimum(tl.load(span + 3), tl.load(span) + tl.load(span + 1) + window)
    max_score, total = tl.full((QUERIES,), _FLOOR, tl.float32), tl.zeros((QUERIES,), tl.float32)
    result = tl.zeros((QUERIES, COLUMNS), tl.float32)
    for block in range(0, tl.cdiv(end - start, KEYS)):
        at = start + block * KEYS + tl.arange(0, KEYS)
        inside = (at[:, None] < end) & (columns < SIZE)
        key = _rotated(k + at[:, None] * K_STRIDE + kv_head * SIZE, cos_sin, at[:, None], columns, inside, PAIRS)
        value = tl.load(v + at[:, None] * V_STRIDE + kv_head * SIZE + columns, inside, 0.0)
        scores = tl.dot(query, tl.trans(key.to(dtype)), input_precision="ieee") * scale
        visible = (at[None, :] < end) & (tl.abs(at[None, :] - tokens[:, None]) <= window)
        max_score, total, result = _online_softmax(scores, value, visible, max_score, total, result, 0.0)
    tl.store(out + (tokens * HEADS + heads)[:, None] * SIZE + columns, result / total[:, None], stored)
