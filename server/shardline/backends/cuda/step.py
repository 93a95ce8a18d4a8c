"""One step's operations. What they launch depends on the step's shapes alone, so that a graph can replay it."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from shardline.backends.batch import Batch, Frequencies
from shardline.backends.cuda.flash import Attend
from shardline.backends.cuda.inputs import AFTER_IMAGE, CROSS_ATTENDS, Inputs, Layout
from shardline.backends.cuda.kernels import attention, lora, rowwise
from shardline.backends.cuda.trace import ShapeTrace
from shardline.backends.cuda.weights import Matrix
from shardline.backends.interface import Activation, AttentionSettings, CacheShape, Norm
from shardline.backends.paged import LayerCache
from shardline.backends.reference import ReferenceOps

# The Triton kernels, as the self-check and its warnings name them. Plain torch can stand in for each.
KERNELS = frozenset({"norm", "activation", "linear", "adapter", "attention", "cross-attention", "sampling"})


@dataclass(frozen=True)
class Settings:
    dtype: torch.dtype
    cache_dtype: torch.dtype
    deterministic: bool
    multiprocessors: int
    flashinfer: bool = False
    flash_mask: bool = False  # whether FlashInfer also takes the steps in which an image's tokens see each other
    kernels: Set[str] = KERNELS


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
    cache: Tensor  # [slots, 2, pages, page tokens, kv heads, head size]
    batch: Batch  # for image embeddings and for plain torch, neither of which is in a graph
    layout: Layout
    inputs: Inputs[Tensor]
    ranks: int | None  # room for the adapters' low ranks; None in a step without adapters
    flash: Attend | None
    _logits: bool = False  # whether the rows are by now those of the logit tokens
    _pairs: int = 0  # of the ropes so far

    def embed_tokens(self, table: Matrix, scale: float) -> Value:
        return Value(self._look_up(table, self.inputs.tokens).float() * scale)

    def embed_positions(self, table: Matrix, offset: int) -> Value:
        return Value(self._look_up(table, self.inputs.positions + offset))

    def linear(self, x: Value, weight: Matrix) -> Value:
        narrow = x.tensor.to(self.settings.dtype)
        out = weight.multiply(narrow, self.settings.deterministic, self._has("linear"))
        if self.ranks is not None and self._has("adapter"):
            runs = self.inputs.logit_runs if self._logits else self.inputs.runs
            lora.apply_lora(narrow, out, runs, self.trace.modules["linear", weight], self.ranks)
        elif self.ranks is not None:
            for start, end, adapter in self.batch.adapted(self._logits):
                for delta in adapter.linears.get(weight, ()):
                    outputs = out[start:end, delta.column : delta.column + delta.width]
                    outputs[:] = delta.apply(narrow[start:end], outputs)
        return Value(out)

    def add(self, x: Value, y: Value) -> Value:
        return Value(x.tensor, y.tensor)

    def norm(self, x: Value, norm: Norm) -> Value:
        if not self._has("norm"):
            return Value(self._reference.norm(x.tensor.float(), norm).to(self.settings.dtype))
        # Another variant of the kernel might sum in another order.
        adapted = self.ranks is not None or self.settings.deterministic
        own = (self.inputs.logit_adapters if self._logits else self.inputs.adapters) if adapted else None
        normed, x.x = rowwise.normalize(x.x, x.y, norm, own, self.trace.modules["norm", norm], self.settings.dtype)
        x.y = None
        return Value(normed)

    def activate(self, x: Value, function: Activation, gated: bool) -> Value:
        if not self._has("activation"):
            return Value(self._reference.activate(x.tensor.float(), function, gated))
        return Value(rowwise.activate(x.tensor, function, gated))

    def soft_cap(self, x: Value, cap: float) -> Value:
        return Value((x.tensor.float() / cap).tanh_().mul_(cap))

    def cos_sin(self, frequencies: Frequencies, scale: float) -> Value:
        first, self._pairs = self._pairs, self._pairs + len(frequencies(0))
        angles = self.inputs.angles[:, first : self._pairs]
        cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
        return Value(cos_sin if scale == 1 else cos_sin * scale)

    def attention(self, qkv: Value, cos_sin: Value | None, settings: AttentionSettings) -> Value:
        inputs, tile, cache = self.inputs, self.layout.tile, self.cache[settings.slot]
        cos_sin_values = None if cos_sin is None else cos_sin.tensor
        if tile is None or not (self.flash or self._has("attention")):
            return Value(self._reference.attention(qkv.tensor.float(), cos_sin_values, settings))
        kv_heads, size = cache.shape[-2:]
        q, k, v = (
            qkv.tensor.to(self.settings.dtype).unflatten(1, (-1, size)).split([settings.heads, kv_heads, kv_heads], 1)
        )
        q, k = self._norm_heads(q, settings.query_norm), self._norm_heads(k, settings.key_norm)
        pages = attention.Pages(
            inputs.positions, inputs.table_starts, inputs.words, len(self.trace.groups), settings.group
        )
        q = attention.rope_and_write_kv(q, k, v, cos_sin_values, cache, pages)
        if self.flash:
            return Value(self.flash(q, cache, settings).flatten(1))
        out = attention.attend(
            q, cache, pages, inputs.last_keys, inputs.spans, tile, settings, self.settings.multiprocessors
        )
        return Value(out.flatten(1))

    def embed_images(self, x: Value) -> Value:
        has_images = any(row.multimodal and row.multimodal.embeddings for row in self.batch.rows)
        return Value(self._reference.embed_images(x.tensor)) if has_images else x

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
        function(x.tensor, result)
        return Value(result)

    @cached_property
    def _reference(self) -> ReferenceOps:
        return ReferenceOps(self.batch, [LayerCache(*slot) for slot in self.cache.flatten(2, 3)], self.cache.device)

    def _has(self, kernel: str) -> bool:
        return kernel in self.settings.kernels

    def _norm_heads(self, heads: Tensor, norm: Norm | None) -> Tensor:
        return heads if norm is None else self.norm(Value(heads), norm).tensor.contiguous()

    def _look_up(self, table: Matrix, ids: Tensor) -> Tensor:
        found = table.look_up(ids, self._has("linear"))
        if self.ranks is not None and self._has("adapter"):
            lora.replace_embeddings(found, ids, self.inputs.adapters, self.trace.modules["embedding", table])
        elif self.ranks is not None:
            for start, end, adapter in self.batch.adapted(logits=False):
                if table in adapter.embeddings:
                    found[start:end] = adapter.embeddings[table][ids[start:end]]
        return found
