"""Plugs the paged KV cache into a transformers model, in the place of its masks and its attention."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from shardline.backends.batch import PAGE_TOKENS, Batch
from shardline.backends.paged import AttentionMask, LayerCache, PagedAttention
from shardline.models.transformers_backend.page_layout import PageLayout

# Tensors that reach the attention function and that eager attention ignores. Any other would change its result.
_IGNORED = frozenset({"position_ids", "cache_position", "input_ids", "logits_to_keep"})
# Where a config keeps the name of its attention function.
_IMPLEMENTATION = "_attn_implementation_internal"


class _Layer(NamedTuple):
    mask: AttentionMask
    keys: torch.Size  # of one token: [kv heads, size]
    values: torch.Size

    @property
    def width(self) -> int:
        return math.prod(self.keys) + math.prod(self.values)


class AttentionHooks:
    """A layer is known by its place among a pass's attention calls. The first pass only finds the layers."""

    _batch: Batch

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._layers: list[_Layer] = []
        self._caches: list[tuple[int, LayerCache]] = []  # with their groups
        self._calls = 0
        self._masks: dict[AttentionMask, Tensor] = {}
        self._plans: dict[tuple[int, AttentionMask], PagedAttention] = {}
        name = f"shardline_{id(self)}"
        AttentionInterface.register(name, self._attend)
        AttentionMaskInterface.register(name, self._mask)
        configs = (vars(module).get("config") for module in model.modules())
        self._configs = [config for config in configs if isinstance(config, PreTrainedConfig)]
        for config in self._configs:
            setattr(config, _IMPLEMENTATION, name)
        # Llama 4 scales some layers' queries by a token's index in the call. That has to be its position.
        self._tempered: set[Any] = {
            layer
            for layer in model.modules()
            if getattr(layer, "attn_temperature_tuning", False) and not layer.use_rope
        }
        for layer in self._tempered:
            layer.attn_temperature_tuning = False

    def remove(self) -> None:
        self._caches = []
        for config in self._configs:
            setattr(config, _IMPLEMENTATION, "eager")
        for layer in self._tempered:
            layer.attn_temperature_tuning = True

    @property
    def layout(self) -> PageLayout:
        if not self._layers:
            raise ValueError("no layer uses transformers' attention interface")
        # No token sees further back than the length of its chunk.
        return PageLayout.of([(layer.mask.window or layer.mask.chunk, layer.width) for layer in self._layers])

    @property
    def page_bytes(self) -> int:
        return PAGE_TOKENS * self.layout.width * self._dtype.itemsize

    def allocate(self, pages: int) -> None:
        layout, self._caches = self.layout, []
        pool = torch.empty(pages * PAGE_TOKENS, layout.width, dtype=self._dtype, device=self._device)
        for layer, (group, first) in zip(self._layers, layout.places, strict=True):
            keys, values = pool[:, first : first + layer.width].tensor_split([math.prod(layer.keys)], 1)
            self._caches.append((group, LayerCache(keys.unflatten(1, layer.keys), values.unflatten(1, layer.values))))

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
        **others: Any,
    ) -> tuple[Tensor, None]:
        """Takes [1, heads, tokens, size] and gives [1, tokens, heads, size]."""
        mask = next((mask for mask, token in self._masks.items() if token is attention_mask), None)
        if mask is None:
            raise ValueError(f"{type(module).__name__} makes a mask of its own")
        if unknown := {name for name, given in others.items() if isinstance(given, Tensor)} - _IGNORED:
            raise ValueError(f"{type(module).__name__} attends with {min(unknown)}")
        query, key, value = (heads[0].transpose(0, 1) for heads in (query, key, value))
        if not self._caches:
            self._layers.append(_Layer(mask, key.shape[1:], value.shape[1:]))
            return query.new_zeros(1, *query.shape[:2], value.shape[-1]), None
        if module in self._tempered:
            query = query * _temperatures(module, self._batch).to(query)[:, None, None]
        group, cache = self._caches[self._calls]
        self._calls += 1
        if (group, mask) not in self._plans:
            self._plans[group, mask] = PagedAttention(self._batch, group, mask, query.device)
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        result = self._plans[group, mask].run(query, key, value, cache, scale, softcap, s_aux)
        return result[None].to(query.dtype), None


def _temperatures(layer: Any, batch: Batch) -> Tensor:
    return torch.log1p((torch.tensor(batch.positions) + 1) // layer.floor_scale).mul(layer.attn_scale).add(1)
