"""Attention in plain torch, for the reference back end and for transformers' models."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from shardline.backends.batch import PAGE_TOKENS, Batch
from shardline.backends.interface import AttentionSettings, CacheShape


def cache_size(cache: CacheShape, pages: int) -> torch.Size:
    """[slots, halves, pages, page tokens, kv heads, head size].

    Groups of different shapes must agree on a page's memory. So there, all that a page holds of a token lies together.
    """
    if not cache.by_group:
        return torch.Size([cache.slots, cache.halves, pages, PAGE_TOKENS, cache.kv_heads, cache.head_size])
    return torch.Size([1, 1, pages, PAGE_TOKENS, 1, max(_token_size(shape).numel() for shape in cache.shapes)])


def layer_cache(memory: Tensor, cache: CacheShape, settings: AttentionSettings) -> Tensor:
    """A layer's view of `memory` of `cache_size`: [halves, pages, page tokens, kv heads, head size]."""
    if not cache.by_group:
        return memory[settings.slot]
    size = _token_size(cache.of_group(settings.group))
    return torch.unflatten(memory[0, 0, :, :, 0, : size.numel()], 2, size)[:, :, settings.slot].movedim(2, 0)


def _token_size(shape: CacheShape) -> torch.Size:
    return torch.Size([shape.slots, shape.halves, shape.kv_heads, shape.head_size])


@dataclass(frozen=True)
class AttentionMask:
    """Which earlier keys a token sees: all, those of a sliding `window`, or those of its own `chunk`."""

    window: int | None = None
    chunk: int | None = None
    always_causal: bool = False  # even among an image's tokens

    def first_keys(self, positions: Tensor) -> Tensor:
        if self.window is not None:
            return (positions + 1 - self.window).clamp(min=0)
        return positions - positions % self.chunk if self.chunk is not None else torch.zeros_like(positions)


@dataclass(frozen=True)
class LayerCache:
    keys: Tensor  # [pages * PAGE_TOKENS, kv heads, head size]
    values: Tensor


@dataclass(frozen=True)
class _RowPlan:
    tokens: slice
    places: Tensor  # in the cache, of every key that some token of the row sees; the row's own come last
    visible: Tensor  # [tokens, keys]


class PagedAttention:
    """Attention for one step's layers that share a page table and a mask."""

    def __init__(self, batch: Batch, group: int, mask: AttentionMask, device: torch.device) -> None:
        self._rows = []
        for row in batch.rows:
            queries = torch.arange(row.position, row.position + row.size)
            first_keys = mask.first_keys(queries)
            keys = torch.arange(int(first_keys[0]), row.position + row.size)
            places = torch.tensor(row.tables[group])[keys // PAGE_TOKENS] * PAGE_TOKENS + keys % PAGE_TOKENS
            last_keys = queries.clone()
            for span in row.multimodal.bidirectional if row.multimodal and not mask.always_causal else ():
                own = slice(span.start - row.position, span.stop - row.position)
                last_keys[own] = span[-1]
                if row.multimodal and row.multimodal.beyond_windows:
                    first_keys[own] = first_keys[own].clamp(max=span.start)
            visible = (keys >= first_keys[:, None]) & (keys <= last_keys[:, None])
            self._rows.append(_RowPlan(slice(row.first, row.first + row.size), places.to(device), visible.to(device)))
        self._new_places = torch.cat([row.places[-len(row.visible) :] for row in self._rows])

    def run(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: LayerCache,
        scale: float,
        soft_cap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Inputs and result are [tokens, heads, size]. `sinks`, [heads], are scores of a key without a value."""
        cache.keys[self._new_places] = key.to(cache.keys.dtype)
        cache.values[self._new_places] = value.to(cache.values.dtype)
        return self.attend(query, cache, scale, soft_cap, sinks)

    def attend(
        self, query: Tensor, cache: LayerCache, scale: float, soft_cap: float | None, sinks: Tensor | None
    ) -> Tensor:
        """To a cache that already has the step's keys and values."""
        results = []
        for row in self._rows:
            q = query[row.tokens].float().transpose(0, 1)
            k = cache.keys[row.places].float().transpose(0, 1)
            v = cache.values[row.places].float().transpose(0, 1)
            if soft_cap is None and sinks is None:
                result = functional.scaled_dot_product_attention(
                    q[None], k[None], v[None], row.visible, scale=scale, enable_gqa=True
                )[0]
            else:
                result = _attend(q, k, v, row.visible, scale, soft_cap, sinks)
            results.append(result.transpose(0, 1))
        return torch.cat(results)


def attend_bidirectionally(
    q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], scale: float, window: int | None
) -> Tensor:
    """As `EagerBackend.attend`."""
    results = [q[:0]]
    for sequence in zip(*(x.split(list(lengths)) for x in (q, k, v)), strict=True):
        positions = torch.arange(len(sequence[0]), device=q.device)
        visible = None if window is None else (positions - positions[:, None]).abs() <= window
        query, key, value = (x.transpose(0, 1)[None] for x in sequence)
        result = functional.scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)
        results.append(result[0].transpose(0, 1))
    return torch.cat(results)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float, soft_cap: float | None, sinks: Tensor | None
) -> Tensor:
    scores = q.unflatten(0, (len(k), -1)) @ k[:, None].mT * scale  # [kv heads, group, tokens, keys]
    if soft_cap is not None:
        scores = torch.tanh(scores / soft_cap) * soft_cap
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks.float().view(len(k), -1, 1, 1))
    return torch.matmul((scores - total).exp(), v[:, None]).flatten(0, 1)
