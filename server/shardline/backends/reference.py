"""The reference back end: plain torch on any device, and the oracle for the others."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from shardline.backends.batch import Batch, Frequencies, Limits
from shardline.backends.interface import (
    Activation,
    AdapterWeights,
    AttentionSettings,
    BidirectionalSettings,
    CacheShape,
    ClampedSwiglu,
    ConvSettings,
    DeltaSettings,
    Draw,
    ExpertSettings,
    Forward,
    GatedNormSettings,
    Norm,
    Ops,
    Routing,
    ScanSettings,
    StateShape,
)
from shardline.backends.paged import (
    AttentionMask,
    LayerCache,
    PagedAttention,
    attend_bidirectionally,
    cache_size,
    layer_cache,
)
from shardline.backends.recurrent import StatePool
from shardline.quantization.matrix import PackedMatrix, Quantized

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "identity": lambda x: x,
}


@dataclass(frozen=True, eq=False)
class Matrix:
    parts: Sequence[Tensor | PackedMatrix]  # of its rows
    bias: Tensor | None
    dtype: torch.dtype

    def multiply(self, x: Tensor) -> Tensor:
        x = x.to(self.dtype)
        outputs = [
            part.multiply(x) if isinstance(part, PackedMatrix) else functional.linear(x, part) for part in self.parts
        ]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)).float()

    def look_up(self, ids: Tensor) -> Tensor:
        rows = torch.empty(len(ids), self.parts[0].shape[1], device=ids.device)
        for part in self.parts:
            here = (ids >= 0) & (ids < len(part))
            rows[here] = part[ids[here]].float()
            ids = ids - len(part)
        return rows


class ReferenceBackend:
    name = "reference"
    cpu_level: str | None = None
    prefill_tokens = 512
    pack_int8 = None
    _memory: tuple[Tensor, StatePool]

    def __init__(self, dtype: torch.dtype, device: torch.device, cache_owner: "ReferenceBackend | None" = None) -> None:
        self.dtype = dtype
        self.device = device
        self._cache_owner = cache_owner

    def pack(self, parts: Iterable[Tensor | Quantized], shape: tuple[int, int], bias: Tensor | None) -> Matrix:
        packed: list[Tensor | PackedMatrix] = []
        left = shape[0]
        for is_plain, run in groupby(parts, lambda part: isinstance(part, Tensor)):
            plain, filled = torch.empty(left * is_plain, shape[1], dtype=self.dtype, device=self.device), 0
            for part in run:
                if isinstance(part, Quantized):
                    packed.append(PackedMatrix(part, self.device))
                else:
                    plain[filled : filled + len(part)] = part
                filled += part.shape[0]
            if is_plain:
                packed.append(plain if filled == left else plain[:filled].clone())
            left -= filled
        return Matrix(packed, bias, self.dtype)

    def page_bytes(self, cache: CacheShape) -> int:
        return cache_size(cache, 1).numel() * self.dtype.itemsize

    def state_bytes(self, state: StateShape) -> int:
        return StatePool.slot_bytes(state)

    def compile(
        self, forward: Callable[[Ops[Tensor, Matrix]], Tensor], cache: CacheShape, pages: int, limits: Limits
    ) -> Forward:
        if self._cache_owner is None:
            memory = torch.empty(cache_size(cache, pages), dtype=self.dtype, device=self.device)
            self._memory = memory, StatePool.of(cache.state, limits.state_slots, self.device)
        memory, states = (self._cache_owner or self)._memory
        return lambda batch: forward(ReferenceOps(batch, cache, memory, states))

    def for_draft(self, shares_cache: bool) -> "ReferenceBackend":
        return ReferenceBackend(self.dtype, self.device, self if shares_cache else None)

    def adapter(self, adapter_weights: AdapterWeights[Matrix]) -> AdapterWeights[Matrix]:
        return adapter_weights

    def image_kv(self, keys: Tensor, values: Tensor) -> Tensor:
        return torch.stack([keys, values], 1).to(self.device, self.dtype)

    def matmul(self, weight: Matrix) -> Callable[[Tensor], Tensor]:
        return lambda x: weight.multiply(x).to(x.dtype)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], scale: float, window: int | None = None
    ) -> Tensor:
        return attend_bidirectionally(q, k, v, lengths, scale, window)

    def empty_logits(self, rows: int, width: int) -> Tensor:
        return torch.empty(rows, width, device=self.device)

    def upload(self, values: Tensor) -> Tensor:
        return values.to(self.device)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> tuple[list[int], list[float]]:
        tokens = [_sample(scores, draw) for scores, draw in zip(logits, draws, strict=True)]
        return tokens, logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()

    def batch_sampler(self, limits: Limits) -> None:
        return None


class ReferenceOps:
    """Activations are float32; only matmuls are taken in the weights' dtype."""

    def __init__(self, batch: Batch, cache: CacheShape, memory: Tensor, states: StatePool) -> None:
        self._batch = batch
        self.cache = cache
        self._memory = memory
        self._states = states
        self._device = memory.device
        self._plans: dict[int, PagedAttention] = {}
        self._adapted = list(batch.adapted(logits=False))

    def embed_tokens(self, table: Matrix, scale: float) -> Tensor:
        return self._look_up(table, list(self._batch.tokens)) * scale

    def embed_positions(self, table: Matrix, offset: int) -> Tensor:
        return self._look_up(table, [position + offset for position in self._batch.positions])

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        return _linear(x, weight, self._adapted)

    def grouped_linear(self, x: Tensor, weights: Sequence[Matrix]) -> Tensor:
        return torch.cat([self.linear(*pair) for pair in zip(x.chunk(len(weights), -1), weights, strict=True)], -1)

    def experts(
        self, x: Tensor, router_logits: Tensor, up: Sequence[Matrix], down: Sequence[Matrix], settings: ExpertSettings
    ) -> Tensor:
        chosen, weights = route(router_logits, settings.routing)
        results = x.new_zeros(*chosen.shape, x.shape[1])
        for expert in chosen.unique().tolist():
            tokens, choices = (chosen == expert).nonzero(as_tuple=True)
            order = tokens.tolist()
            adapted = [(bisect_left(order, start), bisect_left(order, end), own) for start, end, own in self._adapted]
            hidden = _linear(x[tokens], up[expert], adapted)
            if isinstance(function := settings.activation, ClampedSwiglu):
                gate, linear = hidden.clamp(max=function.limit).chunk(2, -1)
                hidden = gate * torch.sigmoid(function.alpha * gate) * (linear.clamp(min=-function.limit) + 1)
            else:
                hidden = self.activate(hidden, function, settings.gated)
            results[tokens, choices] = _linear(hidden, down[expert], adapted)
        return (results * weights[..., None]).sum(1)

    def columns(self, sources: Sequence[tuple[Tensor, Sequence[int]]]) -> Tensor:
        return torch.cat([x[:, list(columns)] for x, columns in sources], 1)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        groups = x.unflatten(-1, (-1, len(norm.weight)))
        normed = _normalize(groups, norm)
        for start, end, adapter in self._adapted:
            if norm in adapter.norms:
                normed[start:end] = _normalize(groups[start:end], adapter.norms[norm])
        return normed.flatten(-2)

    def activate(self, x: Tensor, function: Activation, gated: bool) -> Tensor:
        if not gated:
            return ACTIVATIONS[function](x)
        gate, up = x.chunk(2, -1)
        return ACTIVATIONS[function](gate) * up

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return torch.tanh(x / cap) * cap

    def cos_sin(self, frequencies: Frequencies, scale: float) -> Tensor:
        angles = torch.from_numpy(self._batch.angles(frequencies)).to(self._device)
        return torch.cat([angles.cos(), angles.sin()], -1) * scale

    def attention(self, qkv: Tensor, cos_sin: Tensor | None, settings: AttentionSettings) -> Tensor:
        cache = self._layer_cache(settings)
        _, kv_heads, head_size = cache.keys.shape
        query, key, value = qkv.unflatten(-1, (-1, head_size)).tensor_split(
            [settings.heads, settings.heads + kv_heads], 1
        )
        query, key = self._prepare(query, settings.query_norm, cos_sin), self._prepare(key, settings.key_norm, cos_sin)
        value = self._prepare(value, settings.value_norm, None)
        if not value.shape[1]:
            value = key[..., -cache.values.shape[-1] :]
        plan, query = self._plan(settings), self._scaled(query, settings)
        return plan.run(query, key, value, cache, settings.scale, settings.soft_cap, settings.sinks).flatten(1)

    def shared_attention(self, queries: Tensor, cos_sin: Tensor | None, settings: AttentionSettings) -> Tensor:
        cache, wanted = self._layer_cache(settings), list(self._batch.logit_tokens)
        self._adapted = list(self._batch.adapted(logits=True))
        heads = queries.unflatten(-1, (settings.heads, -1))
        query = heads.new_zeros(len(self._batch.tokens), *heads.shape[1:])
        query[wanted] = self._prepare(heads, settings.query_norm, None if cos_sin is None else cos_sin[wanted])
        plan, query = self._plan(settings), self._scaled(query, settings)
        return plan.attend(query, cache, settings.scale, settings.soft_cap, settings.sinks)[wanted].flatten(1)

    def bidirectional_attention(self, qkv: Tensor, cos_sin: Tensor | None, settings: BidirectionalSettings) -> Tensor:
        heads = qkv.unflatten(-1, (-1, settings.head_size))
        q, k, v = heads.split([settings.heads, settings.kv_heads, settings.kv_heads], 1)
        q, k = self._prepare(q, settings.query_norm, cos_sin), self._prepare(k, settings.key_norm, cos_sin)
        lengths = [row.size for row in self._batch.rows]
        return attend_bidirectionally(q, k, v, lengths, settings.scale, settings.window).flatten(1)

    def causal_conv(self, x: Tensor, settings: ConvSettings) -> Tensor:
        return self._states.causal_conv(self._batch, x, settings)

    def gated_delta(self, qkv: Tensor, gates: Tensor, settings: DeltaSettings) -> Tensor:
        return self._states.gated_delta(self._batch, qkv, gates, settings)

    def selective_scan(self, xbc: Tensor, gates: Tensor, settings: ScanSettings) -> Tensor:
        return self._states.selective_scan(self._batch, xbc, gates, settings)

    def gated_norm(self, x: Tensor, gates: Tensor, settings: GatedNormSettings) -> Tensor:
        gate, norm = functional.silu(gates[:, settings.column :][:, : x.shape[1]]), settings.norm
        before, after = (gate, 1) if settings.gate_first else (1, gate)
        groups = (x * before).unflatten(1, (-1, settings.group_size))
        normed = _normalize_groups(groups, norm)
        for start, end, adapter in self._adapted:
            if norm in adapter.norms:
                normed[start:end] = _normalize_groups(groups[start:end], adapter.norms[norm])
        return normed.flatten(1) * after

    def embed_images(self, x: Tensor, depth: int = 0) -> Tensor:
        x = x.clone()
        for row in self._batch.rows:
            for token, embeddings in row.multimodal.embeddings if row.multimodal else ():
                own, values = x[row.first + token :][: len(embeddings)], embeddings.split(x.shape[1], 1)[depth]
                own.copy_(own + values if depth else values)
        return x

    def cross_attention(self, queries: Tensor, cache: CacheShape, settings: AttentionSettings) -> Tensor:
        heads = self._prepare(queries.unflatten(-1, (-1, cache.head_size)), settings.query_norm, None)
        result = torch.zeros_like(heads)
        for tokens, cross_span in (pair for row in self._batch.rows for pair in row.cross_attention_spans()):
            seen = torch.cat([image.state[settings.slot, :, : image.keys] for image in cross_span.images], 1)
            q, k, v = (x.float().transpose(0, 1)[None] for x in (heads[tokens], *seen))
            attended = functional.scaled_dot_product_attention(q, k, v, scale=settings.scale, enable_gqa=True)
            result[tokens] = attended[0].transpose(0, 1)
        return result.flatten(1)

    def add_gated(self, x: Tensor, y: Tensor, scale: float, after_image: bool) -> Tensor:
        x = x.clone()
        for tokens, cross_span in (pair for row in self._batch.rows for pair in row.cross_attention_spans()):
            if cross_span.after_image or not after_image:
                x[tokens] += scale * y[tokens]
        return x

    def logit_tokens(self, x: Tensor) -> Tensor:
        self._adapted = list(self._batch.adapted(logits=True))
        return x[list(self._batch.logit_tokens)]

    def collective(self, x: Tensor, width: int, function: Callable[[Tensor, Tensor], None]) -> Tensor:
        result = x.new_empty(len(x), width)
        function(x, result)
        return result

    def _look_up(self, table: Matrix, ids: list[int]) -> Tensor:
        rows = table.look_up(torch.tensor(ids, device=self._device))
        for start, end, adapter in self._adapted:
            if table in adapter.embeddings:
                rows[start:end] = adapter.embeddings[table][ids[start:end]]
        return rows

    def _layer_cache(self, settings: AttentionSettings) -> LayerCache:
        halves = layer_cache(self._memory, self.cache, settings).flatten(1, 2)
        return LayerCache(halves[0], halves[-1, ..., -self.cache.of_group(settings.group).value_size :])

    def _plan(self, settings: AttentionSettings) -> PagedAttention:
        if settings.group not in self._plans:
            mask = AttentionMask(settings.window, always_causal=settings.always_causal)
            self._plans[settings.group] = PagedAttention(self._batch, settings.group, mask, self._device)
        return self._plans[settings.group]

    def _scaled(self, query: Tensor, settings: AttentionSettings) -> Tensor:
        if not (scaling := settings.query_scaling):
            return query
        steps = torch.tensor(self._batch.positions, device=self._device) // scaling.length
        return query * (1 + scaling.beta * steps.log1p())[:, None, None]

    def _prepare(self, heads: Tensor, norm: Norm | None, cos_sin: Tensor | None) -> Tensor:
        if norm is not None:
            heads = self.norm(heads, norm)
        if cos_sin is None:
            return heads
        cos, sin = cos_sin[:, None].chunk(2, -1)
        first, second = heads[..., : cos_sin.shape[-1]].chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, heads[..., cos_sin.shape[-1] :]], -1)


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights, [tokens, top_k]."""

    def best(values: Tensor, count: int) -> Tensor:
        return values.argsort(dim=-1, descending=True, stable=True)[:, :count]

    scores = logits.float().softmax(-1) if routing.scoring == "softmax" else logits.float().sigmoid()
    ranks = scores if routing.bias is None else scores + routing.bias
    if routing.top_groups < routing.groups:
        grouped = ranks.unflatten(1, (routing.groups, -1))
        totals = grouped.topk(2).values.sum(-1)
        barred = torch.full_like(totals, -torch.inf).scatter_(1, best(totals, routing.top_groups), 0)
        ranks = (grouped + barred[..., None]).flatten(1)
    chosen = best(ranks, routing.top_k)
    weights = scores.gather(1, chosen)
    if routing.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + routing.eps)
    if routing.expert_scales is not None:
        weights = weights * routing.expert_scales[chosen]
    return chosen, weights * routing.scale


def _linear(x: Tensor, weight: Matrix, adapted: Iterable[tuple[int, int, AdapterWeights[Matrix]]]) -> Tensor:
    out = weight.multiply(x)
    if weight.bias is not None:
        out += weight.bias
    for start, end, adapter in adapted:
        for delta in adapter.linears.get(weight, ()):
            outputs = out[start:end, delta.column : delta.column + delta.width]
            outputs[:] = delta.apply(x[start:end], outputs)
    return out


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    if norm.centered:
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
    return x if norm.bias is None else x + norm.bias


def _normalize_groups(groups: Tensor, norm: Norm) -> Tensor:
    return _normalize(groups, replace(norm, weight=norm.weight.view(-1, groups.shape[-1])))


def _sample(scores: Tensor, draw: Draw) -> int:
    if draw.temperature == 0:
        return int(scores.argmax())
    scores.sub_(scores.max()).div_(draw.temperature)
    if 0 < draw.top_k < len(scores):
        scores[scores < scores.topk(draw.top_k).values[-1]] = -torch.inf
    if draw.top_p:
        _keep_top(scores, scores, draw.top_p)
    if draw.typical_p:
        expected = (scores.softmax(-1) * scores).nansum()
        _keep_top(scores, -(scores - expected).abs(), draw.typical_p)
    cumulative = scores.double().softmax(-1).cumsum(-1)
    return min(int(torch.searchsorted(cumulative, cumulative[-1] * draw.uniform, right=True)), len(scores) - 1)


def _keep_top(scores: Tensor, ranks: Tensor, mass: float) -> None:
    """Keeps the fewest highest-ranked tokens that reach `mass`, and all that tie with the last of them."""
    ordered, order = ranks.sort(descending=True)
    before = int((scores.double().softmax(-1)[order].cumsum(-1) < mass).sum())
    scores[ranks < ordered[min(before, len(scores) - 1)]] = -torch.inf
