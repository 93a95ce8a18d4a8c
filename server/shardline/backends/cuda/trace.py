"""Runs a model's forward pass on no tokens, to learn what its steps will need."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline.backends.batch import Batch, Frequencies
from shardline.backends.cuda.grouped import MatrixGroup
from shardline.backends.cuda.weights import Matrix
from shardline.backends.interface import (
    Activation,
    AttentionSettings,
    BidirectionalSettings,
    CacheShape,
    ConvSettings,
    DeltaSettings,
    ExpertSettings,
    GatedNormSettings,
    Norm,
    Ops,
    ScanSettings,
)
from shardline.backends.recurrent import StatePool
from shardline.backends.reference import ReferenceOps

Model = Callable[[Ops[Any, Matrix]], Any]
# What an adapter may change. A tied matrix is both an embedding and a linear layer.
Module = tuple[Literal["linear", "embedding", "norm"], Matrix | Norm]


class Experts(NamedTuple):
    up: MatrixGroup
    down: MatrixGroup
    settings: ExpertSettings


class Columns(NamedTuple):
    sources: list[int]  # where each distinct value first comes; one may come once for every head
    columns: Tensor  # of those values side by side


class ShapeTrace(ReferenceOps):
    """Values are [0, width]. An operation with nothing to note needs no method: the reference gives its shape.

    Each operation gives a new tensor, since `columns` tells values apart by identity.
    """

    def __init__(self, model: Model, cache: CacheShape, device: torch.device) -> None:
        super().__init__(
            Batch([], [], [], []), cache, torch.empty(0, device=device), StatePool.of(cache.state, 0, device)
        )
        self.modules: dict[Module, int] = {}
        self.ropes: list[Frequencies] = []
        self.usual_frequencies: list[Tensor] = []  # of each rope
        self.activations: set[tuple[int, Activation, bool]] = set()
        self.attentions: list[tuple[AttentionSettings, int]] = []  # with the width of their cos_sin
        # Likewise. A model has these or those, and they all have the same heads.
        self.bidirectional: list[tuple[BidirectionalSettings, int]] = []
        self.cross: tuple[CacheShape, AttentionSettings] | None = None
        self.embeds_images = False
        self.shares_kv = False
        # Of the last recurrent layer, with the width of the values that their columns are in. All are of one shape.
        self.conv: tuple[ConvSettings, int] | None = None
        self.recurrence: tuple[DeltaSettings | ScanSettings, int] | None = None
        self.gated: tuple[GatedNormSettings, int, int] | None = None  # and with that of its result
        # One for each call, in order: a step finds its own without hashing thousands of matrices or columns.
        self.grouped_linears: list[MatrixGroup] = []
        self.expert_layers: list[Experts] = []
        self.gathers: list[Columns] = []
        self._indices: dict[bytes, Tensor] = {}  # which layers share
        self.width: int = model(self).shape[1]
        # The layers of one cache group differ in nothing that a plan depends on.
        by_group = {settings.group: settings for settings, _ in self.attentions}
        self.groups = [by_group[group] for group in range(len(by_group))]

    def embed_tokens(self, table: Matrix, scale: float) -> Tensor:  # type: ignore[override]
        self._note(("embedding", table))
        return self._empty(table.shape[1])

    def embed_positions(self, table: Matrix, offset: int) -> Tensor:  # type: ignore[override]
        return self.embed_tokens(table, 1)

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:  # type: ignore[override]
        self._note(("linear", weight))
        return self._empty(weight.shape[0])

    def grouped_linear(self, x: Tensor, weights: Sequence[Matrix]) -> Tensor:  # type: ignore[override]
        self.grouped_linears.append(self._group(weights))
        return self._empty(len(weights) * weights[0].shape[0])

    def experts(  # type: ignore[override]
        self, x: Tensor, router_logits: Tensor, up: Sequence[Matrix], down: Sequence[Matrix], settings: ExpertSettings
    ) -> Tensor:
        self.expert_layers.append(Experts(self._group(up), self._group(down), settings))
        return self._empty(down[0].shape[0])

    def columns(self, sources: Sequence[tuple[Tensor, Sequence[int]]]) -> Tensor:
        firsts: list[int] = []
        starts: dict[Tensor, int] = {}
        for place, (x, _) in enumerate(sources):
            if x not in starts:
                starts[x] = sum(earlier.shape[1] for earlier in starts)
                firsts.append(place)
        index = np.concatenate([np.array(own, np.int64) + starts[x] for x, own in sources])
        if (key := index.tobytes()) not in self._indices:
            self._indices[key] = torch.from_numpy(index).to(self._device, torch.int32)
        self.gathers.append(Columns(firsts, self._indices[key]))
        return self._empty(len(index))

    def norm(self, x: Tensor, norm: Norm | None) -> Tensor:
        if norm is not None:
            self._note(("norm", norm))
        return x.clone()

    def activate(self, x: Tensor, function: Activation, gated: bool) -> Tensor:
        self.activations.add((x.shape[1], function, gated))
        return super().activate(x, function, gated).clone()

    def cos_sin(self, frequencies: Frequencies, scale: float) -> Tensor:
        self.ropes.append(frequencies)
        self.usual_frequencies.append(torch.tensor(frequencies(0), dtype=torch.float32, device=self._device))
        return super().cos_sin(frequencies, scale)

    def attention(self, qkv: Tensor, cos_sin: Tensor | None, settings: AttentionSettings) -> Tensor:
        self.attentions.append((settings, 0 if cos_sin is None else cos_sin.shape[1]))
        out = self._empty(settings.heads * self.cache.of_group(settings.group).value_size)
        return self.norm(self.norm(self.norm(out, settings.query_norm), settings.key_norm), settings.value_norm)

    def shared_attention(self, queries: Tensor, cos_sin: Tensor | None, settings: AttentionSettings) -> Tensor:
        self.shares_kv = True
        return self.norm(queries, settings.query_norm)

    def bidirectional_attention(self, qkv: Tensor, cos_sin: Tensor | None, settings: BidirectionalSettings) -> Tensor:
        self.bidirectional.append((settings, 0 if cos_sin is None else cos_sin.shape[1]))
        out = self._empty(settings.heads * settings.head_size)
        return self.norm(self.norm(out, settings.query_norm), settings.key_norm)

    def causal_conv(self, x: Tensor, settings: ConvSettings) -> Tensor:
        self.conv = settings, x.shape[1]
        return self._empty(self.cache.state.channels)

    def gated_delta(self, qkv: Tensor, gates: Tensor, settings: DeltaSettings) -> Tensor:
        self.recurrence = settings, gates.shape[1]
        return self._empty(self.cache.state.values)

    def selective_scan(self, xbc: Tensor, gates: Tensor, settings: ScanSettings) -> Tensor:
        self.recurrence = settings, gates.shape[1]
        return self._empty(self.cache.state.values)

    def gated_norm(self, x: Tensor, gates: Tensor, settings: GatedNormSettings) -> Tensor:
        self.gated = settings, gates.shape[1], x.shape[1]
        return self.norm(x, settings.norm)

    def embed_images(self, x: Tensor, depth: int = 0) -> Tensor:
        self.embeds_images = True
        return x.clone()

    def cross_attention(self, queries: Tensor, cache: CacheShape, settings: AttentionSettings) -> Tensor:
        self.cross = cache, settings
        return self.norm(queries, settings.query_norm)

    def collective(self, x: Tensor, width: int, function: Callable[[Tensor, Tensor], None]) -> Tensor:
        return self._empty(width)

    def _empty(self, width: int) -> Tensor:
        return torch.empty(0, width, device=self._device)

    def _group(self, matrices: Sequence[Matrix]) -> MatrixGroup:
        return MatrixGroup(matrices, [self._note(("linear", matrix)) for matrix in matrices], self._device)

    def _note(self, module: Module) -> int:
        return self.modules.setdefault(module, len(self.modules))
