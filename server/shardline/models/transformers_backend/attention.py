"""Plugs into a transformers model where tokens meet: its masks, its attention and its rotary embedding."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from shardline.backends.batch import PAGE_TOKENS, Batch
from shardline.backends.paged import AttentionMask, LayerCache, PagedAttention


class AttentionHooks:
    """A layer is known by its place among a step's attention calls, and gets its cache at its first call."""

    _batch: Batch

    def __init__(self, model: PreTrainedModel) -> None:
        self._dtype = model.dtype
        self._pages = 0
        self._layers: list[LayerCache] = []
        self._calls = 0
        self._masks: dict[AttentionMask, Tensor] = {}
        self._plans: dict[AttentionMask, PagedAttention] = {}
        name = f"shardline_{id(self)}"
        AttentionInterface.register(name, self._attend)
        AttentionMaskInterface.register(name, self._mask)
        model.set_attn_implementation(name)
        for module in model.modules():
            if type(module).__name__.endswith("RotaryEmbedding") and _follows_length(module):
                module.forward = partial(self._rotate, module.forward)
        # Llama 4 scales some layers' queries by a token's index in the call. That has to be its position.
        self._tempered: set[Any] = {
            layer
            for layer in model.modules()
            if getattr(layer, "attn_temperature_tuning", False) and not layer.use_rope
        }
        for layer in self._tempered:
            layer.attn_temperature_tuning = False

    @property
    def page_bytes(self) -> int:
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self._layers) // self._pages

    def reset_cache(self, pages: int) -> None:
        self._pages, self._layers = pages, []

    def begin(self, batch: Batch) -> None:
        self._batch, self._calls, self._plans = batch, 0, {}

    def _mask(self, config: PreTrainedConfig, device: torch.device, local_size: int | None = None, **_: Any) -> Tensor:
        """A token that stands for the mask, and that the model hands to the layers which it applies to."""
        chunked = local_size is not None and local_size == getattr(config, "attention_chunk_size", None)
        mask = AttentionMask(chunk=local_size) if chunked else AttentionMask(window=local_size)
        return self._masks.setdefault(mask, torch.zeros(1, 1, 1, 1, device=device))

    def _attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        """Takes [1, heads, tokens, size] and gives [1, tokens, heads, size]."""
        mask = next((mask for mask, token in self._masks.items() if token is attention_mask), None)
        if mask is None:
            raise ValueError(f"{type(module).__name__} makes a mask of its own")
        query, key, value = (heads[0].transpose(0, 1) for heads in (query, key, value))
        if module in self._tempered:
            query = query * _temperatures(module, self._batch).to(query)[:, None, None]
        if self._calls == len(self._layers):
            tokens = self._pages * PAGE_TOKENS
            self._layers.append(
                LayerCache(*(x.new_empty(tokens, *x.shape[1:], dtype=self._dtype) for x in (key, value)))
            )
        cache = self._layers[self._calls]
        self._calls += 1
        if mask not in self._plans:
            self._plans[mask] = PagedAttention(self._batch, 0, mask, query.device)
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        return self._plans[mask].run(query, key, value, cache, scale, softcap, s_aux)[None].to(query.dtype), None

    def _rotate(self, forward: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The module picks its frequencies by the highest position that it is shown. Show it each row's own."""
        parts = []
        for row in self._batch.rows:
            forward(x, position_ids[:, :1] * 0, *args, **kwargs)  # dynamic scaling remembers, until it sees a low one
            highest = position_ids.new_full((1, 1), max(row.rope_length - 1, 0))
            positions = torch.cat([position_ids[:, row.first : row.first + row.size], highest], 1)
            parts.append([table[:, :-1] for table in forward(x, positions, *args, **kwargs)])
        return tuple(torch.cat(tables, 1) for tables in zip(*parts, strict=True))


def _temperatures(layer: Any, batch: Batch) -> Tensor:
    return torch.log1p((torch.tensor(batch.positions) + 1) // layer.floor_scale).mul(layer.attn_scale).add(1)


def _follows_length(rotary: nn.Module) -> bool:
    kinds = getattr(rotary, "rope_type", None)
    return bool({"dynamic", "longrope"} & set(kinds.values() if isinstance(kinds, dict) else [kinds]))
