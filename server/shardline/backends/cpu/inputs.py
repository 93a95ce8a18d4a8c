"""The buffers through which a recording learns each step's tokens, row counts, pages, states, adapters and images."""

from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardline.backends.batch import PAGE_TOKENS, Batch, Frequencies, ImageKV, Limits, Row
from shardline.backends.cpu import abi, bindings
from shardline.backends.cpu.bidirectional import QueryRuns
from shardline.backends.cpu.recurrent import StateSlots
from shardline.backends.cpu.spans import Span, SpanRule, Spans, prefix_groups
from shardline.backends.interface import StateShape

# Rows that one adapter task holds.
_RUN_ROWS = 32
_MAX_IMAGES = 256  # the most that --max-images allows

# A token's flags.
EMBEDDED, CROSS_ATTENDS, AFTER_IMAGE = 1, 2, 4


class Rows:
    def __init__(self, most: int) -> None:
        self.most = most
        self._adapters, self._runs = np.zeros(most, np.uint64), np.zeros(2 * most, np.uint32)
        self.struct = bindings.Rows(adapters=self._adapters.ctypes.data, runs=self._runs.ctypes.data)

    def fill(self, count: int, adapted: Iterable[tuple[int, int, Any]]) -> None:
        if count > self.most:
            raise ValueError(f"{count} rows do not fit into {self.most}")
        adapters = [0] * count
        runs: list[int] = []
        for start, end, adapter in adapted:
            adapters[start:end] = [adapter.address] * (end - start)
            for first in range(start, end, _RUN_ROWS):
                runs += (first, min(_RUN_ROWS, end - first))
        if runs:
            self._adapters[:count], self._runs[: len(runs)] = adapters, runs
        self.struct.count, self.struct.run_count = count, len(runs) // 2


class Inputs:
    def __init__(self, limits: Limits, state: StateShape, state_memory: torch.Tensor) -> None:
        self.limits = limits
        self.token_rows, self.logit_rows = Rows(limits.tokens), Rows(limits.rows)
        self.tokens = np.zeros(limits.tokens, np.uint32)
        self.positions = np.zeros(limits.tokens, np.uint32)
        self.logit_tokens = np.zeros(limits.tokens, np.uint32)
        self.cross_spans = Spans(limits.tokens)
        self.states = StateSlots(state, limits, state_memory)
        self.flags = np.zeros(limits.tokens, np.uint8)
        # Each cross-attention span has a token, and sees an image at most once.
        self.images = np.zeros(limits.tokens * _MAX_IMAGES, np.dtype(bindings.ImageKV))
        self.embeddings: dict[int, torch.Tensor] = {}  # by depth; a recording that takes them puts its buffers here
        self._spans: dict[SpanRule, Spans] = {}
        self._tables: dict[int, NDArray[np.uint32]] = {}
        self._angles: list[tuple[Frequencies, NDArray[np.float32]]] = []
        self._query_runs: QueryRuns | None = None
        self._had_images = False

    def spans(self, rule: SpanRule) -> Spans:
        if rule not in self._spans:
            self._spans[rule] = Spans(self.limits.tokens, rule.queries_per_token)
        return self._spans[rule]

    def tables(self, group: int) -> NDArray[np.uint32]:
        if group not in self._tables:
            self._tables[group] = np.zeros(self.limits.rows * -(-self.limits.length // PAGE_TOKENS), np.uint32)
        return self._tables[group]

    def query_runs(self) -> QueryRuns:
        self._query_runs = self._query_runs or QueryRuns(self.limits.tokens)
        return self._query_runs

    def angles(self, frequencies: Frequencies) -> NDArray[np.float32]:
        pairs = len(frequencies(0))
        buffer = np.zeros((self.limits.tokens, abi.padded(pairs)), np.float32)[:, :pairs]
        self._angles.append((frequencies, buffer))
        return buffer

    def fill(self, batch: Batch) -> None:
        count = len(batch.tokens)
        self.token_rows.fill(count, batch.adapted(logits=False))
        self.logit_rows.fill(len(batch.logit_tokens), batch.adapted(logits=True))
        self.tokens[:count], self.positions[:count] = batch.tokens, batch.positions
        self.logit_tokens[: len(batch.logit_tokens)] = batch.logit_tokens
        for frequencies, angles in self._angles:
            angles[:count] = batch.angles(frequencies)

        for rule, spans in self._spans.items():
            spans.fill(prefix_groups(batch, rule))
        if self._query_runs:
            self._query_runs.fill([row.size for row in batch.rows])
        for group, buffer in self._tables.items():
            joined = array("I")
            for row in batch.rows:
                joined += row.tables[group]
            buffer[: len(joined)] = joined
        if self.states.shape.layers:
            self.states.fill(batch)
        multimodal = [row for row in batch.rows if row.multimodal]
        if multimodal or self._had_images:
            self._fill_images(multimodal)
        self._had_images = bool(multimodal)

    def _fill_images(self, rows: list[Row]) -> None:
        self.flags[:] = 0
        spans = []
        images: list[ImageKV] = []
        for row in rows:
            for token, values in row.multimodal.embeddings if row.multimodal else ():
                tokens = slice(row.first + token, row.first + token + len(values))
                self.flags[tokens] = EMBEDDED
                for depth, buffer in self.embeddings.items():
                    buffer[tokens] = values.split(buffer.shape[1], 1)[depth]
            for tokens, cross_span in row.cross_attention_spans():
                first_image = len(images)
                images += cross_span.images
                spans.append([Span(tokens.start, tokens.stop - tokens.start, 0, first_image, len(images))])
                self.flags[tokens] = CROSS_ATTENDS | AFTER_IMAGE * cross_span.after_image
        self.images["pages"][: len(images)] = [image.state.data_ptr() for image in images]
        self.images["keys"][: len(images)] = [image.keys for image in images]
        self.cross_spans.fill(spans)
