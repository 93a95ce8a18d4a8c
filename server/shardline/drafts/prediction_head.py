"""Drafts with a checkpoint's multi-token prediction (MTP) head.

The head is one more decoder layer. At position `p` it reads the model's hidden state at `p` and the token at `p + 1`,
and predicts the token at `p + 2`. For further drafts, its own hidden state stands in for the model's.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from shardline.backends.batch import PAGE_TOKENS, Batch, Limits, Row
from shardline.backends.interface import Backend
from shardline.checkpoint.names import TensorNames, unprefixed
from shardline.checkpoint.storage import Storage
from shardline.checkpoint.weights import EMBED, HEAD, Weights
from shardline.drafts.interface import DraftedForward
from shardline.drafts.pages import DraftPages
from shardline.layers.cache import PagedKV
from shardline.lora.module import ModuleAdapter
from shardline.models.decoder import Decoder
from shardline.models.interface import CacheNeeds
from shardline.models.matching import match_weights
from shardline.models.spec import ModelSpec
from shardline.quantization.stored import StoredTensor

LONGEST_DRAFT = 3
# A page keeps the hidden states of its latest tokens: enough for the next row to follow any part of a draft.
_KEPT_STATES = LONGEST_DRAFT + 1

# Qwen's names, and then DeepSeek's and GLM's.
_MODULES = {
    "pre_fc_norm_embedding": "mtp.embed_norm",
    "pre_fc_norm_hidden": "mtp.hidden_norm",
    "fc": "mtp.project",
    "norm": "norm",
    "enorm": "mtp.embed_norm",
    "hnorm": "mtp.hidden_norm",
    "eh_proj": "mtp.project",
    "shared_head.norm": "norm",
}
# Copies of the model's own, and the further heads of a checkpoint that has several.
_UNUSED = re.compile(r"embed_tokens\.|shared_head\.head\.|layers\.[1-9]")


def find_head(
    spec: ModelSpec, weights: Weights, names: TensorNames, storage: Storage
) -> tuple[ModelSpec, Weights] | None:
    """As a model of one layer, whose embedding and output head are the model's."""
    tensors = [own for tensor in storage.tensors if (own := _as_first_layer(tensor, len(spec.layers)))]
    layers = [layer for layer in spec.layers if isinstance(layer.cache(), PagedKV)]
    if not tensors or not layers:
        return None
    shared = {name: tensor for name, tensor in weights.tensors.items() if name in (EMBED, HEAD)}
    tensors += (replace(tensor, name=names.stored(name)) for name, tensor in shared.items())
    head = structs.replace(
        spec,
        layers=(layers[-1],),
        prediction_layers=0,
        embeds_images=False,
        image_feature_layers=0,
        is_prediction_head=True,
    )
    names = replace(names, outer={**names.outer, **_MODULES})
    head, matched = match_weights(head, names, replace(storage, tensors=tensors), 0)
    return head, Weights({**matched.tensors, **shared})


def _as_first_layer(tensor: StoredTensor, layers: int) -> StoredTensor | None:
    found = re.fullmatch(rf"(mtp\.(?:layers\.0\.)?|layers\.{layers}\.)(.+)", unprefixed(tensor.name))
    if found is None or _UNUSED.match(name := found[2]):
        return None
    return replace(tensor, name=name if name.rpartition(".")[0] in _MODULES else f"layers.0.{name}")


def cache_with_head(target: CacheNeeds, head: CacheNeeds, hidden_size: int, dtype: torch.dtype) -> CacheNeeds:
    both = DraftPages(target, head).both
    return replace(both, page_bytes=both.page_bytes + _KEPT_STATES * hidden_size * dtype.itemsize)


class WithPredictionHead:
    """The head has no adapters and sees no images, but the hidden states that it reads come from both."""

    def __init__(self, target: Decoder[Any], head: Decoder[Any], hidden_size: int, backend: Backend[Any]) -> None:
        self.cache = cache_with_head(target.cache, head.cache, hidden_size, backend.dtype)
        self.limitations = target.limitations
        self._target, self._head, self._backend = target, head, backend
        self._pages = DraftPages(target.cache, head.cache)

    def adapter(self, modules: Mapping[str, ModuleAdapter]) -> Any:
        return self._target.adapter(modules)

    def compile(self, pages: int, limits: Limits) -> DraftedForward:
        target, head = self._target.compile(pages, limits), self._head.compile(pages, limits)
        model_states, inputs, head_states = self._target.hidden_out, self._head.hidden_in, self._head.hidden_out
        kept = inputs.new_empty(pages * _KEPT_STATES, inputs.shape[1], dtype=self._backend.dtype)

        def read_kept(rows: Sequence[Row]) -> None:
            places = self._indices(_place(row, row.position) for row in rows)
            inputs[self._indices(row.first for row in rows)] = kept[places].float()

        def keep(batch: Batch, states: Tensor) -> None:
            rows = (Row(row.first, row.size, row.position, self._pages.tables(row.tables)) for row in batch.rows)
            latest = {_place(row, at): row.first + at - row.position for row in rows for at in _kept_positions(row)}
            kept[self._indices(latest)] = states[self._indices(latest.values())].to(kept.dtype)

        def step(batch: Batch) -> Tensor:
            logits, (shifted, tokens) = target(batch), self._shifted(batch)
            inputs[: len(tokens)] = model_states[self._indices(tokens) - 1]
            firsts = {row.first for row in batch.rows}
            continued = [row for row in shifted.rows if tokens[row.first] in firsts]
            # A row may overwrite the state that it follows. But it may also follow a page that another row fills now.
            read_kept(continued)
            keep(batch, model_states)
            read_kept([row for row in continued if (row.position + 1) % PAGE_TOKENS == 0])
            if tokens:
                head(shifted)
            return logits

        def draft(batch: Batch) -> Tensor:
            shifted, _ = self._shifted(batch)
            read_kept(shifted.rows)
            logits = head(replace(shifted, logit_tokens=batch.logit_tokens))
            keep(batch, head_states)
            return logits

        return DraftedForward(step, draft)

    def _shifted(self, batch: Batch) -> tuple[Batch, list[int]]:
        """Each token one position earlier, which leaves out a sequence's first; and their indices in `batch`."""
        rows: list[Row] = []
        kept: list[int] = []
        for row in batch.rows:
            if own := range(row.first + (row.position == 0), row.first + row.size):
                rows.append(Row(len(kept), len(own), max(row.position - 1, 0), self._pages.tables(row.tables)))
                kept += own
        tokens, positions = [batch.tokens[at] for at in kept], [batch.positions[at] - 1 for at in kept]
        given = None if batch.device_tokens is None else batch.device_tokens[self._indices(kept)]
        return Batch(rows, tokens, positions, (), device_tokens=given, may_replay=batch.may_replay), kept

    def _indices(self, values: Iterable[int]) -> Tensor:
        return self._backend.upload(torch.from_numpy(np.fromiter(values, np.int64)))


def _kept_positions(row: Row) -> Iterator[int]:
    """The row's last few in each page that it writes to."""
    end = row.position + row.size
    for page_start in range(row.position - row.position % PAGE_TOKENS, end, PAGE_TOKENS):
        stop = min(page_start + PAGE_TOKENS, end)
        yield from range(max(stop - _KEPT_STATES, page_start, row.position), stop)


def _place(row: Row, position: int) -> int:
    """Of that position's hidden state, among those that are kept."""
    return row.tables[0][position // PAGE_TOKENS] * _KEPT_STATES + position % _KEPT_STATES
