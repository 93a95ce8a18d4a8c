"""The native decoder on one rank: its share of the model, run on operations that add the other ranks' shares."""

from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any, Generic

import numpy as np
import torch
from torch import Tensor

from shardline.backends.batch import Batch, Limits
from shardline.backends.interface import Backend, Forward, Ops, Value, Weight
from shardline.checkpoint.weights import Weights
from shardline.distributed.group import ProcessGroup
from shardline.distributed.lora import slice_adapter
from shardline.distributed.shard_plan import ShardPlan
from shardline.lora.change import ModuleAdapter
from shardline.models.decoder import Decoder
from shardline.models.spec import ModelSpec


def load_decoder(share: ShardPlan, whole: Weights, backend: Backend[Weight], deterministic: bool) -> Decoder[Weight]:
    if share.rank.count == 1:
        return Decoder(share.spec, whole, backend)
    return _ShardedDecoder(share, whole, backend, deterministic)


class _ShardedDecoder(Decoder[Weight]):
    _foreign: Tensor  # [tokens, 1]: which of the step's tokens another rank embeds. A graph holds its address.

    def __init__(self, share: ShardPlan, whole: Weights, backend: Backend[Weight], deterministic: bool) -> None:
        self._group = ProcessGroup(share.rank, backend.device, deterministic)
        super().__init__(share.spec, share.weights(whole), backend)
        self._share = share
        self._whole = whole
        self._summed = {self._parameters.packed(module) for module, cut in share.cuts.items() if cut.axis == 1}

    def adapter(self, changes: Mapping[str, ModuleAdapter]) -> Any:
        return super().adapter({name: slice_adapter(c, name, self._share, self._whole) for name, c in changes.items()})

    def compile(self, pages: int, limits: Limits) -> Forward:
        self._foreign = torch.zeros(limits.tokens, 1, dtype=torch.bool, device=self._backend.device)
        forward, index, ranges = super().compile(pages, limits), self._share.rank.index, self._share.embedded
        first, length = ranges[index].start, len(ranges[index])

        def step(batch: Batch) -> Tensor:
            tokens = np.array(batch.tokens)
            foreign = tokens // length != index
            self._foreign[: len(tokens), 0] = self._backend.upload(torch.from_numpy(foreign))
            return forward(replace(batch, tokens=np.where(foreign, 0, tokens - first).tolist()))

        return step

    def _forward(self, ops: Ops[Value, Weight]) -> Value:
        whole = self._share.whole
        summing = _Summing(ops, self._summed, self._group, self._foreign, whole)
        return ops.collective(super()._forward(summing), whole.vocab_size, self._join_logits)

    def _join_logits(self, own: Tensor, logits: Tensor) -> None:
        for tokens, part in zip(self._share.predicted, self._group.gather(own), strict=True):
            logits[:, tokens.start : tokens.stop] = part


class _Summing(Generic[Value, Weight]):
    """A back end's operations, but the results of which a rank has only a part are summed over all ranks."""

    def __init__(
        self, ops: Ops[Value, Weight], summed: Set[Weight], group: ProcessGroup, foreign: Tensor, spec: ModelSpec
    ) -> None:
        self._ops = ops
        self._summed = summed
        self._group = group
        self._foreign = foreign
        self._spec = spec

    def __getattr__(self, operation: str) -> Any:
        return getattr(self._ops, operation)

    def linear(self, x: Value, weight: Weight) -> Value:
        product = self._ops.linear(x, weight)
        if weight not in self._summed:
            return product
        return self._ops.collective(product, self._spec.hidden_size, self._group.sum)

    def embed_tokens(self, table: Weight, scale: float) -> Value:
        def sum_owned(rows: Tensor, result: Tensor) -> None:
            self._group.sum(rows.masked_fill(self._foreign[: len(rows)], 0), result)

        width = self._spec.embed_size or self._spec.hidden_size
        return self._ops.collective(self._ops.embed_tokens(table, scale), width, sum_owned)
