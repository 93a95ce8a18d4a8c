"""Runs a model's forward pass once, with addresses for activations, and keeps the kernel calls that it makes."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from ctypes import Structure, addressof
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline.backends.batch import Frequencies
from shardline.backends.cpu import abi
from shardline.backends.cpu.adapter import Sites, norm_weights
from shardline.backends.cpu.arena import Arena
from shardline.backends.cpu.inputs import AFTER_IMAGE, CROSS_ATTENDS, EMBEDDED, Inputs, Rows
from shardline.backends.cpu.packing import Packed
from shardline.backends.cpu.spans import Spans
from shardline.backends.interface import Activation, AttentionSettings, CacheShape, Norm

_NO_WINDOW = 2**32
# Values that make a task worth handing to another core.
_VALUES_PER_TASK = 8192


@dataclass(frozen=True, eq=False)
class Buffer:
    """An activation. When the model drops its last reference, a later one takes its memory."""

    memory: Tensor  # [most rows, padded width]
    rows: Rows
    width: int

    @property
    def matrix(self) -> abi.Matrix:
        return abi.Matrix(self.memory.data_ptr(), addressof(self.rows.abi), self.width)


def paged(qkv: abi.Matrix, spans: Spans, cache: CacheShape, heads: int, engine: abi.Engine) -> abi.Paged:
    """Without rope, page tables or a cache as yet."""
    return abi.Paged(
        qkv=qkv,
        cos_sin=abi.Matrix(qkv.data, qkv.rows, 0),
        spans=spans.words.ctypes.data,
        teams=spans.teams.ctypes.data,
        team_count=addressof(spans.team_count),
        page_bytes=cache.slots * engine.slot_bytes(cache),
        heads=heads,
        kv_heads=cache.kv_heads,
        head_size=cache.head_size,
    )


class Recorder:
    """Owns all that its operations point to, except the packed weights."""

    def __init__(self, inputs: Inputs, sites: Sites, cache: CacheShape, pages: int, engine: abi.Engine) -> None:
        self._segments: list[abi.Program | Callable[[], None]] = []
        self._operations: list[Structure] = []  # since the last segment
        self._chain: list[tuple[Structure, Rows, int]] = []  # row operations after those, with their widths
        self._inputs = inputs
        self._sites = sites
        self._engine = engine
        self._arena = Arena()
        self._kept: list[object] = []
        self._unused: defaultdict[tuple[Rows, int], list[Tensor]] = defaultdict(list)
        self._staging: dict[tuple[Rows, int], Tensor] = {}
        self._last_linear: abi.Linear | None = None
        self._shape = cache
        self._slot_bytes = engine.slot_bytes(cache)
        self._cache = self._arena.take(pages * cache.slots * self._slot_bytes, torch.uint8)

    def segments(self) -> list[abi.Program | Callable[[], None]]:
        """The recording so far: native calls, with Python between them."""
        self._end_chain()
        return [*self._segments, abi.Program(self._operations)]

    def embed_tokens(self, table: Packed, scale: float) -> Buffer:
        return self._embed(table, self._inputs.tokens.ctypes.data, 0, scale)

    def embed_positions(self, table: Packed, offset: int) -> Buffer:
        return self._embed(table, self._inputs.positions.ctypes.data, offset, 1)

    def linear(self, x: Buffer, weight: Packed) -> Buffer:
        out, bias = self._buffer(x.rows, weight.outputs), None if weight.bias is None else weight.bias.data_ptr()
        for band in weight.bands:
            staged = self._staged(x.rows, band.weight.columns)
            product = abi.Linear(staged, band.weight, bias, band.first, out.matrix, None)
            if self._last_linear is not None:
                self._last_linear.next = addressof(product)
            self._last_linear = product
            self._link(x, abi.Stage(x.matrix, band.weight, staged))
            self._record(out, product)
        return self._record(out, abi.Adapt(x.matrix, self._sites.number(weight), out.matrix))

    def add(self, x: Buffer, y: Buffer) -> Buffer:
        out = self._buffer(x.rows, x.width)
        return self._link(out, abi.Add(x.matrix, y.matrix, out.matrix))

    def norm(self, x: Buffer, norm: Norm) -> Buffer:
        out = self._buffer(x.rows, x.width)
        return self._link(out, abi.Norm(x.matrix, self._norm_weights(norm), out.matrix))

    def activate(self, x: Buffer, function: Activation, gated: bool) -> Buffer:
        out = self._buffer(x.rows, x.width // 2 if gated else x.width)
        return self._link(out, abi.Activate(x.matrix, abi.FUNCTIONS.index(function), 0, out.matrix))

    def soft_cap(self, x: Buffer, cap: float) -> Buffer:
        out = self._buffer(x.rows, x.width)
        return self._link(out, abi.Activate(x.matrix, abi.FUNCTIONS.index("soft_cap"), cap, out.matrix))

    def cos_sin(self, frequencies: Frequencies, scale: float) -> Buffer:
        angles, rows = self._inputs.angles(frequencies), self._inputs.token_rows
        out = self._buffer(rows, 2 * angles.shape[1])
        source = abi.Matrix(angles.ctypes.data, addressof(rows.abi), angles.shape[1])
        return self._link(out, abi.Turns(source, scale, out.matrix))

    def attention(self, qkv: Buffer, cos_sin: Buffer | None, settings: AttentionSettings) -> Buffer:
        out, attend = self._attend(qkv, self._inputs.spans, self._shape, settings)
        if cos_sin is not None:
            attend.paged.cos_sin = cos_sin.matrix
        if settings.logits_only:
            attend.wanted = self._inputs.logit_tokens.ctypes.data
            attend.wanted_rows = addressof(self._inputs.logit_rows.abi)
        attend.paged.tables = self._inputs.tables(settings.group).ctypes.data
        attend.paged.cache = self._cache.data_ptr() + settings.slot * self._slot_bytes
        return self._record(out, abi.CacheWrite(attend.paged, self._norm_weights(settings.key_norm)), attend)

    def embed_images(self, x: Buffer) -> Buffer:
        # Not from `_buffer`: it is filled before the step, so nothing earlier in the step may have used its memory.
        source = Buffer(self._arena.take(x.memory.numel(), torch.float32).view(x.memory.shape), x.rows, x.width)
        self._inputs.embeddings = source.memory[:, : x.width]
        return self._blend(x, source, EMBEDDED, keep=0, scale=1)

    def cross_attention(self, queries: Buffer, cache: CacheShape, settings: AttentionSettings) -> Buffer:
        out, attend = self._attend(queries, self._inputs.cross_spans, cache, settings)
        offset = settings.slot * self._engine.slot_bytes(cache)
        return self._record(out, abi.CrossAttend(attend, self._inputs.views.ctypes.data, offset))

    def add_gated(self, x: Buffer, y: Buffer, scale: float, after_image: bool) -> Buffer:
        return self._blend(x, y, AFTER_IMAGE if after_image else CROSS_ATTENDS, keep=1, scale=scale)

    def logit_tokens(self, x: Buffer) -> Buffer:
        out = self._buffer(self._inputs.logit_rows, x.width)
        return self._link(out, abi.Gather(x.matrix, self._inputs.logit_tokens.ctypes.data, out.matrix))

    def collective(self, x: Buffer, width: int, function: Callable[[Tensor, Tensor], None]) -> Buffer:
        out = self._buffer(x.rows, width)
        # Views rather than the buffers, whose memory later operations must be free to take.
        rows, source, result = x.rows.abi, x.memory[:, : x.width], out.memory[:, :width]
        self._segments = [*self.segments(), lambda: function(source[: rows.count], result[: rows.count])]
        self._operations = []
        return out

    def _embed(self, table: Packed, ids: int, offset: int, scale: float) -> Buffer:
        out, site = self._buffer(self._inputs.token_rows, table.inputs), self._sites.number(table, as_table=True)
        for band in table.bands:
            self._link(out, abi.Embed(band.weight, band.first, ids, offset, site, scale, out.matrix))
        return out

    def _blend(self, x: Buffer, y: Buffer, flag: int, keep: float, scale: float) -> Buffer:
        out, flags = self._buffer(x.rows, x.width), self._inputs.flags.ctypes.data
        return self._link(out, abi.Blend(x.matrix, y.matrix, flags, flag, keep, scale, out.matrix))

    def _attend(
        self, x: Buffer, spans: Spans, cache: CacheShape, settings: AttentionSettings
    ) -> tuple[Buffer, abi.Attend]:
        spans.queries_per_token = settings.heads // cache.kv_heads
        out = self._buffer(x.rows, settings.heads * cache.head_size)
        return out, abi.Attend(
            paged=paged(x.matrix, spans, cache, settings.heads, self._engine),
            query_norm=self._norm_weights(settings.query_norm),
            window=settings.window or _NO_WINDOW,
            scale=settings.scale,
            soft_cap=settings.soft_cap or 0,
            out=out.matrix,
        )

    def _record(self, out: Buffer, *operations: Structure) -> Buffer:
        self._end_chain()
        self._operations += operations
        return out

    def _link(self, out: Buffer, operation: Structure) -> Buffer:
        """Records an operation that goes row by row. Consecutive ones on the same rows become one."""
        if self._chain and self._chain[0][1] is not out.rows:
            self._end_chain()
        self._chain.append((operation, out.rows, out.width))
        return out

    def _end_chain(self) -> None:
        if self._chain:
            operations, rows, widths = zip(*self._chain, strict=True)
            self._chain = []
            self._kept.append(links := abi.Program(operations, abi.ROW_OPERATIONS))
            per_task = -(-_VALUES_PER_TASK // sum(widths))
            self._operations.append(
                abi.Chain(addressof(links.words), len(operations), addressof(rows[0].abi), per_task)
            )

    def _staged(self, rows: Rows, columns: int) -> int:
        """Never a `Buffer`'s memory, whose rows a chain may still be reading."""
        if (rows, columns) not in self._staging:
            self._staging[rows, columns] = self._arena.take(rows.most * 2 * abi.padded(columns), torch.float32)
        return self._staging[rows, columns].data_ptr()

    def _buffer(self, rows: Rows, width: int) -> Buffer:
        # One more row, for the kernels that read past the last.
        shape = (rows.most + 1, abi.padded(width))
        # Within a chain, memory may only pass from a row to the same row.
        unused = self._unused[rows, shape[1]]
        memory = unused.pop() if unused else self._arena.take(shape[0] * shape[1], torch.float32).view(shape)
        buffer = Buffer(memory, rows, width)
        weakref.finalize(buffer, unused.append, memory)
        return buffer

    def _norm_weights(self, norm: Norm | None) -> int | None:
        return None if norm is None else norm_weights(norm, self._sites.number(norm), self._kept)
