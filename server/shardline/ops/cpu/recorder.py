"""Runs a model's forward pass once, with addresses for activations, and keeps the kernel calls that it makes."""

import weakref
from collections import defaultdict
from ctypes import Structure, addressof, c_size_t
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline.ops.batch import PAGE_TOKENS, Frequencies
from shardline.ops.cpu import abi
from shardline.ops.cpu.arena import Arena
from shardline.ops.cpu.inputs import Inputs
from shardline.ops.interface import Activation, AttentionSettings, CacheShape, Norm

_NO_WINDOW = 2**32


@dataclass(frozen=True)
class Packed:
    panels: abi.Panels
    bias: Tensor | None  # float32, padded


@dataclass(frozen=True, eq=False)
class Buffer:
    """An activation. When the model drops its last reference, a later one takes its memory."""

    memory: Tensor  # [most rows, padded width]
    rows: c_size_t
    width: int

    @property
    def matrix(self) -> abi.Matrix:
        return abi.Matrix(self.memory.data_ptr(), addressof(self.rows), self.width)


def slot_bytes(cache: CacheShape, dtype: torch.dtype) -> int:
    return cache.kv_heads * 2 * PAGE_TOKENS * abi.padded(cache.head_size) * dtype.itemsize


class Recorder:
    """Owns all that its operations point to, except the packed weights."""

    def __init__(self, inputs: Inputs, cache: CacheShape, pages: int, dtype: torch.dtype) -> None:
        self.operations: list[Structure] = []
        self._inputs = inputs
        self._arena = Arena()
        self._kept: list[object] = []
        self._unused: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)
        self._last_linear: abi.Linear | None = None
        self._shape = cache
        self._slot_bytes = slot_bytes(cache, dtype)
        self._cache = self._arena.take(pages * cache.slots * self._slot_bytes, torch.uint8)

    def embed_tokens(self, table: Packed, scale: float) -> Buffer:
        out = self._buffer(self._inputs.token_count, table.panels.inputs)
        return self._record(out, abi.Embed(table.panels, self._inputs.tokens.ctypes.data, 0, scale, out.matrix))

    def embed_positions(self, table: Packed, offset: int) -> Buffer:
        out = self._buffer(self._inputs.token_count, table.panels.inputs)
        return self._record(out, abi.Embed(table.panels, self._inputs.positions.ctypes.data, offset, 1, out.matrix))

    def linear(self, x: Buffer, weight: Packed) -> Buffer:
        staged, out = self._buffer(x.rows, x.width), self._buffer(x.rows, weight.panels.outputs)
        bias = None if weight.bias is None else weight.bias.data_ptr()
        product = abi.Linear(staged.memory.data_ptr(), weight.panels, bias, out.matrix, None)
        if self._last_linear is not None:
            self._last_linear.next = addressof(product)
        self._last_linear = product
        return self._record(out, abi.Stage(x.matrix, staged.memory.data_ptr()), product)

    def add(self, x: Buffer, y: Buffer) -> Buffer:
        out = self._buffer(x.rows, x.width)
        return self._record(out, abi.Add(x.matrix, y.matrix, out.matrix))

    def norm(self, x: Buffer, norm: Norm) -> Buffer:
        # The result may take the memory of a fused sum's input: each row is summed before it is overwritten.
        out, fused = self._buffer(x.rows, x.width), None
        if isinstance(last := self.operations[-1], abi.Add) and last.out.data == x.memory.data_ptr():
            fused = addressof(last)
            self._kept.append(self.operations.pop())
        return self._record(out, abi.Norm(fused, x.matrix, self._norm_weights(norm), out.matrix))

    def activate(self, x: Buffer, function: Activation, gated: bool) -> Buffer:
        out = self._buffer(x.rows, x.width // 2 if gated else x.width)
        return self._record(out, abi.Activate(x.matrix, abi.FUNCTIONS.index(function), 0, out.matrix))

    def soft_cap(self, x: Buffer, cap: float) -> Buffer:
        out = self._buffer(x.rows, x.width)
        return self._record(out, abi.Activate(x.matrix, abi.FUNCTIONS.index("soft_cap"), cap, out.matrix))

    def turns(self, frequencies: Frequencies, scale: float) -> Buffer:
        angles, rows = self._inputs.angles(frequencies), self._inputs.token_count
        out = self._buffer(rows, 2 * angles.shape[1])
        source = abi.Matrix(angles.ctypes.data, addressof(rows), angles.shape[1])
        return self._record(out, abi.Turns(source, scale, out.matrix))

    def attention(self, qkv: Buffer, turns: Buffer | None, settings: AttentionSettings) -> Buffer:
        shape = self._shape
        paged = abi.Paged(
            qkv=qkv.matrix,
            turns=(turns or Buffer(qkv.memory, qkv.rows, width=0)).matrix,
            spans=self._inputs.spans(settings.heads // shape.kv_heads).ctypes.data,
            span_count=addressof(self._inputs.span_count),
            tables=self._inputs.tables(settings.group).ctypes.data,
            cache=self._cache.data_ptr() + settings.slot * self._slot_bytes,
            page_bytes=shape.slots * self._slot_bytes,
            heads=settings.heads,
            kv_heads=shape.kv_heads,
            head_size=shape.head_size,
        )
        out = self._buffer(qkv.rows, settings.heads * shape.head_size)
        attend = abi.Attend(
            paged=paged,
            query_norm=self._norm_weights(settings.query_norm),
            window=settings.window or _NO_WINDOW,
            scale=settings.scale,
            soft_cap=settings.soft_cap or 0,
            out=out.matrix,
        )
        return self._record(out, abi.CacheWrite(paged, self._norm_weights(settings.key_norm)), attend)

    def logit_tokens(self, x: Buffer) -> Buffer:
        out = self._buffer(self._inputs.logit_count, x.width)
        return self._record(out, abi.Gather(x.matrix, self._inputs.logit_tokens.ctypes.data, out.matrix))

    def _record(self, out: Buffer, *operations: Structure) -> Buffer:
        self.operations += operations
        return out

    def _buffer(self, rows: c_size_t, width: int) -> Buffer:
        limits = self._inputs.limits
        # One more row, for the kernels that read or stage past the last.
        shape = ((limits.tokens if rows is self._inputs.token_count else limits.rows) + 1, abi.padded(width))
        unused = self._unused[shape]
        memory = unused.pop() if unused else self._arena.take(shape[0] * shape[1], torch.float32).view(shape)
        buffer = Buffer(memory, rows, width)
        weakref.finalize(buffer, unused.append, memory)
        return buffer

    def _norm_weights(self, norm: Norm | None) -> int | None:
        if norm is None:
            return None
        bias = torch.zeros_like(norm.weight) if norm.bias is None else norm.bias
        weights = abi.NormWeights(norm.weight.data_ptr(), bias.data_ptr(), norm.eps, norm.centered)
        self._kept.append((weights, norm.weight, bias))
        return addressof(weights)
