"""Runs transformers' own decoder on our paged cache. A step's tokens pass through it as one long sequence."""

import itertools
from array import array
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from shardline.backends.batch import PAGE_TOKENS, Batch, Limits, Row
from shardline.backends.interface import Forward
from shardline.checkpoint.names import unprefixed
from shardline.errors import Problem, describe
from shardline.lora.module import ModuleAdapter
from shardline.lora.patch import Patch, Patchable
from shardline.lora.saved import Targets
from shardline.models.interface import CacheNeeds
from shardline.models.transformers_backend.attention import AttentionHooks
from shardline.models.transformers_backend.loading import TransformersCheckpoint

_PROBE_TOKENS = 12
# The share of the logits' spread by which the two ways of running the probe may differ.
_TOLERANCE = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.3}


def targets(checkpoint: TransformersCheckpoint) -> Targets:
    shapes = {unprefixed(name): shape for name, shape in checkpoint.shapes.items()}
    return Targets(unprefixed, shapes, lambda module: module in checkpoint.transposed, checkpoint.tied)


def estimate_cache(config: PreTrainedConfig, dtype: torch.dtype) -> CacheNeeds:
    """From the usual config names. Only a forward pass shows what a model really stores."""
    text: dict[str, Any] = config.get_text_config().to_dict()

    def setting(name: str, default: int) -> int:
        value = text.get(config.get_text_config().attribute_map.get(name, name))
        return value if isinstance(value, int) and value > 0 else default

    heads = setting("num_attention_heads", 1)
    head_size = setting("head_dim", setting("hidden_size", heads) // heads)
    kv_heads = 1 if text.get("multi_query") else setting("num_key_value_heads", heads)
    values = setting("num_hidden_layers", 1) * 2 * kv_heads * head_size
    return CacheNeeds(PAGE_TOKENS * values * dtype.itemsize, (None,))


class TransformersModel:
    def __init__(self, checkpoint: TransformersCheckpoint, dtype: torch.dtype, device: torch.device) -> None:
        self._model = checkpoint.load(dtype, device).eval().requires_grad_(False)
        self._patchable = Patchable({unprefixed(name): module for name, module in self._model.named_modules()})
        self._vocab_size = checkpoint.vocab_size
        self._device = device
        tokens = [(7 + 13 * index) % self._vocab_size for index in range(_PROBE_TOKENS)]
        try:
            expected = self._logits(tokens, range(len(tokens)), range(len(tokens)))
            self._hooks = AttentionHooks(self._model)
            self._check(tokens, expected, _TOLERANCE[dtype])
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise Problem(
                f"{checkpoint.config.model_type} cannot run on the paged cache ({describe(error)})",
                "Serve a decoder whose tokens meet only through transformers' attention interface",
            ) from error
        # One group: a window is applied, but its old pages are not given back.
        self.cache = CacheNeeds(self._hooks.page_bytes, (None,))

    def compile(self, pages: int, limits: Limits) -> Forward:
        self._hooks.reset_cache(pages)
        return self._forward

    def adapter(self, modules: Mapping[str, ModuleAdapter]) -> Patch:
        return self._patchable.patch(modules)

    def _forward(self, batch: Batch) -> Tensor:
        """A pass for each adapter. Rows that share pages share their adapter, so the order is free."""
        logits = torch.empty(len(batch.logit_tokens), self._vocab_size, device=self._device)
        for patch in dict.fromkeys(row.adapter for row in batch.rows):
            part, places = _part(batch, [row for row in batch.rows if row.adapter is patch])
            self._hooks.begin(part)
            with patch.applied() if patch else nullcontext():
                logits[places] = self._logits(part.tokens, part.positions, part.logit_tokens)
        return logits

    def _logits(self, tokens: Sequence[int], positions: Sequence[int], wanted: Sequence[int]) -> Tensor:
        as_tensor = partial(torch.tensor, dtype=torch.long, device=self._device)
        logits: Tensor = self._model(
            input_ids=as_tensor([tokens]),
            position_ids=as_tensor([positions]),
            use_cache=False,
            logits_to_keep=as_tensor(wanted),
        ).logits[0]
        if len(logits) != len(wanted):  # the class does not know `logits_to_keep`
            logits = logits[as_tensor(wanted)]
        return logits[:, : self._vocab_size].float()

    def _check(self, tokens: list[int], expected: Tensor, tolerance: float) -> None:
        """Runs the probe token by token behind another sequence, to show any state or position that we lose."""
        self._hooks.reset_cache(pages=2)
        own, others = [array("I", [0])], [array("I", [1])]
        found = []
        for position, (token, other) in enumerate(zip(tokens, itertools.cycle(tokens[::-2]))):
            rows = [Row(0, 2, 2 * position, others), Row(2, 1, position, own)]
            found.append(
                self._forward(Batch(rows, [other, other, token], [2 * position, 2 * position + 1, position], [2]))
            )
        errors = (torch.cat(found) - expected).norm(dim=1) / (expected - expected.mean(1, keepdim=True)).norm(dim=1)
        # The median, since rounding may send a token to another expert.
        if (error := float(errors.median())) > tolerance:
            raise ValueError(f"a probe's logits differ from transformers' own by {error:.1%}")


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
