"""Gives a transformers model's language model what its own forward pass would have, had it been given the pixels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from shardline.backends.batch import Batch
from shardline.checkpoint.config import named_feature_layers
from shardline.models.transformers_backend.classes import language_model


@contextmanager
def with_images(model: PreTrainedModel, batch: Batch) -> Iterator[None]:
    """The model must be called with each of the batch's tokens once, in order, in any number of passes."""
    if not any(row.multimodal for row in batch.rows):
        yield
        return
    with language_model(model).register_forward_pre_hook(
        _Hook(batch, named_feature_layers(model.config)), with_kwargs=True
    ):
        yield


class _Hook:
    def __init__(self, batch: Batch, feature_layers: list[int]) -> None:
        self._feature_layers = feature_layers
        rows = [(row, row.multimodal) for row in batch.rows if row.multimodal]
        self._embeddings = [(row.first + token, values) for row, own in rows for token, values in own.embeddings]
        self._positions = None  # [tokens, axes]
        for row, own in rows:
            if own.rope_positions is not None:
                if self._positions is None:
                    self._positions = np.array(batch.positions, np.float32)[:, None].repeat(
                        own.rope_positions.shape[1], 1
                    )
                self._positions[row.first : row.first + row.size] = own.rope_positions
        self._done = 0

    def __call__(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if (x := kwargs.get("inputs_embeds")) is None:
            embed: Any = module.get_input_embeddings
            x = embed()(kwargs.pop("input_ids"))
        start, end, hidden = self._done, self._done + x.shape[1], x.shape[2]
        self._done = end
        if self._positions is not None:
            positions = torch.from_numpy(self._positions[start:end].T[:, None].copy()).to(x.device)
            kwargs["position_ids"] = positions if positions.frac().any() else positions.long()
        filled = torch.zeros(x.shape[:2], dtype=torch.bool, device=x.device)
        parts: list[Tensor] = []
        for first, values in self._embeddings:
            if first < end and start < first + len(values):
                parts.append(values[max(start - first, 0) : end - first])
                filled[0, max(first - start, 0) :][: len(parts[-1])] = True
        if parts:
            embeddings, *deeper = torch.cat(parts).to(x).split(hidden, 1)
            x = x.masked_scatter(filled[..., None], embeddings)
            if self._feature_layers:
                by_layer = dict(zip(self._feature_layers, deeper, strict=True))
                kwargs |= {"vision_mask": filled[..., None], "deepstack_features": by_layer}
            elif deeper:
                kwargs |= {"visual_pos_masks": filled, "deepstack_visual_embeds": deeper}
        return args, kwargs | {"inputs_embeds": x}
