"""Runs a model's forward pass on widths instead of values, to learn what its steps will need."""

from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor

from shardline.backends.batch import Frequencies
from shardline.backends.cuda.weights import Matrix
from shardline.backends.interface import Activation, AttentionSettings, CacheShape, Norm, Ops

Model = Callable[[Ops[Any, Matrix]], Any]
# What an adapter may change. A tied matrix is both an embedding and a linear layer.
Module = tuple[Literal["linear", "embedding", "norm"], Matrix | Norm]


class ShapeTrace:
    def __init__(self, model: Model, cache: CacheShape) -> None:
        self.cache = cache
        self.modules: dict[Module, int] = {}
        self.ropes: list[Frequencies] = []
        self.activations: set[tuple[int, Activation, bool]] = set()
        self.attentions: list[tuple[AttentionSettings, int]] = []  # with the width of their cos_sin
        self.cross: tuple[CacheShape, AttentionSettings] | None = None
        self.embeds_images = False
        self.width: int = model(self)
        # The layers of one cache group differ in nothing that a plan depends on.
        by_group = {settings.group: settings for settings, _ in self.attentions}
        self.groups = [by_group[group] for group in range(len(by_group))]

    def embed_tokens(self, table: Matrix, scale: float) -> int:
        self._note(("embedding", table))
        return table.shape[1]

    def embed_positions(self, table: Matrix, offset: int) -> int:
        return self.embed_tokens(table, 1)

    def linear(self, x: int, weight: Matrix) -> int:
        self._note(("linear", weight))
        return weight.shape[0]

    def add(self, x: int, y: int) -> int:
        return x

    def norm(self, x: int, norm: Norm | None) -> int:
        if norm is not None:
            self._note(("norm", norm))
        return x

    def activate(self, x: int, function: Activation, gated: bool) -> int:
        self.activations.add((x, function, gated))
        return x // (1 + gated)

    def soft_cap(self, x: int, cap: float) -> int:
        return x

    def cos_sin(self, frequencies: Frequencies, scale: float) -> int:
        self.ropes.append(frequencies)
        return 2 * len(frequencies(0))

    def attention(self, qkv: int, cos_sin: int | None, settings: AttentionSettings) -> int:
        self.attentions.append((settings, cos_sin or 0))
        return self.norm(self.norm(settings.heads * self.cache.head_size, settings.query_norm), settings.key_norm)

    def embed_images(self, x: int) -> int:
        self.embeds_images = True
        return x

    def cross_attention(self, queries: int, cache: CacheShape, settings: AttentionSettings) -> int:
        self.cross = cache, settings
        return self.norm(queries, settings.query_norm)

    def add_gated(self, x: int, y: int, scale: float, after_image: bool) -> int:
        return x

    def logit_tokens(self, x: int) -> int:
        return x

    def collective(self, x: int, width: int, function: Callable[[Tensor, Tensor], None]) -> int:
        return width

    def _note(self, module: Module) -> None:
        self.modules.setdefault(module, len(self.modules))
