"""In the place of sampling, for a model that gives a vector for each input."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from shardline.backends.batch import Batch
from shardline.proto import shard_pb2 as pb
from shardline.worker.step_sampling import Collect, RowLogits

_NOT_FINITE = "the model's output is not finite; check its weights, or try a wider --dtype"


class PooledOutputs:
    """A `StepSampling` whose samplers are the sequences' `PooledInput`s."""

    def start(self, start: pb.NewSequence) -> pb.PooledInput:
        return start.pooled

    def finish(self, sampler: pb.PooledInput) -> None:
        pass

    def fill_in(self, batch: Batch, wanted: Sequence[RowLogits]) -> Batch:
        types = [0] * len(batch.tokens) if any(row.sampler.token_types for row in wanted) else []
        for row in wanted:
            if own := row.sampler.token_types:
                end = batch.logit_tokens[row.first] + 1
                types[end - len(own) : end] = own
        return replace(batch, token_types=types, skipped_tokens=[row.sampler.skipped_tokens for row in wanted])

    def launch(self, logits: Tensor, batch: Batch, wanted: Sequence[RowLogits], masks: pb.Masks | None) -> Collect:
        result, vectors = pb.StepResult(), logits.numpy().astype("<f4", copy=False)
        for row, vector, is_finite in zip(wanted, vectors, np.isfinite(vectors).all(1), strict=True):
            if is_finite:
                result.outputs.add(sequence=row.sequence, pooled=vector.tobytes())
            else:
                result.outputs.add(sequence=row.sequence, error=_NOT_FINITE)
        return lambda: result
