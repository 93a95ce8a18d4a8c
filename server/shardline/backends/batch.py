"""One step's tokens, as arrays."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

PAGE_TOKENS = 32

# The radians by which each pair of a head rotates per position, given a row's `rope_length`.
Frequencies = Callable[[int], NDArray[np.float32]]


class ImageKV(NamedTuple):
    """The leading keys of an image's KV, which the back end made."""

    state: Any
    keys: int


class CrossAttentionSpan(NamedTuple):
    """What the positions from `start` on attend to in cross-attention layers, until the next span."""

    start: int
    images: Sequence[ImageKV]
    after_image: bool  # an image has come; before that, the layers' feed-forward halves are off


@dataclass(frozen=True)
class MultimodalInputs:
    """What a sequence's images change for one of its rows."""

    embeddings: Sequence[tuple[int, Tensor]] = ()  # from that token of the row on, [tokens, depths * hidden]
    rope_positions: NDArray[np.float32] | None = None  # [tokens, pairs]
    bidirectional: Sequence[range] = ()  # positions that all see each other; each lies within the row
    cross_attention_spans: Sequence[CrossAttentionSpan] = ()
    beyond_windows: bool = False  # `bidirectional` positions see each other even across a sliding window's length


class StateSave(NamedTuple):
    """The state after a row's first `tokens` tokens goes to `slot`."""

    tokens: int
    slot: int


class RowState(NamedTuple):
    """Where a row's recurrent layers read their state, and where they write it.

    This serves a running sequence, a checkpoint of the prefix cache and a draft alike: a draft has a save after each
    of its tokens, and the next row reads the one that was accepted. Rows may share a source. No other row of the step
    reads or writes a slot that this one writes, but any of its saves may overwrite its own source.
    """

    source: int | None = None  # without one, the state before the first token is zeros
    saves: Sequence[StateSave] = ()  # `tokens` rises strictly, from 1 to the row's size; no slot comes twice


class Row(NamedTuple):
    """Consecutive tokens of one sequence."""

    first: int  # index of its first token in the batch
    size: int
    position: int  # of its first token in the sequence
    tables: Sequence["array[int]"]  # for each cache group, the page of every PAGE_TOKENS positions
    rope_length: int = 0
    adapter: Any = None  # as the model prepared it
    multimodal: MultimodalInputs | None = None
    state: RowState = RowState()

    def cross_attention_spans(self) -> Iterator[tuple[slice, CrossAttentionSpan]]:
        """With the batch's tokens that have each."""
        cross_attention_spans = self.multimodal.cross_attention_spans if self.multimodal else ()
        bounds = [
            min(max(cross_span.start - self.position, 0), self.size) + self.first
            for cross_span in cross_attention_spans
        ]
        for start, end, cross_span in zip(
            bounds, [*bounds[1:], self.first + self.size], cross_attention_spans, strict=False
        ):
            if start < end:
                yield slice(start, end), cross_span


@dataclass(frozen=True)
class Batch:
    rows: Sequence[Row]
    tokens: Sequence[int]
    positions: Sequence[int]
    logit_tokens: Sequence[int]  # indices of the tokens whose logits are wanted, in order
    freed_states: Sequence[int] = ()  # slots to drop first, for a model whose states are not allocated ahead
    # With a `BatchSampler`, only these are the tokens: `tokens` is negative where the host has not seen one yet.
    device_tokens: Tensor | None = None
    may_replay: bool = True  # a CUDA graph. Its memory is its own, so profiling has to do without
    token_types: Sequence[int] = ()  # of an encoder's tokens; empty if all are zero
    skipped_tokens: Sequence[int] = ()  # for each row that is pooled in this step: its leading tokens that are not

    @property
    def row_sizes(self) -> Sequence[int]:
        return self._columns["size"]

    @property
    def row_tables(self) -> Sequence[Sequence["array[int]"]]:
        return self._columns["tables"]

    @cached_property
    def adapted_rows(self) -> Sequence[Row]:
        return self._rows_with("adapter", None)

    @cached_property
    def multimodal_rows(self) -> Sequence[Row]:
        return self._rows_with("multimodal", None)

    @property
    def has_unusual_angles(self) -> bool:
        """Whether some token's are not its position times the frequencies for a `rope_length` of 0."""
        placed = (row.multimodal and row.multimodal.rope_positions is not None for row in self.multimodal_rows)
        return any(self._columns["rope_length"]) or any(placed)

    @cached_property
    def _columns(self) -> dict[str, tuple[Any, ...]]:
        """Loops over hundreds of rows, most of them plain, would take much of a GPU's step."""
        return dict.fromkeys(Row._fields, ()) | dict(zip(Row._fields, zip(*self.rows, strict=True), strict=False))

    def _rows_with(self, name: str, default: object) -> Sequence[Row]:
        values = self._columns[name]
        if values.count(default) == len(values):
            return ()
        return [row for row, value in zip(self.rows, values, strict=True) if value != default]

    def angles(self, frequencies: Frequencies) -> NDArray[np.float32]:
        """[tokens, pairs], rounded as transformers rounds them."""
        positions = np.array(self.positions, np.float32)[:, None]
        angles = positions * frequencies(0)
        for row in (*self.multimodal_rows, *self._rows_with("rope_length", 0)):
            own = row.multimodal.rope_positions if row.multimodal else None
            if row.rope_length or own is not None:
                tokens = slice(row.first, row.first + row.size)
                angles[tokens] = (positions[tokens] if own is None else own) * frequencies(row.rope_length)
        return angles

    def adapted(self, logits: bool) -> Iterator[tuple[int, int, Any]]:
        """Start, end and adapter of each run of tokens that has one: among all tokens, or among those with logits."""
        for row in self.adapted_rows:
            start, end = row.first, row.first + row.size
            if logits:
                start, end = bisect_left(self.logit_tokens, start), bisect_left(self.logit_tokens, end)
            if start < end:
                yield start, end, row.adapter


@dataclass(frozen=True)
class Limits:
    """What no step exceeds."""

    tokens: int
    rows: int  # also of the tokens whose logits are wanted, of which a row may have several
    length: int  # of one sequence
    state_slots: int = 0  # rows name the slots below this, which `compile` allocates
