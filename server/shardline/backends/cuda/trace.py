"""Runs a model's forward pass on no tokens, to learn what its steps will need."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from shardline.backends.batch import Batch, Frequencies
from shardline.backends.cuda.weights import Matrix
from shardline.backends.interface import Activation, AttentionSettings, CacheShape, Norm, Ops
from shardline.backends.reference import ReferenceOps

Model = Callable[[Ops[Any, Matrix]], Any]
# What an adapter may change. A tied matrix is both an embedding and a linear layer.
Module = tuple[Literal["linear", "embedding", "norm"], Matrix | Norm]


class ShapeTrace(ReferenceOps):
    """Values are [0, width]. An operation with nothing to note needs no method: the reference gives its shape."""

    def __init__(self, model: Model, cache: CacheShape, device: torch.device) -> None:
        super().__init__(Batch([], [], [], []), [], device)
        self.cache = cache
        self.modules: dict[Module, int] = {}
        self.ropes: list[Frequencies] = []
        self.activations: set[tuple[int, Activation, bool]] = set()
        self.attentions: list[tuple[AttentionSettings, int]] = []  # with the width of their cos_sin
        self.cross: tuple[CacheShape, AttentionSettings] | None = None
        self.embeds_images = False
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

    def norm(self, x: Tensor, norm: Norm | None) -> Tensor:
        if norm is not None:
            self._note(("norm", norm))
        return x

    def activate(self, x: Tensor, function: Activation, gated: bool) -> Tensor:
        self.activations.add((x.shape[1], function, gated))
        return super().activate(x, function, gated)

    def cos_sin(self, frequencies: Frequencies, scale: float) -> Tensor:
        self.ropes.append(frequencies)
        return super().cos_sin(frequencies, scale)

    def attention(self, qkv: Tensor, cos_sin: Tensor | None, settings: AttentionSettings) -> Tensor:
        self.attentions.append((settings, 0 if cos_sin is None else cos_sin.shape[1]))
        out = self._empty(settings.heads * self.cache.head_size)
        return self.norm(self.norm(out, settings.query_norm), settings.key_norm)

    def embed_images(self, x: Tensor) -> Tensor:
        self.embeds_images = True
        return x

    def cross_attention(self, queries: Tensor, cache: CacheShape, settings: AttentionSettings) -> Tensor:
        self.cross = cache, settings
        return self.norm(queries, settings.query_norm)

    def collective(self, x: Tensor, width: int, function: Callable[[Tensor, Tensor], None]) -> Tensor:
        return self._empty(width)

    def _empty(self, width: int) -> Tensor:
        return torch.empty(0, width, device=self._device)

    def _note(self, module: Module) -> None:
        self.modules.setdefault(module, len(self.modules))
