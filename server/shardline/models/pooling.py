"""A model that gives one vector for each input: a transformer, then the pooling of its tokens, then a head.

Pooling and the head run on the host, in float32 and on one input at a time, so no input changes another's bits.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline.backends.batch import Batch, Limits
from shardline.backends.interface import Forward
from shardline.backends.reference import ACTIVATIONS
from shardline.checkpoint.pooler import HeadLayer, LayerNorm, Linear, LogitScore, Mode, Normalize, Pooler, Truncate
from shardline.lora.module import ModuleAdapter
from shardline.models.interface import Model
from shardline.quantization.stored import StoredTensor

Floats = NDArray[np.float32]
_HeadWeights = Mapping[str, Floats]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"tanh": torch.tanh, **ACTIVATIONS}  # type: ignore[dict-item]


@dataclass(frozen=True)
class _Adapter:
    transformer: Any
    head: _HeadWeights


class PoolingModel:
    """Its steps give a vector where another model's give logits: for each row that ends with a logit token.

    The `transformer` gives the outputs of its logit tokens if the pooler reads one token, and else those of all.
    """

    def __init__(self, transformer: Model, pooler: Pooler, tensors: Mapping[str, StoredTensor]) -> None:
        self.cache, self.limitations = transformer.cache, transformer.limitations
        self._transformer = transformer
        self._pooler = pooler
        self._head = {name: _floats(tensor.read()) for name, tensor in tensors.items()}

    def compile(self, pages: int, limits: Limits) -> Forward:
        return partial(self._forward, self._transformer.compile(pages, limits))

    def adapter(self, modules: Mapping[str, ModuleAdapter]) -> _Adapter:
        head, others = dict(self._head), {}
        for module, adapter in modules.items():
            if f"{module}.weight" not in head:
                others[module] = adapter
                continue
            merged = adapter.merged(partial(self._parameter, module))
            names = (f"{module}.weight", f"{module}.bias")
            head |= {name: _floats(values) for name, values in zip(names, merged, strict=True) if values is not None}
        return _Adapter(self._transformer.adapter(others) if others else None, head)

    def _parameter(self, module: str, parameter: str) -> Tensor | None:
        values = self._head.get(f"{module}.{parameter}")
        return None if values is None else torch.from_numpy(values)

    def _forward(self, transformer: Forward, batch: Batch) -> Tensor:
        pooler, last_tokens = self._pooler, set(batch.logit_tokens)
        ending = [row for row in batch.rows if row.first + row.size - 1 in last_tokens]
        skipped = batch.skipped_tokens or [0] * len(ending)
        spans = [slice(row.first + skip, row.first + row.size) for row, skip in zip(ending, skipped, strict=True)]
        wanted = [span.start if pooler.modes == ("cls",) else span.stop - 1 for span in spans if pooler.reads_one_token]
        rows = [row._replace(adapter=row.adapter.transformer) if row.adapter else row for row in batch.rows]
        outputs = transformer(replace(batch, rows=rows, logit_tokens=wanted)).float().cpu().numpy()
        vectors = []
        with np.errstate(all="ignore"):  # the caller refuses what is not finite
            for index, (row, span) in enumerate(zip(ending, spans, strict=True)):
                if pooler.reads_one_token:
                    vector = outputs[index]
                else:
                    vector = np.concatenate([_pool(mode, outputs[span], skipped[index]) for mode in pooler.modes])
                for layer in pooler.head:
                    vector = _apply(layer, vector, row.adapter.head if row.adapter else self._head)
                vectors.append(vector)
        return torch.from_numpy(np.stack(vectors)) if vectors else torch.empty(0, 0)


def _pool(mode: Mode, tokens: Floats, first_position: int) -> Any:
    match mode:
        case "cls":
            return tokens[0]
        case "lasttoken":
            return tokens[-1]
        case "max":
            return tokens.max(0)
        case "mean":
            return tokens.sum(0) / np.float32(len(tokens))
        case "mean_sqrt_len_tokens":
            return tokens.sum(0) / np.sqrt(np.float32(len(tokens)))
        case "weightedmean":
            weights = np.arange(1, len(tokens) + 1, dtype=np.float32) + np.float32(first_position)
            return (tokens * weights[:, None]).sum(0) / weights.sum()


def _apply(layer: HeadLayer, x: Floats, weights: _HeadWeights) -> Any:
    match layer:
        case Linear(module):
            # Not `@`: a BLAS may sum in an order that depends on an array's address.
            result = np.einsum("oi,i->o", weights[f"{module}.weight"], x.copy()) + weights.get(f"{module}.bias", 0)
            result = _ACTIVATIONS[layer.activation](torch.from_numpy(result)).numpy()
            return result + x if layer.residual else result
        case LayerNorm(module):
            centered = x - x.mean()
            normed = centered / np.sqrt(np.square(centered).mean() + np.float32(layer.eps))
            return normed * weights[f"{module}.weight"] + weights.get(f"{module}.bias", 0)
        case Normalize():
            return x / np.maximum(np.sqrt(np.square(x).sum()), np.float32(1e-12))
        case Truncate(size):
            return x[:size]
        case LogitScore(true_token, false_token):
            return x[[true_token]] if false_token is None else x[[true_token]] - x[false_token]


def _floats(values: Tensor) -> Floats:
    return np.array(values.float().numpy(), order="C")
