"""One step's operations. What they launch depends on the step's shapes alone, so that a graph can replay it."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from shardline.backends.batch import Batch, Frequencies
from shardline.backends.cuda.flash import Attend
from shardline.backends.cuda.grouped import MatrixGroup
from shardline.backends.cuda.inputs import AFTER_IMAGE, CROSS_ATTENDS, Inputs, Layout
from shardline.backends.cuda.kernels import attention, experts, lora, recurrent, rotary, rowwise
from shardline.backends.cuda.kernels.attention import Pages
from shardline.backends.cuda.kernels.grouped import Assignment, lora_runs
from shardline.backends.cuda.kernels.matmul import Tiling
from shardline.backends.cuda.trace import ShapeTrace
from shardline.backends.cuda.weights import Matrix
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
    ScanSettings,
)
from shardline.backends.paged import layer_cache
from shardline.backends.recurrent import StatePool
from shardline.backends.reference import ReferenceOps, route

Traced = TypeVar("Traced")

# The Triton kernels, as the self-check and its warnings name them. Plain torch can stand in for each.
KERNELS = frozenset(
    {
        "norm",
        "activation",
        "linear",
        "grouped-linear",
        "experts",
        "adapter",
        "attention",
        "bidirectional-attention",
        "cross-attention",
        "recurrent",
        "sampling",
    }
)


@dataclass(frozen=True)
class Settings:
    dtype: torch.dtype
    cache_dtype: torch.dtype
    deterministic: bool
    multiprocessors: int
    flashinfer: bool = False
    flash_mask: bool = False  # whether FlashInfer also takes the steps in which an image's tokens see each other
    flash3: bool = False  # whether it runs prompts, and latent attention, in its kernels for Hopper
    kernels: Set[str] = KERNELS
    tensor_cores: bool = True
    fp8: bool = False  # whether they multiply FP8

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.deterministic, self.tensor_cores, self.fp8, self.multiprocessors)

    @property
    def chunked_scan(self) -> bool:
        """Its matmuls round to TF32, and its bits depend on where a prompt is cut."""
        return self.tensor_cores and self.dtype.itemsize == 2 and not self.deterministic


class Value:
    """A residual sum is deferred, so that the norm that follows can fuse it. Sums are float32."""

    def __init__(self, x: Tensor, y: Tensor | None = None) -> None:
        self.x, self.y = x, y

    @property
    def tensor(self) -> Tensor:
        if self.y is not None:
            self.x, self.y = self.x.float() + self.y, None
        return self.x


@dataclass
class Step:
    settings: Settings
    trace: ShapeTrace
    cache: Tensor  # of `cache_size`
    states: StatePool
    batch: Batch  # for image embeddings and for plain torch, neither of which is in a graph
    layout: Layout
    inputs: Inputs[Tensor]
    ranks: int | None  # room for the adapters' low ranks; None in a step without adapters
    adapted: int  # a bit for each module that an adapter may change
    flash: Attend | None
    alone: bool = False  # in a rehearsal that waits for no other rank, collectives give zeros
    _logits: bool = False  # whether the rows are by now those of the logit tokens
    _pairs: int = 0  # of the ropes so far
    _taken: Counter[int] = field(default_factory=Counter)  # from each of the trace's lists

    def embed_tokens(self, table: Matrix, scale: float) -> Value:
        return Value(self._look_up(table, self.inputs.tokens).float() * scale)

    def embed_positions(self, table: Matrix, offset: int) -> Value:
        return Value(self._look_up(table, self.inputs.positions + offset))

    def linear(self, x: Value, weight: Matrix) -> Value:
        narrow = x.tensor.to(self.settings.dtype)
        out = weight.multiply(narrow, self.settings.tiling, self._has("linear"))
        if self.ranks is None or not self.adapted >> (module := self.trace.modules["linear", weight]) & 1:
            return Value(out)
        if self._has("adapter"):
            runs = self.inputs.logit_runs if self._logits else self.inputs.runs
            lora.apply_lora(narrow, out, runs, module, self.ranks)
        else:
            self._adapt_in_torch(narrow, out, weight, range(len(out)))
        return Value(out)

    def grouped_linear(self, x: Value, weights: Sequence[Matrix]) -> Value:
        group, narrow = self._next(self.trace.grouped_linears), x.tensor.to(self.settings.dtype)
        count, (outputs, inputs) = len(narrow), group.shape
        if not self._has("grouped-linear"):
            pairs = zip(narrow.split(inputs, 1), weights, strict=True)
            return Value(torch.cat([self._linear_of(part.contiguous(), own, range(count)) for part, own in pairs], 1))
        out = self._grouped(narrow.view(-1, inputs), group, Assignment(count, len(weights), len(weights)))
        return Value(out.view(count, len(weights) * outputs))

    def experts(
        self, x: Value, router_logits: Value, up: Sequence[Matrix], down: Sequence[Matrix], settings: ExpertSettings
    ) -> Value:
        layer, narrow = self._next(self.trace.expert_layers), x.tensor.to(self.settings.dtype)
        if not self._has("experts"):
            return Value(self._experts_in_torch(narrow, router_logits.tensor, up, down, settings))
        assignment, weights = experts.route(router_logits.tensor, settings.routing)
        hidden = rowwise.activate(self._grouped(narrow, layer.up, assignment), settings.activation, settings.gated)
        return Value(experts.combine(self._grouped(hidden, layer.down, assignment), weights))

    def columns(self, sources: Sequence[tuple[Value, Sequence[int]]]) -> Value:
        firsts, index = self._next(self.trace.gathers)
        if len({x for x, _ in sources}) > len(firsts):
            raise ValueError("the trace took two values for one: an operation there returns its input")
        values = [sources[place][0].tensor for place in firsts]
        return Value((values[0] if len(values) == 1 else torch.cat(values, 1)).index_select(1, index))

    def add(self, x: Value, y: Value) -> Value:
        return Value(x.tensor, y.tensor)

    def scale(self, x: Value, factor: float) -> Value:
        return Value(x.tensor.float() * factor)

    def norm(self, x: Value, norm: Norm) -> Value:
        if not self._has("norm"):
            return Value(self._reference.norm(x.tensor.float(), norm).to(self.settings.dtype))
        # Another variant of the kernel might sum in another order.
        adapted = self.ranks is not None or self.settings.deterministic
        own = self._adapters if adapted else None
        module, dtype = self.trace.modules["norm", norm], self.settings.dtype
        if x.x.shape[-1] > len(norm.weight):
            groups = x.tensor.unflatten(1, (-1, len(norm.weight)))
            return Value(rowwise.normalize(groups, None, norm, own, module, dtype)[0].flatten(1))
        normed, x.x = rowwise.normalize(x.x, x.y, norm, own, module, dtype)
        x.y = None
        return Value(normed)

    def activate(self, x: Value, function: Activation, gated: bool) -> Value:
        if not self._has("activation"):
            return Value(self._reference.activate(x.tensor.float(), function, gated))
        return Value(rowwise.activate(x.tensor, function, gated))

    def soft_cap(self, x: Value, cap: float) -> Value:
        return Value((x.tensor.float() / cap).tanh_().mul_(cap))

    def cos_sin(self, frequencies: Frequencies, scale: float) -> Value:
        if not (self.flash or self._has("bidirectional-attention" if self.trace.bidirectional else "attention")):
            return Value(self._reference.cos_sin(frequencies, scale))
        inputs, usual = self.inputs, self._next(self.trace.usual_frequencies)
        angles, self._pairs = inputs.words.view(torch.float32)[self._pairs :], self._pairs + len(usual)
        return Value(rotary.cos_sin(inputs.positions, usual, inputs.angle_starts, angles, scale))

    def attention(self, qkv: Value, cos_sin: Value | None, settings: AttentionSettings) -> Value:
        inputs, cache = self.inputs, layer_cache(self.cache, self.trace.cache, settings)
        cos_sin_values = None if cos_sin is None else cos_sin.tensor
        if not (self.flash or self._has("attention")):
            return Value(self._reference.attention(qkv.tensor.float(), cos_sin_values, settings))
        kv_heads, size = cache.shape[-2:]
        heads = qkv.tensor.to(self.settings.dtype).unflatten(1, (-1, size))
        q, k, v = heads.tensor_split([settings.heads, settings.heads + kv_heads], 1)
        q, k = self._norm_heads(q, settings.query_norm), self._norm_heads(k, settings.key_norm)
        v, pages = self._norm_heads(v, settings.value_norm), self._pages(settings)
        q = attention.rope_and_write_kv(
            q, k, None if self.trace.cache.latent_size else v, cos_sin_values, cache, pages, settings.query_scaling
        )
        if self.flash:
            return Value(self.flash(q, cache, settings).flatten(1))
        spans = inputs.spans[self.layout.spans[self.layout.tiles[settings.group].tokens]]
        return self._attend(q, cache, pages, inputs.last_keys, spans, settings)

    def shared_attention(self, queries: Value, cos_sin: Value | None, settings: AttentionSettings) -> Value:
        wanted, cache = self.inputs.logit_tokens, layer_cache(self.cache, self.trace.cache, settings)
        cos_sin_values = None if cos_sin is None else cos_sin.tensor
        if not self._has("attention"):
            return Value(self._reference.shared_attention(queries.tensor.float(), cos_sin_values, settings))
        if not len(wanted):
            return Value(queries.tensor.clone())
        (positions, table_starts, last_keys, spans), pages = self._logit_inputs, self._pages(settings)
        pages = pages._replace(positions=positions, table_starts=table_starts)
        q = self._norm_heads(
            queries.tensor.to(self.settings.dtype).unflatten(1, (settings.heads, -1)), settings.query_norm
        )
        own_cos_sin = None if cos_sin_values is None else cos_sin_values.index_select(0, wanted)
        q = attention.rope_and_write_kv(q, q[:, :0], None, own_cos_sin, cache, pages, settings.query_scaling)
        return self._attend(q, cache, pages, last_keys, spans, settings, of_logit_tokens=True)

    def bidirectional_attention(self, qkv: Value, cos_sin: Value | None, settings: BidirectionalSettings) -> Value:
        tile, cos_sin_values = self.layout.tiles[0], None if cos_sin is None else cos_sin.tensor
        if not self._has("bidirectional-attention"):
            return Value(self._reference.bidirectional_attention(qkv.tensor.float(), cos_sin_values, settings))
        heads = qkv.tensor.to(self.settings.dtype).unflatten(1, (-1, settings.head_size))
        q, k, v = heads.split([settings.heads, settings.kv_heads, settings.kv_heads], 1)
        q, k = self._norm_heads(q, settings.query_norm), self._norm_heads(k, settings.key_norm)
        out = attention.attend_bidirectionally((q, k, v), cos_sin_values, self.inputs.spans, tile, settings)
        return Value(out.flatten(1))

    def causal_conv(self, x: Value, settings: ConvSettings) -> Value:
        if not self._has("recurrent"):
            return Value(self._reference.causal_conv(x.tensor.float(), settings))
        inputs, history = self.inputs, self.states.history[settings.layer]
        return Value(recurrent.causal_conv(x.tensor, history, inputs.state_rows, inputs.state_tokens, settings))

    def gated_delta(self, qkv: Value, gates: Value, settings: DeltaSettings) -> Value:
        if not self._has("recurrent"):
            return Value(self._reference.gated_delta(qkv.tensor.float(), gates.tensor.float(), settings))
        return self._scan(qkv, gates, settings)

    def selective_scan(self, xbc: Value, gates: Value, settings: ScanSettings) -> Value:
        if not self._has("recurrent"):
            return Value(self._reference.selective_scan(xbc.tensor.float(), gates.tensor.float(), settings))
        return self._scan(xbc, gates, settings)

    def gated_norm(self, x: Value, gates: Value, settings: GatedNormSettings) -> Value:
        if not self._has("recurrent"):
            return Value(self._reference.gated_norm(x.tensor.float(), gates.tensor.float(), settings))
        own = self._adapters if self.ranks is not None or self.settings.deterministic else None
        module = self.trace.modules["norm", settings.norm]
        return Value(recurrent.gated_norm(x.tensor, gates.tensor, settings, own, module, self.settings.dtype))

    def embed_images(self, x: Value, depth: int = 0) -> Value:
        has_images = any(row.multimodal and row.multimodal.embeddings for row in self.batch.rows)
        return Value(self._reference.embed_images(x.tensor, depth)) if has_images else x

    def cross_attention(self, queries: Value, cache: CacheShape, settings: AttentionSettings) -> Value:
        inputs, tile = self.inputs, self.layout.cross_tile
        if tile is None or not self._has("cross-attention"):
            return Value(self._reference.cross_attention(queries.tensor.float(), cache, settings))
        q = queries.tensor.to(self.settings.dtype).unflatten(1, (-1, cache.head_size))
        q = self._norm_heads(q, settings.query_norm)
        return Value(
            attention.cross_attend(q, inputs.words, inputs.cross_spans, tile, cache.kv_heads, settings).flatten(1)
        )

    def add_gated(self, x: Value, y: Value, scale: float, after_image: bool) -> Value:
        wanted = (self.inputs.flags & (AFTER_IMAGE if after_image else CROSS_ATTENDS)).bool()
        return Value(x.tensor, torch.where(wanted[:, None], y.tensor.float() * scale, 0))

    def logit_tokens(self, x: Value) -> Value:
        self._logits = True
        if not self._has("norm"):  # plain torch keeps track of the rows' adapters itself
            return Value(self._reference.logit_tokens(x.tensor))
        wanted = self.inputs.logit_tokens
        return Value(x.x.index_select(0, wanted), None if x.y is None else x.y.index_select(0, wanted))

    def collective(self, x: Value, width: int, function: Callable[[Tensor, Tensor], None]) -> Value:
        result = x.tensor.new_empty(len(x.tensor), width)
        if self.alone:
            return Value(result.zero_())
        function(x.tensor, result)
        return Value(result)

    @cached_property
    def _reference(self) -> ReferenceOps:
        return ReferenceOps(self.batch, self.trace.cache, self.cache, self.states)

    @cached_property
    def _logit_inputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The logit tokens' positions, table starts and last keys, and a span for each of them."""
        inputs, wanted = self.inputs, self.inputs.logit_tokens
        spans = torch.stack([torch.arange(len(wanted), device=wanted.device), torch.ones_like(wanted)], 1)
        return inputs.positions[wanted], inputs.table_starts[wanted], inputs.last_keys[wanted], spans

    @cached_property
    def _span_starts(self) -> Tensor | None:
        """For each token, the position from which no window hides a key. Absent if that is always its own."""
        rows = [(row, row.multimodal) for row in self.batch.rows if row.multimodal and row.multimodal.beyond_windows]
        if not any(own.bidirectional for _, own in rows):
            return None
        starts = self.inputs.positions.clone()
        for row, own in rows:
            for span in own.bidirectional:
                starts[row.first + span.start - row.position :][: len(span)] = span.start
        return starts

    @property
    def _adapters(self) -> Tensor:
        return self.inputs.logit_adapters if self._logits else self.inputs.adapters

    def _next(self, traced: list[Traced]) -> Traced:
        """What the trace noted at this call."""
        self._taken[id(traced)] += 1
        return traced[self._taken[id(traced)] - 1]

    def _has(self, kernel: str) -> bool:
        return kernel in self.settings.kernels

    def _pages(self, settings: AttentionSettings) -> Pages:
        inputs = self.inputs
        return Pages(inputs.positions, inputs.table_starts, inputs.words, len(self.trace.groups), settings.group)

    def _attend(
        self,
        q: Tensor,
        cache: Tensor,
        pages: Pages,
        last_keys: Tensor,
        spans: Tensor,
        settings: AttentionSettings,
        of_logit_tokens: bool = False,
    ) -> Value:
        size, tile = self.trace.cache.of_group(settings.group).value_size, self.layout.tiles[settings.group]
        last_keys = pages.positions if settings.always_causal else last_keys
        if settings.window and not settings.always_causal and self._span_starts is not None:
            # The kernel takes positions only to find where each token's window starts.
            starts = self._span_starts[self.inputs.logit_tokens] if of_logit_tokens else self._span_starts
            pages = pages._replace(positions=pages.positions.minimum(starts + settings.window - 1))
        out = attention.attend(q, cache, size, pages, last_keys, spans, tile, settings, self.settings.multiprocessors)
        return Value(out.flatten(1))

    def _norm_heads(self, heads: Tensor, norm: Norm | None) -> Tensor:
        return heads if norm is None else self.norm(Value(heads), norm).tensor.contiguous()

    def _scan(self, x: Value, gates: Value, settings: DeltaSettings | ScanSettings) -> Value:
        inputs, matrices = self.inputs, self.states.matrices[settings.layer]
        rows, chunked = (inputs.state_rows, inputs.state_tokens), self.layout.long_rows and self.settings.chunked_scan
        return Value(recurrent.scan(x.tensor, gates.tensor, matrices, *rows, settings, chunked))

    def _grouped(self, x: Tensor, group: MatrixGroup, assignment: Assignment) -> Tensor:
        out = group.multiply(x, assignment, self.settings.tiling)
        if self.ranks is not None and self.adapted & group.module_bits:
            lora.apply_lora(x, out, lora_runs(assignment, self._adapters, group.modules), 0, self.ranks)
        return out

    def _experts_in_torch(
        self, x: Tensor, logits: Tensor, up: Sequence[Matrix], down: Sequence[Matrix], settings: ExpertSettings
    ) -> Tensor:
        chosen, weights = route(logits, settings.routing)
        results = x.new_empty(*chosen.shape, down[0].shape[0])
        for expert in chosen.unique().tolist():
            tokens, choices = (chosen == expert).nonzero(as_tuple=True)
            order = tokens.tolist()
            hidden = self._linear_of(x[tokens], up[expert], order).float()
            if isinstance(function := settings.activation, ClampedSwiglu):
                gate, linear = hidden.clamp(max=function.limit).chunk(2, -1)
                hidden = gate * torch.sigmoid(function.alpha * gate) * (linear.clamp(min=-function.limit) + 1)
            else:
                hidden = self._reference.activate(hidden, function, settings.gated)
            results[tokens, choices] = self._linear_of(hidden.to(x.dtype), down[expert], order)
        return (results * weights[..., None]).sum(1).to(x.dtype)

    def _linear_of(self, x: Tensor, weight: Matrix, tokens: Sequence[int]) -> Tensor:
        """`x` holds those of the step's tokens, in rising order."""
        out = weight.multiply(x, self.settings.tiling, self._has("linear"))
        self._adapt_in_torch(x, out, weight, tokens)
        return out

    def _adapt_in_torch(self, x: Tensor, out: Tensor, weight: Matrix, tokens: Sequence[int]) -> None:
        for start, end, adapter in self.batch.adapted(self._logits):
            rows = slice(bisect_left(tokens, start), bisect_left(tokens, end))
            for delta in adapter.linears.get(weight, ()):
                outputs = out[rows, delta.column : delta.column + delta.width]
                outputs[:] = delta.apply(x[rows], outputs)

    def _look_up(self, table: Matrix, ids: Tensor) -> Tensor:
        found = table.look_up(ids, self._has("linear"))
        if not self.adapted >> (module := self.trace.modules["embedding", table]) & 1:
            return found
        if self._has("adapter"):
            lora.replace_embeddings(found, ids, self.inputs.adapters, module)
        else:
            for start, end, adapter in self.batch.adapted(logits=False):
                if table in adapter.embeddings:
                    found[start:end] = adapter.embeddings[table][ids[start:end]]
        return found
