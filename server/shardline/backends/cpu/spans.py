"""Cuts a step's rows into the attention kernels' tasks. A prefix group is rows that may share their first pages."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from ctypes import c_size_t, c_uint32
from typing import NamedTuple

import numpy as np

from shardline.backends.batch import PAGE_TOKENS, Batch, Row
from shardline.backends.cpu import bindings, ffi
from shardline.backends.cpu.bindings import BLOCK_KEYS
from shardline.backends.interface import CacheShape

# Queries that one task holds: enough to reuse a block of keys, few enough to stay in the L1 cache.
_QUERIES_PER_TASK = 96
# With fewer, threads would wait for the last one.
_TASKS_PER_THREAD = 3
# Each task transposes the latents anew, which fewer heads would not repay.
_LEAST_LATENT_HEADS = 8
_NEVER = 2**32 - 1


class Span(NamedTuple):
    """As the kernels' `Span`."""

    row: int
    tokens: int
    position: int
    table: int
    end: int
    start: int = _NEVER


ffi.check_fields(bindings.Span, Span._fields, c_uint32)


class SpanRule(NamedTuple):
    """How some attention layers need a step to be cut."""

    queries_per_token: int
    wanted_groups: int
    always_causal: bool
    logit_tokens: bool  # the spans hold those alone, and count their rows among them


class Spans:
    def __init__(self, most: int, queries_per_token: int = 1) -> None:
        self.words, self.prefix_groups = np.zeros(len(Span._fields) * most, np.uint32), np.zeros(most + 1, np.uint32)
        self.prefix_group_count = c_size_t()
        self.queries_per_token = queries_per_token

    @staticmethod
    def prefix_groups_for(threads: int, kv_heads: int) -> int:
        """How many prefix groups keep all threads busy."""
        return -(-threads * _TASKS_PER_THREAD // kv_heads)

    @property
    def _tokens_per_task(self) -> int:
        return max(1, _QUERIES_PER_TASK // self.queries_per_token)

    def fill(self, groups: Iterable[Sequence[Span]]) -> None:
        """Each prefix group is cut into tasks as its size requires."""
        words: list[int] = []
        starts, most = [], self._tokens_per_task
        for group in groups:
            room = 0
            for row, tokens, position, table, end, start in group:
                for skip in range(0, tokens, most):
                    if (count := min(most, tokens - skip)) > room:
                        starts.append(len(words) // len(Span._fields))
                        room = most
                    words += (row + skip, count, position + skip, table, end, start)
                    room -= count
        self.words[: len(words)], self.prefix_groups[: len(starts) + 1] = (
            words,
            [*starts, len(words) // len(Span._fields)],
        )
        self.prefix_group_count.value = len(starts)


def heads_per_task(heads: int, cache: CacheShape, threads: int) -> int:
    """All that share a KV head. But a latent may have over a hundred, which would leave one stream a single task."""
    sharing = heads // cache.kv_heads
    if not cache.latent_size:
        return sharing
    most = min(_QUERIES_PER_TASK, max(_LEAST_LATENT_HEADS, heads // threads))
    return max(count for count in range(1, most + 1) if sharing % count == 0)


def prefix_groups(batch: Batch, rule: SpanRule) -> Iterator[Sequence[Span]]:
    """Rows whose first block of keys is in the same pages go together, as far as that leaves enough groups.

    The kernels find out how much a group really shares, which may differ from one cache group to the next.
    """
    sharing: defaultdict[int, list[Span]] = defaultdict(list)
    table = 0
    for row in batch.rows:
        spans = _spans(row, table, rule.always_causal)
        if rule.logit_tokens:
            spans = [part for span in spans for part in _logit_spans(span, batch.logit_tokens)]
        if row.position < BLOCK_KEYS:
            yield from ([span] for span in spans)
        else:
            sharing[row.tables[0][BLOCK_KEYS // PAGE_TOKENS - 1]] += spans
        table += len(row.tables[0])
    size = -(-len(batch.rows) // rule.wanted_groups)
    for spans in sharing.values():
        yield from (spans[start : start + size] for start in range(0, len(spans), size))


def _spans(row: Row, table: int, always_causal: bool) -> list[Span]:
    """A row, cut where its tokens begin or cease to attend bidirectionally."""
    spans, position = [], row.position
    offset = row.first - row.position
    for bidirectional in row.multimodal.bidirectional if row.multimodal and not always_causal else ():
        spans.append(Span(offset + position, bidirectional.start - position, position, table, 0))
        first, end = bidirectional.start, bidirectional.stop
        start = first if row.multimodal and row.multimodal.beyond_windows else _NEVER
        spans.append(Span(offset + first, len(bidirectional), first, table, end, start))
        position = bidirectional.stop
    return [*spans, Span(offset + position, row.position + row.size - position, position, table, 0)]


def _logit_spans(span: Span, logit_tokens: Sequence[int]) -> list[Span]:
    """Each run of logit tokens in `span`."""
    runs: list[Span] = []
    for index in range(bisect_left(logit_tokens, span.row), bisect_left(logit_tokens, span.row + span.tokens)):
        position = span.position + logit_tokens[index] - span.row
        if runs and runs[-1].position + runs[-1].tokens == position:
            runs[-1] = runs[-1]._replace(tokens=runs[-1].tokens + 1)
        else:
            runs.append(Span(index, 1, position, span.table, span.end, span.start))
    return runs
