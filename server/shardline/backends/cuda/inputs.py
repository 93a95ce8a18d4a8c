"""A step as index arrays, built without a device and sent to it in one copy."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import itemgetter
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline.backends.batch import Batch
from shardline.backends.cuda.kernels.attention import Tile
from shardline.backends.cuda.kernels.lora import RUN_TOKENS
from shardline.backends.cuda.kernels.matmul import Tiling
from shardline.backends.cuda.kernels.recurrent import SCAN_CHUNK
from shardline.backends.cuda.trace import ShapeTrace
from shardline.backends.interface import CacheShape

Array = TypeVar("Array")
Indices = NDArray[np.int64]

CROSS_ATTENDS, AFTER_IMAGE = 1, 2
PROMPT_ADAPTERS = 16  # the most that a padded step with long rows has room for
_PADDINGS = np.zeros(0, np.int64), np.zeros(1, np.int64)  # so that each array starts at a multiple of 16 bytes
_NO_SLOT = -1


class Inputs(NamedTuple, Generic[Array]):
    """All are int64. In a padded step, each shape but the last follows from the count of tokens."""

    tokens: Array
    positions: Array
    last_keys: Array  # the last position that each token sees
    table_starts: Array  # where its sequence's page table starts
    flags: Array
    adapters: Array  # addresses
    runs: Array
    logit_tokens: Array
    logit_adapters: Array
    logit_runs: Array
    spans: Array
    cross_spans: Array
    state_rows: Array  # with `state_tokens`, as the recurrent kernels take them
    state_tokens: Array
    angle_starts: Array  # in the words as float32: where the token's angles of all ropes are, or 0 for the usual ones
    words: Array  # the page tables, as [entries, groups]; then the cross-attention spans' images, a zero, and angles


@dataclass(frozen=True)
class Layout:
    inputs: Inputs[NDArray[Any]]
    sizes: Indices  # of the rows as attention takes them: in a padded step without long rows, each token is one
    tiles: tuple[Tile, ...]  # of each cache group; or the one of bidirectional attention
    spans: dict[int, slice]  # by a tile's tokens: which of the inputs' spans are cut for it
    cross_tile: Tile | None
    long_rows: bool  # whether a row may be long enough for the chunked scan

    def packed(self) -> Tensor:
        parts = (part for values in self.inputs for part in (values, _PADDINGS[values.size % 2]))
        return torch.from_numpy(np.concatenate([*parts], axis=None).view(np.uint8))

    def views(self, packed: Tensor) -> Inputs[Tensor]:
        """Into a copy of `packed()`. The words take all the rest, so that a graph's may grow."""
        views, start = [], 0
        for values in self.inputs[:-1]:
            views.append(packed[start : start + values.nbytes].view(torch.int64).view(values.shape))
            start += values.nbytes + _PADDINGS[values.size % 2].nbytes
        return Inputs._make([*views, packed[start:].view(torch.int64)])


