"""An embedding model or a classifier that transformers' own code runs, on one whole input at a time."""

import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_FOR_TEXT_ENCODING_MAPPING,
    MODEL_MAPPING,
    PreTrainedModel,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from shardline.backends.batch import Batch, Limits
from shardline.backends.interface import EagerBackend, Forward
from shardline.checkpoint.config import Config
from shardline.checkpoint.names import unprefixed
from shardline.checkpoint.pooler import Pooler
from shardline.errors import Problem, describe
from shardline.lora.module import ModuleAdapter
from shardline.lora.patch import Patch, Patchable
from shardline.models.interface import CacheNeeds
from shardline.models.transformers_backend.loading import TransformersCheckpoint

LIMITATIONS = ("attention runs in plain torch", "it cannot be split over shards", "inputs run one at a time")
NO_CACHE = CacheNeeds(0, ())


def encoder_class(config: Config, pooler: Pooler | None) -> type[PreTrainedModel]:
    """Without a `pooler`, the class that has a classifier of its own."""
    name, mapping = "AutoModel", MODEL_FOR_TEXT_ENCODING_MAPPING if config.whole.is_encoder_decoder else MODEL_MAPPING
    if pooler is None:
        name, mapping = "AutoModelForSequenceClassification", MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    elif pooler.reads_logits:
        name, mapping = "AutoModelForCausalLM", MODEL_FOR_CAUSAL_LM_MAPPING
    found: Any = mapping.get(type(config.whole), None)
    if config.remote_code and (reference := config.whole.auto_map.get(name)):
        try:
            found = get_class_from_dynamic_module(reference, config.folder)
        except Exception as error:
            raise Problem(
                f"The code of {config.name} does not load: {describe(error)}", "Install what it needs"
            ) from error
    if not isinstance(found, type) or not issubclass(found, PreTrainedModel):
        raise Problem(f"transformers has no {name} for {config.model_type}", "Check architectures in config.json")
    return found


class TransformersEncoder:
    """Gives what `PoolingModel` takes. A classifier's logits count as those of an input's last token."""

    cache = NO_CACHE
    limitations: tuple[str, ...] = LIMITATIONS

    def __init__(self, checkpoint: TransformersCheckpoint, backend: EagerBackend[Any], pooler: Pooler) -> None:
        self._model = checkpoint.load(backend).eval().requires_grad_(False)
        self._patchable = Patchable({unprefixed(name): module for name, module in self._model.named_modules()})
        self._device = backend.device
        self._reads_one_token = pooler.reads_one_token
        self._arguments = inspect.signature(self._model.forward).parameters.keys()

    def compile(self, pages: int, limits: Limits) -> Forward:
        return self._forward

    def adapter(self, modules: Mapping[str, ModuleAdapter]) -> Patch:
        return self._patchable.patch(modules)

    def _forward(self, batch: Batch) -> Tensor:
        results = []
        for index, row in enumerate(batch.rows):
            own = slice(row.first, row.first + row.size)
            ids = torch.tensor([batch.tokens[own]], device=self._device)
            given = {"attention_mask": torch.ones_like(ids), "use_cache": False, "logits_to_keep": 1}
            if any(types := batch.token_types[own]):
                given["token_type_ids"] = torch.tensor([types], device=self._device)
            inputs = {name: value for name, value in given.items() if name in self._arguments}
            with row.adapter.applied() if row.adapter else nullcontext():
                outputs = self._model(input_ids=ids, return_dict=True, **inputs)[0]
            outputs = outputs.reshape(-1, outputs.shape[-1])
            if self._reads_one_token and index < len(batch.logit_tokens):
                outputs = outputs[[min(batch.logit_tokens[index] - row.first, len(outputs) - 1)]]
            results.append(outputs)
        return torch.cat(results)
