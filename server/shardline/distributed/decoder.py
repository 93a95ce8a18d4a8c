"""The native decoder on one rank: its share of the model, and the collectives that join the ranks' results."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardline.backends.batch import Batch, Limits
from shardline.backends.interface import Backend, Forward, Ops, Value, Weight
from shardline.checkpoint.weights import Weights
from shardline.distributed.group import ProcessGroup
from shardline.distributed.lora import slice_adapter
from shardline.distributed.shard_plan import ShardPlan
from shardline.lora.module import ModuleAdapter
from shardline.models.decoder import Decoder, with_spare_tokens
from shardline.models.interface import Model


def load_decoder(
    plan: ShardPlan,
    whole: Weights,
    backend: Backend[Weight],
    deterministic: bool,
    spare_tokens: int = 0,
    target: Model | None = None,
) -> Decoder[Weight]:
    """A draft model names its `target`, whose connection to the other ranks it uses."""
    if spare_tokens:
        spec, whole = with_spare_tokens(plan.whole, whole, spare_tokens)
        plan = ShardPlan(spec, plan.rank)
    tied_to = target if plan.spec.is_prediction_head and isinstance(target, Decoder) else None
    if plan.rank.count == 1:
        return Decoder(plan.spec, whole, backend, tied_to)
    if isinstance(target, _ShardedDecoder):
        return _ShardedDecoder(plan, whole, backend, target.group, tied_to)
    group = ProcessGroup(plan.rank, backend.device, deterministic, backend.cpu_level is not None)
    return _ShardedDecoder(plan, whole, backend, group, tied_to)


class _ShardedDecoder(Decoder[Weight]):
    _elsewhere: Tensor  # [tokens, 1]: which of the step's tokens another rank embeds. A graph holds its address.

    def __init__(
        self,
        plan: ShardPlan,
        whole: Weights,
        backend: Backend[Weight],
        group: ProcessGroup,
        tied_to: Decoder[Weight] | None,
    ) -> None:
        self.group = group
        super().__init__(plan.spec, plan.weights(whole), backend, tied_to)
        self._plan = plan
        self._whole = whole

    def adapter(self, modules: Mapping[str, ModuleAdapter]) -> Any:
        sliced = {name: slice_adapter(adapter, name, self._plan, self._whole) for name, adapter in modules.items()}
        return super().adapter(sliced)

    def _compile(self, pages: int, limits: Limits) -> Forward:
        self._elsewhere = torch.zeros(limits.tokens, 1, dtype=torch.bool, device=self._backend.device)
        forward, index, ranges = super()._compile(pages, limits), self._plan.rank.index, self._plan.embedded
        first, length = ranges[index].start, len(ranges[index])

        def step(batch: Batch) -> Tensor:
            if (given := batch.device_tokens) is not None:
                torch.ne(given // length, index, out=(others := self._elsewhere[: len(given), 0]))
                return forward(replace(batch, device_tokens=(given - first).masked_fill_(others, 0)))
            tokens = np.array(batch.tokens)
            elsewhere = tokens // length != index
            self._elsewhere[: len(tokens), 0] = self._backend.upload(torch.from_numpy(elsewhere))
            return forward(replace(batch, tokens=np.where(elsewhere, 0, tokens - first).tolist()))

        return step

    def _forward(self, ops: Ops[Value, Weight]) -> Value:
        result = super()._forward(ops)
        return (
            ops.collective(result, self._plan.whole.vocab_size, self._gather_logits) if self._spec.has_head else result
        )

    def _embed_tokens(self, ops: Ops[Value, Weight], table: Weight, scale: float, width: int) -> Value:
        def sum_owned(rows: Tensor, result: Tensor) -> None:
            self.group.all_reduce(rows.masked_fill(self._elsewhere[: len(rows)], 0), result)

        return ops.collective(super()._embed_tokens(ops, table, scale, width), width, sum_owned)

    def _all_reduce(self, ops: Ops[Value, Weight], x: Value, width: int) -> Value:
        return ops.collective(x, width, self.group.all_reduce)

    def _all_gather(self, ops: Ops[Value, Weight], x: Value, width: int) -> Value:
        def side_by_side(own: Tensor, result: Tensor) -> None:
            result.copy_(self.group.all_gather(own).transpose(0, 1).flatten(1))

        return ops.collective(x, width * self._plan.rank.count, side_by_side)

    def _gather_logits(self, own: Tensor, logits: Tensor) -> None:
        for tokens, part in zip(self._plan.predicted, self.group.all_gather(own), strict=True):
            logits[:, tokens.start : tokens.stop] = part