def lay_out(
    batch: Batch,
    trace: ShapeTrace,
    dtype: torch.dtype,
    tiling: Tiling,
    spare_page: int,
    padded: int | None = None,
    rows: int | None = None,
) -> Layout:
    """If `padded` to that many tokens, the others are the first token of a sequence on the `spare_page`.

    Each token is then a row for attention, unless there is room for so many `rows` and logit tokens instead.
    """
    real = len(batch.tokens)
    count, logits = padded or real, rows or padded or len(batch.logit_tokens)
    row_sizes = np.array(batch.row_sizes, np.int64)
    sizes = np.ones(count, np.int64) if padded and not rows else row_sizes
    decoding = len(sizes) == count and not (rows or tiling.batch_invariant)

    cross_tile = None
    group_tiles = tuple(
        Tile.of(settings.heads, trace.cache.of_group(settings.group), dtype, decoding, tiling.tensor_cores)
        for settings in trace.groups
    )
    by_tokens = {
        tokens: _split_rows(sizes, tokens, rows and rows + count // tokens)
        for tokens in dict.fromkeys(tile.tokens for tile in group_tiles)
    }
    spans = np.concatenate([np.zeros((0, 2), np.int64), *by_tokens.values()])
    ends = accumulate(map(len, by_tokens.values()))
    places = {tokens: slice(end - len(own), end) for (tokens, own), end in zip(by_tokens.items(), ends, strict=True)}
    if trace.bidirectional:
        own = trace.bidirectional[0][0]
        tile = Tile.of(own.heads, CacheShape(0, own.kv_heads, own.head_size), dtype, False, tiling.tensor_cores)
        bounds = np.stack([sizes.cumsum() - sizes, sizes.cumsum()], 1).repeat(-(-sizes // tile.tokens), 0)
        group_tiles, spans = (tile,), np.concatenate([_split_rows(sizes, tile.tokens), bounds], 1)
    # Entry 0 is the padding's.
    tables = [[*map(itemgetter(group), batch.row_tables)] for group in range(len(trace.groups))]
    lengths = np.array([1, *(map(len, tables[0]) if tables else [0] * len(batch.rows))], np.int64)
    entries = np.full((lengths.sum(), len(trace.groups)), spare_page, np.int64)
    for group, own_tables in enumerate(tables):
        entries[1:, group] = np.frombuffer(b"".join(own_tables), np.uint32)

    positions = _zero_padded(batch.positions, count)
    last_keys = positions.copy()
    for row in batch.multimodal_rows:
        for span in row.multimodal.bidirectional if row.multimodal else ():
            last_keys[row.first + span.start - row.position :][: len(span)] = span[-1]

    flags = np.zeros(count, np.int64)
    images: list[int] = []
    tiles: list[tuple[int, int, int, int]] = []
    if trace.cross is not None:
        shape, settings = trace.cross
        cross_tile = Tile.of(settings.heads, shape, dtype, decoding, tiling.tensor_cores)
        for tokens, cross_span in (pair for row in batch.multimodal_rows for pair in row.cross_attention_spans()):
            flags[tokens] = CROSS_ATTENDS | AFTER_IMAGE * cross_span.after_image
            start = entries.size + len(images)
            images += (
                word
                for image in cross_span.images
                for word in (image.state.data_ptr(), image.state.shape[2], image.keys)
            )
            for first in range(tokens.start, tokens.stop, cross_tile.tokens):
                tiles.append((first, min(cross_tile.tokens, tokens.stop - first), start, entries.size + len(images)))
    cross_spans = np.zeros((padded or len(tiles), 4), np.int64)
    cross_spans[: len(tiles)] = np.reshape(tiles, (-1, 4))

    words, angle_starts = [entries.reshape(-1), np.array([*images, 0], np.int64)], np.zeros(count, np.int64)
    if trace.ropes and batch.has_unusual_angles:
        angles = np.concatenate([batch.angles(rope) for rope in trace.ropes], 1, dtype=np.float32)
        angle_starts[:real] = 2 * sum(map(len, words)) + np.arange(real) * angles.shape[1]
        words.append(np.append(angles, np.zeros(angles.size % 2, np.float32)).view(np.int64))

    states = _states(batch, padded, rows) if trace.cache.state.layers else (np.zeros(0, np.int64),) * 2
    inputs = Inputs[NDArray[Any]](
        _zero_padded(batch.tokens if batch.device_tokens is None else (), count),
        positions,
        last_keys,
        _zero_padded(lengths.cumsum()[:-1].repeat(row_sizes), count),
        flags,
        *_adapted(batch.adapted(logits=False), count, PROMPT_ADAPTERS + count // RUN_TOKENS.value if rows else padded),
        _zero_padded(batch.logit_tokens, logits),
        *_adapted(batch.adapted(logits=True), logits, padded and logits),
        spans,
        cross_spans,
        *states,
        angle_starts,
        np.concatenate(words),
    )
    return Layout(inputs, sizes, group_tiles, places, cross_tile, bool(rows or sizes.max(initial=0) >= SCAN_CHUNK))


def ragged_arange(counts: Indices) -> Indices:
    """0 to `count - 1` for each of `counts`, joined."""
    result: Indices = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    return result


def _zero_padded(values: Sequence[int] | Indices, count: int) -> Indices:
    result = np.zeros(count, np.int64)
    result[: len(values)] = values
    return result


def _split_rows(sizes: Indices, most: int, room: int | None = None) -> Indices:
    """First token and count of each tile of the rows, and then empty ones to fill the `room`."""
    tiles = -(-sizes // most)
    skipped = ragged_arange(tiles) * most
    firsts = (sizes.cumsum() - sizes).repeat(tiles) + skipped
    counts = np.minimum(most, sizes.repeat(tiles) - skipped)
    return np.stack([_zero_padded(values, room or len(firsts)) for values in (firsts, counts)], 1)


def _states(batch: Batch, padded: int | None, most_rows: int | None) -> tuple[Indices, Indices]:
    """The padding is a row, or one for each token, that reads and saves nothing. The rows after have no tokens."""
    real = len(batch.tokens)
    found = [(row.first, row.size, _NO_SLOT if row.state.source is None else row.state.source) for row in batch.rows]
    spare = range(real, padded or real)
    found += [(real, len(spare), _NO_SLOT)] if most_rows else [(token, 1, _NO_SLOT) for token in spare]
    room = most_rows + 1 if most_rows else padded or 0
    rows = np.array(found + [(0, 0, _NO_SLOT)] * (room - len(found)), np.int64)
    tokens = np.full((padded or real, 2), _NO_SLOT, np.int64)
    tokens[:, 0] = np.arange(len(rows)).repeat(rows[:, 1])
    for row in batch.rows:
        for done, slot in row.state.saves:
            tokens[row.first + done - 1, 1] = slot
    return rows, tokens


def _adapted(adapted: Iterable[tuple[int, int, Any]], count: int, room: int | None) -> tuple[Indices, Indices]:
    """Each token's adapter, and the runs, which gather an adapter's tokens wherever they lie."""
    adapters, size = np.zeros(count, np.int64), RUN_TOKENS.value
    tokens: defaultdict[int, list[int]] = defaultdict(list)
    for start, end, adapter in adapted:
        adapters[start:end] = adapter.address
        tokens[adapter.address] += range(start, end)
    found = [
        [address, *own[first : first + size]] for address, own in tokens.items() for first in range(0, len(own), size)
    ]
    runs = np.full((room or len(found), 1 + size), -1, np.int64)
    runs[:, 0] = 0
    for index, run in enumerate(found):
        runs[index, : len(run)] = run
    return adapters, runs
