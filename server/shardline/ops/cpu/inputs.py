"""The buffers through which a recording learns each step's tokens, row counts and pages."""

from array import array
from ctypes import c_size_t

import numpy as np
from numpy.typing import NDArray

from shardline.ops.batch import PAGE_TOKENS, Batch, Frequencies, Limits
from shardline.ops.cpu import abi

# Queries that one attention task holds: enough to reuse a block of keys, few enough to stay in the L1 cache.
_QUERIES_PER_TASK = 96


class Inputs:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.token_count, self.logit_count, self.span_count = c_size_t(), c_size_t(), c_size_t()
        self.tokens = np.zeros(limits.tokens, np.uint32)
        self.positions = np.zeros(limits.tokens, np.uint32)
        self.logit_tokens = np.zeros(limits.tokens, np.uint32)
        self._spans = np.zeros(4 * limits.tokens, np.uint32)
        self._span_tokens = 1
        self._tables: dict[int, NDArray[np.uint32]] = {}
        self._angles: list[tuple[Frequencies, NDArray[np.float32]]] = []

    def spans(self, queries_per_token: int) -> NDArray[np.uint32]:
        self._span_tokens = max(1, _QUERIES_PER_TASK // queries_per_token)
        return self._spans

    def tables(self, group: int) -> NDArray[np.uint32]:
        if group not in self._tables:
            self._tables[group] = np.zeros(self.limits.rows * -(-self.limits.length // PAGE_TOKENS), np.uint32)
        return self._tables[group]

    def angles(self, frequencies: Frequencies) -> NDArray[np.float32]:
        pairs = len(frequencies(0))
        buffer = np.zeros((self.limits.tokens, abi.padded(pairs)), np.float32)[:, :pairs]
        self._angles.append((frequencies, buffer))
        return buffer

    def fill(self, batch: Batch) -> None:
        count = len(batch.tokens)
        self.tokens[:count], self.positions[:count] = batch.tokens, batch.positions
        self.logit_tokens[: len(batch.logit_tokens)] = batch.logit_tokens
        for frequencies, angles in self._angles:
            angles[:count] = batch.angles(frequencies)

        spans: list[int] = []
        table = 0
        for first, size, position, tables, _ in batch.rows:
            for skip in range(0, size, self._span_tokens):
                spans += (first + skip, min(self._span_tokens, size - skip), position + skip, table)
            table += len(tables[0])
        self._spans[: len(spans)] = spans
        for group, buffer in self._tables.items():
            joined = array("I")
            for row in batch.rows:
                joined += row.tables[group]
            buffer[:table] = joined
        self.token_count.value, self.logit_count.value = count, len(batch.logit_tokens)
        self.span_count.value = len(spans) // 4
