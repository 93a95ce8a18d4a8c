"""Attention over whole sequences, with no KV cache: the kernel's arguments, for recorded and eager calls alike."""

from collections.abc import Iterable, Sequence
from ctypes import addressof, c_size_t, c_uint32

import numpy as np

from shardline.backends.cpu import bindings, ffi
from shardline.backends.interface import BidirectionalSettings

# Each task packs the keys and values anew, which so many queries repay.
_QUERIES_PER_TASK = 256
_NO_WINDOW = 2**32

ffi.check_fields(bindings.QueryRun, ("row", "length", "first", "end"), c_uint32)


class QueryRuns:
    """Cuts sequences that lie one after another, of at most `tokens` in all, into the kernel's tasks."""

    def __init__(self, tokens: int) -> None:
        self._words = np.zeros(4 * tokens, np.uint32)
        self._count = c_size_t()

    def fill(self, lengths: Sequence[int], seen: Sequence[int] | None = None) -> None:
        """`seen` is how many of each one's first keys are attended to, if not all."""
        words: list[int] = []
        row = 0
        for length, keys in zip(lengths, seen or lengths, strict=True):
            for first in range(0, length, _QUERIES_PER_TASK):
                words += (row, min(keys, length), first, min(length, first + _QUERIES_PER_TASK))
            row += length
        self._words[: len(words)], self._count.value = words, len(words) // 4

    def attention(
        self,
        heads: Iterable[bindings.Heads],
        cos_sin: bindings.Matrix | None,
        settings: BidirectionalSettings,
        out: bindings.Matrix,
    ) -> bindings.BidirectionalAttention:
        queries, keys, values = heads
        return bindings.BidirectionalAttention(
            queries=queries,
            keys=keys,
            values=values,
            cos_sin=cos_sin or bindings.Matrix(data=out.data, rows=out.rows, width=0),
            runs=self._words.ctypes.data,
            run_count=addressof(self._count),
            heads=settings.heads,
            kv_heads=settings.kv_heads,
            head_size=settings.head_size,
            window=_NO_WINDOW if settings.window is None else settings.window,
            scale=settings.scale,
            out=out,
        )
