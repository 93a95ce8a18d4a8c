"""Runs the router's steps. What it keeps of a sequence, the router can send again."""

import math
import time
from array import array
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shardline.ops.batch import Batch, Row
from shardline.ops.interface import Backend, Forward
from shardline.proto import shard_pb2 as pb
from shardline.residents import Residents
from shardline.sampling import Sampler, likeliest
from shardline.vision.placement import Placement


@dataclass
class _Sequence:
    id: int
    sampler: Sampler
    rope_length: int
    tables: list["array[int]"]
    adapter: Any
    placement: Placement | None
    last_token: int = 0


class Runner:
    def __init__(self, forward: Forward, backend: Backend[Any], groups: int, residents: Residents) -> None:
        self._forward = forward
        self._backend = backend
        self._groups = groups
        self._residents = residents
        self._sequences: dict[int, _Sequence] = {}

    def warm_up(self) -> None:
        """One step through everything, on pages that hold nothing yet."""
        pages = [pb.Pages(ids=[group]) for group in range(self._groups)]
        self.run(pb.Step(rows=[pb.Row(start=pb.Start(), tokens=[0], pages=pages, sample=True)]))
        self._sequences.clear()

    def run(self, step: pb.Step) -> pb.StepResult:
        for finished in step.finished:
            del self._sequences[finished]
        for dropped in step.dropped:
            self._residents.drop(dropped)
        result = pb.StepResult()
        if not step.rows:
            return result
        started = time.perf_counter()
        batch, sampled = self._batch(step)
        logits = self._forward(batch)
        forwarded = time.perf_counter()
        if sampled:
            self._sample(logits, sampled, [batch.positions[token] + 1 for token in batch.logit_tokens], result)
        result.forward_seconds, result.sample_seconds = forwarded - started, time.perf_counter() - forwarded
        return result

    def _batch(self, step: pb.Step) -> tuple[Batch, list[_Sequence]]:
        rows, logit_tokens, sampled = [], [], []
        tokens: list[int] = []
        positions: list[int] = []
        for row in step.rows:
            if row.HasField("start"):
                self._sequences[row.sequence] = self._start(row.sequence, row.start)
            sequence = self._sequences[row.sequence]
            for group, pages in enumerate(row.pages):
                sequence.tables[group].extend(pages.ids)
            new, position = row.tokens or (sequence.last_token,), row.position
            sight = sequence.placement.sight(position, len(new)) if sequence.placement else None
            rows.append(
                Row(len(tokens), len(new), position, sequence.tables, sequence.rope_length, sequence.adapter, sight)
            )
            tokens += new
            positions += range(position, position + len(new))
            if row.sample:
                logit_tokens.append(len(tokens) - 1)
                sampled.append(sequence)
        return Batch(rows, tokens, positions, logit_tokens), sampled

    def _start(self, id_: int, start: pb.Start) -> _Sequence:
        tables = [array("I") for _ in range(self._groups)]
        adapter, placement = self._residents.adapter_of(start), self._residents.placement_of(start)
        return _Sequence(id_, Sampler(start), start.rope_length, tables, adapter, placement)

    def _sample(self, logits: Tensor, sequences: list[_Sequence], positions: list[int], result: pb.StepResult) -> None:
        draws = []
        for index, (sequence, position) in enumerate(zip(sequences, positions, strict=True)):
            if sequence.sampler.penalized:
                sequence.sampler.penalize(logits[index])
            draws.append(sequence.sampler.draw(position))
        tokens, logprobs = self._backend.sample(logits, draws)
        for index, (sequence, token, logprob) in enumerate(zip(sequences, tokens, logprobs, strict=True)):
            sequence.last_token = token
            sequence.sampler.accept(token)
            output = result.outputs.add(sequence=sequence.id)
            if not math.isfinite(logprob):
                output.error = "the model's logits are not finite; check its weights, or try a wider --dtype"
            elif count := sequence.sampler.top_n:
                output.tokens.add(id=token, logprob=logprob, top=likeliest(logits[index], count, token, logprob))
            else:
                output.tokens.add(id=token, logprob=logprob)
