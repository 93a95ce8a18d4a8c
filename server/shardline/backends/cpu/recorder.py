"""Runs a model's forward pass once, with addresses for activations, and keeps the kernel calls that it makes."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from ctypes import Structure, addressof
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline.backends.batch import Frequencies
from shardline.backends.cpu import abi, bindings
from shardline.backends.cpu.adapter import ModuleIds, norm_weights
from shardline.backends.cpu.arena import Arena
from shardline.backends.cpu.grouped import Slots
from shardline.backends.cpu.inputs import AFTER_IMAGE, CROSS_ATTENDS, EMBEDDED, Inputs, Rows
from shardline.backends.cpu.packing import PackedWeight
from shardline.backends.cpu.spans import SpanRule, Spans, heads_per_task
from shardline.backends.interface import (
    Activation,
    AttentionSettings,
    BidirectionalSettings,
    CacheShape,
    ClampedSwiglu,
    ConvSettings,
    DeltaSettings,
    ExpertSettings,
    GatedNormSettings,
    Norm,
    Routing,
    ScanSettings,
)

_NO_WINDOW = 2**32
# Values that make a task worth handing to another core.
_VALUES_PER_TASK = 8192
# For attention's partial results. A token with 32 heads of 128 takes a third of them at a context of 128K.
_PARTIAL_WORDS = 1 << 23


@dataclass(frozen=True, eq=False)
class Buffer:
    """An activation. When the model drops its last reference, a later one takes its memory."""

    memory: Tensor  # [most rows, padded width]
    rows: Rows
    width: int

    @property
    def matrix(self) -> bindings.Matrix:
        return bindings.Matrix(data=self.memory.data_ptr(), rows=addressof(self.rows.struct), width=self.width)


def paged(qkv: bindings.Matrix, spans: Spans, cache: CacheShape, heads: int, engine: abi.Engine) -> bindings.PagedKV:
    """Without rotary embeddings, page tables or a KV cache as yet."""
    return bindings.PagedKV(
        qkv=qkv,
        cos_sin=bindings.Matrix(data=qkv.data, rows=qkv.rows, width=0),
        spans=spans.words.ctypes.data,
        prefix_groups=spans.prefix_groups.ctypes.data,
        prefix_group_count=addressof(spans.prefix_group_count),
        page_bytes=engine.page_bytes(cache),
        heads=heads,
        kv_heads=cache.kv_heads,
        head_size=cache.head_size,
        latent_size=cache.latent_size or 0,
    )


def _activate(x: bindings.Matrix, function: Activation | ClampedSwiglu, out: bindings.Matrix) -> bindings.Activate:
    if isinstance(function, ClampedSwiglu):
        code = bindings.Activation.CLAMPED_SWIGLU
        return bindings.Activate(x=x, function=code, cap=function.limit, alpha=function.alpha, out=out)
    return bindings.Activate(x=x, function=bindings.Activation[function.upper()], out=out)


def _runs(columns: Sequence[int], width: int) -> NDArray[np.uint32]:
    """Pairs of a first column and a length."""
    indices = np.asarray(columns, np.int64)
    if ((indices < 0) | (indices >= width)).any():
        raise ValueError(f"the columns {indices.min()} to {indices.max()} do not lie within {width}")
    starts = np.flatnonzero(np.diff(indices, prepend=-2) != 1)
    return np.stack([indices[starts], np.diff(starts, append=len(indices))], 1).astype(np.uint32)


class Recorder:
    """Owns all that its operations point to, except the packed weights."""

    def __init__(
        self, inputs: Inputs, modules: ModuleIds, cache: CacheShape, memory: Tensor, engine: abi.Engine
    ) -> None:
        self._segments: list[abi.Program | Callable[[], None]] = []
        self._operations: list[Structure] = []  # since the last segment
        self._fused: list[tuple[Structure, Rows, int]] = []  # row operations after those, with their widths
        self._inputs = inputs
        self._modules = modules
        self._engine = engine
        self._arena = Arena()
        self._kept: list[object] = []
        self._unused: defaultdict[tuple[Rows, int], list[Tensor]] = defaultdict(list)
        self._packed_inputs: dict[tuple[Rows, int], Tensor] = {}
        self._slots: dict[tuple[Rows, int, int, bool], Slots] = {}
        self._last_linear: bindings.Linear | None = None
        self._shape = cache
        self._cache = memory
        self._partials = self._arena.take(_PARTIAL_WORDS, torch.float32)

    def segments(self) -> list[abi.Program | Callable[[], None]]:
        """The recording so far: native calls, with Python between them."""
        self._end_fusion()
        return [*self._segments, abi.Program(self._operations)]

    def embed_tokens(self, table: PackedWeight, scale: float) -> Buffer:
        return self._embed(table, self._inputs.tokens.ctypes.data, 0, scale)

    def embed_positions(self, table: PackedWeight, offset: int) -> Buffer:
        return self._embed(table, self._inputs.positions.ctypes.data, offset, 1)

    def linear(self, x: Buffer, weight: PackedWeight) -> Buffer:
        out = self._buffer(x.rows, weight.outputs)
        for partition in weight.partitions:
            packed = self._packed_input(x.rows, partition.weight.columns)
            linear = bindings.Linear(packed_input=packed, band=weight.band(partition), out=out.matrix)
            if self._last_linear is not None:
                self._last_linear.next = addressof(linear)
            self._last_linear = linear
            self._fuse(x, bindings.PackInput(x=x.matrix, weight=partition.weight, packed_input=packed))
            self._record(out, linear)
        return self._record(out, bindings.Lora(x=x.matrix, module=self._modules.number(weight), out=out.matrix))

    def grouped_linear(self, x: Buffer, weights: Sequence[PackedWeight]) -> Buffer:
        slots = self._slots_for(x.rows, len(weights), len(weights), routed=False)
        linear = slots.linear(x.matrix, bindings.SlotInput.PART, weights, "results")
        out = self._buffer(x.rows, len(weights) * weights[0].outputs)
        self._record(out, slots.sort(linear), *slots.run(linear))
        return self._fuse(out, bindings.JoinSlots(assignment=slots.assignment, results=linear.out, out=out.matrix))

    def experts(
        self,
        x: Buffer,
        router_logits: Buffer,
        up: Sequence[PackedWeight],
        down: Sequence[PackedWeight],
        settings: ExpertSettings,
    ) -> Buffer:
        slots = self._slots_for(x.rows, settings.routing.top_k, router_logits.width, routed=True)
        weights = self._route(router_logits, settings.routing, slots)
        first = slots.linear(x.matrix, bindings.SlotInput.TOKEN, up, "up")
        hidden = slots.matrix("hidden", first.out.width // 2 if settings.gated else first.out.width)
        second = slots.linear(hidden, bindings.SlotInput.SLOT, down, "results")
        activate = _activate(first.out, settings.activation, hidden)
        out = self._buffer(x.rows, second.out.width)
        self._record(out, slots.sort(first, second), *slots.run(first), *slots.run(second, activate))
        combine = bindings.Combine(
            assignment=slots.assignment, results=second.out, weights=weights.matrix, out=out.matrix
        )
        return self._fuse(out, combine)

    def columns(self, sources: Sequence[tuple[Buffer, Sequence[int]]]) -> Buffer:
        out, first = self._buffer(sources[0][0].rows, sum(len(columns) for _, columns in sources)), 0
        for x, columns in sources:
            self._kept.append(runs := _runs(columns, x.width))
            copy = bindings.CopyColumns(
                x=x.matrix, runs=runs.ctypes.data, run_count=len(runs), first=first, out=out.matrix
            )
            self._fuse(out, copy)
            first += len(columns)
        return out

    def scale(self, x: Buffer, factor: float) -> Buffer:
        out = self._buffer(x.rows, x.width)
        return self._fuse(out, bindings.Scale(x=x.matrix, factor=factor, out=out.matrix))

    def add(self, x: Buffer, y: Buffer) -> Buffer:
        out = self._buffer(x.rows, x.width)
        return self._fuse(out, bindings.Add(x=x.matrix, y=y.matrix, out=out.matrix))

    def norm(self, x: Buffer, norm: Norm) -> Buffer:
        out = self._buffer(x.rows, x.width)
        if x.width % (size := len(norm.weight)):
            raise ValueError(f"a norm of {size} does not fit rows of {x.width}")
        return self._fuse(
            out, bindings.Norm(x=x.matrix, weights=self._norm_weights(norm), group_size=size, out=out.matrix)
        )

    def activate(self, x: Buffer, function: Activation, gated: bool) -> Buffer:
        out = self._buffer(x.rows, x.width // 2 if gated else x.width)
        return self._fuse(out, _activate(x.matrix, function, out.matrix))

    def soft_cap(self, x: Buffer, cap: float) -> Buffer:
        out = self._buffer(x.rows, x.width)
        code = bindings.Activation.SOFT_CAP
        return self._fuse(out, bindings.Activate(x=x.matrix, function=code, cap=cap, out=out.matrix))

    def cos_sin(self, frequencies: Frequencies, scale: float) -> Buffer:
        angles, rows = self._inputs.angles(frequencies), self._inputs.token_rows
        out = self._buffer(rows, 2 * angles.shape[1])
        source = bindings.Matrix(data=angles.ctypes.data, rows=addressof(rows.struct), width=angles.shape[1])
        return self._fuse(out, bindings.CosSin(angles=source, scale=scale, out=out.matrix))

    def attention(self, qkv: Buffer, cos_sin: Buffer | None, settings: AttentionSettings) -> Buffer:
        out, args = self._paged_args(qkv, cos_sin, settings)
        attention = bindings.Attention(args=args)
        if settings.logits_only:
            attention.logit_tokens = self._inputs.logit_tokens.ctypes.data
            attention.logit_rows = addressof(self._inputs.logit_rows.struct)
        key_norm, value_norm = self._norm_weights(settings.key_norm), self._norm_weights(settings.value_norm)
        write = bindings.WriteKV(paged=args.paged, key_norm=key_norm, value_norm=value_norm)
        return self._record(out, write, *self._with_key_split(attention))

    def shared_attention(self, queries: Buffer, cos_sin: Buffer | None, settings: AttentionSettings) -> Buffer:
        cos_sin = cos_sin and self.logit_tokens(cos_sin)
        out, args = self._paged_args(queries, cos_sin, settings)
        return self._record(out, *self._with_key_split(bindings.Attention(args=args)))

    def bidirectional_attention(self, qkv: Buffer, cos_sin: Buffer | None, settings: BidirectionalSettings) -> Buffer:
        out = self._buffer(qkv.rows, settings.heads * settings.head_size)
        parts = qkv.memory.tensor_split([out.width, out.width + settings.kv_heads * settings.head_size], 1)
        heads = (
            bindings.Heads(data=part.data_ptr(), stride=part.stride(0), norm=self._norm_weights(norm))
            for part, norm in zip(parts, (settings.query_norm, settings.key_norm, None), strict=True)
        )
        runs = self._inputs.query_runs()
        return self._record(out, runs.attention(heads, cos_sin.matrix if cos_sin else None, settings, out.matrix))

    def causal_conv(self, x: Buffer, settings: ConvSettings) -> Buffer:
        out = self._buffer(x.rows, self._shape.state.channels)
        return self._record(out, self._inputs.states.causal_conv(x.matrix, settings, out.matrix))

    def gated_delta(self, qkv: Buffer, gates: Buffer, settings: DeltaSettings) -> Buffer:
        out = self._buffer(qkv.rows, self._shape.state.values)
        return self._record(out, self._inputs.states.gated_delta(qkv.matrix, gates.matrix, settings, out.matrix))

    def selective_scan(self, xbc: Buffer, gates: Buffer, settings: ScanSettings) -> Buffer:
        out = self._buffer(xbc.rows, self._shape.state.values)
        return self._record(out, self._inputs.states.selective_scan(xbc.matrix, gates.matrix, settings, out.matrix))

    def gated_norm(self, x: Buffer, gates: Buffer, settings: GatedNormSettings) -> Buffer:
        out = self._buffer(x.rows, x.width)
        norm = bindings.GatedNorm(
            x=x.matrix,
            gates=gates.matrix,
            column=settings.column,
            weights=self._norm_weights(settings.norm),
            weight_count=len(settings.norm.weight),
            group_size=settings.group_size,
            gate_first=settings.gate_first,
            out=out.matrix,
        )
        return self._fuse(out, norm)

    def embed_images(self, x: Buffer, depth: int = 0) -> Buffer:
        # Not from `_buffer`: it is filled before the step, so nothing earlier in the step may have used its memory.
        source = Buffer(self._arena.take(x.memory.numel(), torch.float32).view(x.memory.shape), x.rows, x.width)
        self._inputs.embeddings[depth] = source.memory[:, : x.width]
        return self._masked_axpby(x, source, EMBEDDED, keep=float(depth > 0), scale=1)

    def cross_attention(self, queries: Buffer, cache: CacheShape, settings: AttentionSettings) -> Buffer:
        self._inputs.cross_spans.queries_per_token = heads_per_task(settings.heads, cache, self._engine.threads)
        out, args = self._attention_args(queries, self._inputs.cross_spans, cache, settings)
        offset = settings.slot * self._engine.slot_bytes(cache)
        return self._record(
            out, bindings.CrossAttention(args=args, images=self._inputs.images.ctypes.data, offset=offset)
        )

    def add_gated(self, x: Buffer, y: Buffer, scale: float, after_image: bool) -> Buffer:
        return self._masked_axpby(x, y, AFTER_IMAGE if after_image else CROSS_ATTENDS, keep=1, scale=scale)

    def logit_tokens(self, x: Buffer) -> Buffer:
        out = self._buffer(self._inputs.logit_rows, x.width)
        index = self._inputs.logit_tokens.ctypes.data
        return self._fuse(out, bindings.Gather(x=x.matrix, index=index, out=out.matrix))

    def collective(self, x: Buffer, width: int, function: Callable[[Tensor, Tensor], None]) -> Buffer:
        out = self._buffer(x.rows, width)
        # Views rather than the buffers, whose memory later operations must be free to take.
        rows, source, result = x.rows.struct, x.memory[:, : x.width], out.memory[:, :width]
        self._segments = [*self.segments(), lambda: function(source[: rows.count], result[: rows.count])]
        self._operations = []
        return out

    def _embed(self, table: PackedWeight, ids: int, offset: int, scale: float) -> Buffer:
        out, module = (
            self._buffer(self._inputs.token_rows, table.inputs),
            self._modules.number(table, as_embedding=True),
        )
        for partition in table.partitions:
            embed = bindings.Embed(
                table=partition.weight,
                first=partition.first,
                ids=ids,
                offset=offset,
                module=module,
                scale=scale,
                out=out.matrix,
            )
            self._fuse(out, embed)
        return out

    def _slots_for(self, rows: Rows, top_k: int, matrices: int, routed: bool) -> Slots:
        """Unless they are `routed`, each token goes through every matrix."""
        if (key := (rows, top_k, matrices, routed)) not in self._slots:
            self._slots[key] = Slots(rows, top_k, matrices, self._arena, self._modules)
            if not routed:
                self._slots[key].chosen[:] = torch.arange(matrices)
        return self._slots[key]

    def _route(self, logits: Buffer, routing: Routing, slots: Slots) -> Buffer:
        """The weights of each token's experts."""
        experts = logits.width
        vectors = [None if one is None else one.float().contiguous() for one in (routing.bias, routing.expert_scales)]
        self._kept.append(vectors)
        bias, expert_scales = (None if vector is None else vector.data_ptr() for vector in vectors)
        # The kernels trust these sizes.
        misfits = any(vector is not None and len(vector) != experts for vector in vectors)
        if not 0 < routing.top_k <= experts or experts % routing.groups or misfits:
            raise ValueError(f"{routing} does not fit {experts} experts")
        weights = self._buffer(logits.rows, routing.top_k)
        route = bindings.Route(
            logits=logits.matrix,
            scoring=bindings.Scoring[routing.scoring.upper()],
            bias=bias,
            groups=routing.groups,
            top_groups=routing.top_groups,
            normalize=routing.normalize,
            eps=routing.eps,
            scale=routing.scale,
            expert_scales=expert_scales,
            assignment=slots.assignment,
            weights=weights.matrix,
        )
        return self._fuse(weights, route)

    def _masked_axpby(self, x: Buffer, y: Buffer, flag: int, keep: float, scale: float) -> Buffer:
        out, flags = self._buffer(x.rows, x.width), self._inputs.flags.ctypes.data
        axpby = bindings.MaskedAxpby(
            x=x.matrix, y=y.matrix, flags=flags, flag=flag, keep=keep, scale=scale, out=out.matrix
        )
        return self._fuse(out, axpby)

    def _paged_args(
        self, x: Buffer, cos_sin: Buffer | None, settings: AttentionSettings
    ) -> tuple[Buffer, bindings.AttentionArgs]:
        shape, threads = self._shape.of_group(settings.group), self._engine.threads
        rule = SpanRule(
            heads_per_task(settings.heads, shape, threads),
            Spans.prefix_groups_for(threads, shape.kv_heads),
            settings.always_causal,
            logit_tokens=x.rows is self._inputs.logit_rows,
        )
        out, args = self._attention_args(x, self._inputs.spans(rule), shape, settings)
        if cos_sin is not None:
            args.paged.cos_sin = cos_sin.matrix
        args.paged.tables = self._inputs.tables(settings.group).ctypes.data
        args.paged.cache = self._cache.data_ptr() + settings.slot * self._engine.slot_bytes(shape)
        args.paged.page_bytes = self._engine.page_bytes(self._shape)
        if settings.sinks is not None:
            self._kept.append(sinks := settings.sinks.float().contiguous())
            args.sinks = sinks.data_ptr()
        if settings.query_scaling:
            args.scaling_beta, args.scaling_length = settings.query_scaling
        return out, args

    def _with_key_split(self, attention: bindings.Attention) -> tuple[Structure, Structure]:
        split = bindings.KeySplit(
            threads=self._engine.threads, partials=self._partials.data_ptr(), partial_words=len(self._partials)
        )
        self._kept.append(split)
        attention.split = addressof(split)
        return attention, bindings.FoldAttention(attention=addressof(attention))

    def _attention_args(
        self, x: Buffer, spans: Spans, cache: CacheShape, settings: AttentionSettings
    ) -> tuple[Buffer, bindings.AttentionArgs]:
        out = self._buffer(x.rows, settings.heads * cache.value_size)
        return out, bindings.AttentionArgs(
            paged=paged(x.matrix, spans, cache, settings.heads, self._engine),
            query_norm=self._norm_weights(settings.query_norm),
            window=settings.window or _NO_WINDOW,
            scale=settings.scale,
            soft_cap=settings.soft_cap or 0,
            heads_per_task=spans.queries_per_token,
            out=out.matrix,
        )

    def _record(self, out: Buffer, *operations: Structure) -> Buffer:
        self._end_fusion()
        self._operations += operations
        return out

    def _fuse(self, out: Buffer, operation: Structure) -> Buffer:
        """Records an operation that goes row by row. Consecutive ones on the same rows are fused."""
        if self._fused and self._fused[0][1] is not out.rows:
            self._end_fusion()
        self._fused.append((operation, out.rows, out.width))
        return out

    def _end_fusion(self) -> None:
        if not self._fused:
            return
        operations, rows, widths = zip(*self._fused, strict=True)
        self._fused = []
        match operations:
            case (bindings.Activate() as activate, bindings.PackInput() as pack) if (
                pack.x.data == activate.out.data and sum(widths) >= _VALUES_PER_TASK and not pack.weight.order
            ):
                stage: Structure = bindings.ActivateAndPack(activate=activate, pack=pack, threads=self._engine.threads)
            case _:
                self._kept.append(program := abi.Program(operations, bindings.ROW_OPERATIONS))
                per_task = -(-_VALUES_PER_TASK // sum(widths))
                stage = bindings.FusedRows(
                    ops=program.address, count=len(operations), rows=addressof(rows[0].struct), rows_per_task=per_task
                )
        self._operations.append(stage)

    def _packed_input(self, rows: Rows, columns: int) -> int:
        """Never a `Buffer`'s memory, whose rows fused operations may still be reading."""
        if (rows, columns) not in self._packed_inputs:
            self._packed_inputs[rows, columns] = self._arena.take(rows.most * 2 * abi.padded(columns), torch.float32)
        return self._packed_inputs[rows, columns].data_ptr()

    def _buffer(self, rows: Rows, width: int) -> Buffer:
        # One more row, for the kernels that read past the last.
        shape = (rows.most + 1, abi.padded(width))
        # Among fused operations, memory may only pass from a row to the same row.
        unused = self._unused[rows, shape[1]]
        memory = unused.pop() if unused else self._arena.take(shape[0] * shape[1], torch.float32).view(shape)
        buffer = Buffer(memory, rows, width)
        weakref.finalize(buffer, unused.append, memory)
        return buffer

    def _norm_weights(self, norm: Norm | None) -> int | None:
        return None if norm is None else norm_weights(norm, self._modules.number(norm), self._kept)
