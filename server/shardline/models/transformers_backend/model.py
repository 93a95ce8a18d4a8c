"""A decoder that transformers' own code runs: on the paged KV cache if it can, and else on its own cache."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from shardline.backends.batch import PAGE_TOKENS, Batch, Limits, Row
from shardline.backends.interface import EagerBackend, Forward
from shardline.checkpoint.names import unprefixed
from shardline.lora.module import ModuleAdapter
from shardline.lora.patch import Patch, Patchable
from shardline.lora.saved import Targets
from shardline.models.interface import CacheNeeds
from shardline.models.transformers_backend.call import ModelCall
from shardline.models.transformers_backend.images import with_images
from shardline.models.transformers_backend.loading import TransformersCheckpoint
from shardline.models.transformers_backend.paged import PLAIN_LAYERS, may_be_paged
from shardline.models.transformers_backend.probe import choose_runner
from shardline.models.transformers_backend.stateful import ONE_AT_A_TIME, StatefulRunner, Stride

_LIMITATIONS = (
    "attention runs in plain torch",
    "it cannot be split over shards",
    "an answer's last bits can depend on other requests",
)
# A recurrent layer's state is mostly so many float32 values for each of the hidden size.
_USUAL_STATE_SIZE = 128


def targets(checkpoint: TransformersCheckpoint) -> Targets:
    shapes = {unprefixed(name): shape for name, shape in checkpoint.shapes.items()}
    transposed = checkpoint.transposed.__contains__
    return Targets(unprefixed, shapes, transposed, checkpoint.tied, vocabulary=checkpoint.vocabulary)


def expected_limitations(checkpoint: TransformersCheckpoint) -> tuple[str, ...]:
    return _LIMITATIONS + (() if may_be_paged(checkpoint.model_class, checkpoint.config) else (ONE_AT_A_TIME,))


def estimate_cache(checkpoint: TransformersCheckpoint, dtype: torch.dtype) -> CacheNeeds:
    """From the usual config names. Only a forward pass shows what a model really stores."""
    config = checkpoint.config.get_text_config()
    text: dict[str, Any] = config.to_dict()

    def setting(name: str, default: int) -> int:
        value = text.get(config.attribute_map.get(name, name))
        return value if isinstance(value, int) and value > 0 else default

    heads = setting("num_attention_heads", 1)
    head_size = setting("head_dim", setting("hidden_size", heads) // heads)
    kv_heads = 1 if text.get("multi_query") else setting("num_key_value_heads", heads)
    kinds = getattr(config, "layer_types", None) or [min(PLAIN_LAYERS)] * setting("num_hidden_layers", 1)
    recurrent = kinds.count("linear_attention")
    token_bytes = (len(kinds) - recurrent) * 2 * kv_heads * head_size * dtype.itemsize
    if may_be_paged(checkpoint.model_class, checkpoint.config):
        return CacheNeeds(PAGE_TOKENS * token_bytes, (None,))
    state_bytes = PAGE_TOKENS * token_bytes + recurrent * checkpoint.hidden_size * _USUAL_STATE_SIZE * 4
    return CacheNeeds(0, (), state_bytes, token_bytes)


class TransformersModel:
    def __init__(self, checkpoint: TransformersCheckpoint, backend: EagerBackend[Any], spare_tokens: int = 0) -> None:
        model = checkpoint.load(backend).eval().requires_grad_(False)
        self._patchable = Patchable({unprefixed(name): module for name, module in model.named_modules()})
        self._model = model
        self._backend = backend
        self._width = checkpoint.vocab_size + spare_tokens
        self._runner = choose_runner(
            ModelCall(model, checkpoint.vocab_size, backend.device, spare_tokens), backend.dtype
        )
        self.cache = self._runner.cache
        self.limitations = _LIMITATIONS + self._runner.limitations

    def compile(self, pages: int, limits: Limits) -> Forward:
        self._runner.allocate(pages)
        return self._forward

    def adapter(self, modules: Mapping[str, ModuleAdapter]) -> Patch:
        return self._patchable.patch(modules)

    def image_refusal(self, bidirectional: bool) -> str | None:
        """Why it can take no images, given whether their tokens attend to each other."""
        if Stride.RECOMPUTE.value in self.limitations:
            return Stride.RECOMPUTE.value
        if bidirectional and isinstance(self._runner, StatefulRunner):
            return "an image's tokens can see each other only on the paged KV cache, on which it does not run"
        return None

    def _forward(self, batch: Batch) -> Tensor:
        """A pass for each adapter. Rows that share pages share their adapter, so the order is free."""
        if isinstance(self._runner, StatefulRunner):
            self._runner.drop(batch.freed_states)
        logits = self._backend.empty_logits(len(batch.logit_tokens), self._width)
        for patch in dict.fromkeys(row.adapter for row in batch.rows):
            part, places = _part(batch, [row for row in batch.rows if row.adapter is patch])
            with patch.applied() if patch else nullcontext(), with_images(self._model, part):
                logits[places] = self._runner.forward(part)
        return logits


def _part(batch: Batch, rows: Sequence[Row]) -> tuple[Batch, list[int]]:
    """Those rows as a batch, and where their logits belong among the whole one's."""
    kept = {old: new for new, old in enumerate(i for row in rows for i in range(row.first, row.first + row.size))}
    places = [place for place, token in enumerate(batch.logit_tokens) if token in kept]
    part = Batch(
        rows=[row._replace(first=kept[row.first]) for row in rows],
        tokens=[batch.tokens[index] for index in kept],
        positions=[batch.positions[index] for index in kept],
        logit_tokens=[kept[batch.logit_tokens[place]] for place in places],
    )
    return part, places
