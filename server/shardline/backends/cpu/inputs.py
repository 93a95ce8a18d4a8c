"""The buffers through which a recording learns each step's tokens, row counts, pages, adapters and images."""

from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardline.backends.batch import PAGE_TOKENS, Batch, Frequencies, Limits, Row
from shardline.backends.cpu import abi
from shardline.backends.cpu.spans import Span, Spans, teams

# Rows that one adapter task holds.
_RUN_ROWS = 32
_MAX_IMAGES = 256  # the most that --max-images allows

# A token's flags.
EMBEDDED, CROSS_ATTENDS, AFTER_IMAGE = 1, 2, 4


class Rows:
    def __init__(self, most: int) -> None:
        self.most = most
        self._adapters, self._runs = np.zeros(most, np.uint64), np.zeros(2 * most, np.uint32)
        self.abi = abi.Rows(0, self._adapters.ctypes.data, self._runs.ctypes.data, 0)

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
        self.abi.count, self.abi.run_count = count, len(runs) // 2


class Inputs:
    def __init__(self, limits: Limits, wanted_teams: int) -> None:
        self.limits = limits
        self._wanted_teams = wanted_teams
        self.token_rows, self.logit_rows = Rows(limits.tokens), Rows(limits.rows)
        self.tokens = np.zeros(limits.tokens, np.uint32)
        self.positions = np.zeros(limits.tokens, np.uint32)
        self.logit_tokens = np.zeros(limits.tokens, np.uint32)
        self.spans, self.cross_spans = Spans(limits.tokens), Spans(limits.tokens)
        self.flags = np.zeros(limits.tokens, np.uint8)
        # Pairs of an address and a key count. Each gaze has a token, and views an image at most once.
        self.views = np.zeros(2 * limits.tokens * _MAX_IMAGES, np.uint64)
        self.embeddings = torch.empty(0)  # a recording that takes them puts its buffer here
        self._tables: dict[int, NDArray[np.uint32]] = {}
        self._angles: list[tuple[Frequencies, NDArray[np.float32]]] = []
        self._had_images = False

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
        self.token_rows.fill(count, batch.adapted(logits=False))
        self.logit_rows.fill(len(batch.logit_tokens), batch.adapted(logits=True))
        self.tokens[:count], self.positions[:count] = batch.tokens, batch.positions
        self.logit_tokens[: len(batch.logit_tokens)] = batch.logit_tokens
        for frequencies, angles in self._angles:
            angles[:count] = batch.angles(frequencies)

        self.spans.fill(teams(batch.rows, self._wanted_teams))
        for group, buffer in self._tables.items():
            joined = array("I")
            for row in batch.rows:
                joined += row.tables[group]
            buffer[: len(joined)] = joined
        seeing = [row for row in batch.rows if row.multimodal]
        if seeing or self._had_images:
            self._fill_images(seeing)
        self._had_images = bool(seeing)

    def _fill_images(self, rows: list[Row]) -> None:
        self.flags[:] = 0
        spans = []
        views: list[int] = []
        for row in rows:
            for token, values in row.multimodal.embeddings if row.multimodal else ():
                tokens = slice(row.first + token, row.first + token + len(values))
                self.embeddings[tokens], self.flags[tokens] = values, EMBEDDED
            for tokens, cross_span in row.cross_attention_spans():
                first_view = len(views) // 2
                views += (word for view in cross_span.images for word in (view.state.data_ptr(), view.keys))
                spans.append([Span(tokens.start, tokens.stop - tokens.start, 0, first_view, len(views) // 2)])
                self.flags[tokens] = CROSS_ATTENDS | AFTER_IMAGE * cross_span.after_image
        self.views[: len(views)] = views
        self.cross_spans.fill(spans)
