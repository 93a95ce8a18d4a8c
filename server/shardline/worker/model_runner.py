"""Runs the router's steps. What it keeps of a sequence, the router can send again."""

import math
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardline.backends.batch import Batch, Row, RowState, StateSave
from shardline.backends.interface import Backend, Draw, Forward
from shardline.multimodal.placement import Placement
from shardline.proto import shard_pb2 as pb
from shardline.worker.assets import Assets
from shardline.worker.sampling import GREEDY, GrammarMasks, Sampler, top_logprobs


@dataclass
class _Sequence:
    id: int
    sampler: Sampler
    rope_length: int
    tables: list["array[int]"]
    adapter: Any
    placement: Placement | None
    last_token: int = 0


class _RowLogits(NamedTuple):
    """A row's part of the step's logits: first those that score its prompt, then those that it samples from."""

    sequence: _Sequence
    scored: Sequence[int]
    scoring: range
    draft: Sequence[int]
    sampling: range


_NO_STATE = RowState()


def _row_state(row: pb.Row) -> RowState:
    if not row.state_saves:  # the router has every row of a model with states save one
        return _NO_STATE
    source = row.state_source if row.HasField("state_source") else None
    return RowState(source, [StateSave(save.tokens, save.slot) for save in row.state_saves])


class ModelRunner:
    def __init__(self, forward: Forward, backend: Backend[Any], groups: int, assets: Assets) -> None:
        self._forward = forward
        self._backend = backend
        self._groups = groups
        self._assets = assets
        self._grammar_masks = GrammarMasks(backend.upload)
        self._sequences: dict[int, _Sequence] = {}

    def warm_up(self) -> None:
        """One step through everything, on pages that hold nothing yet."""
        pages = [pb.PageIds(ids=[group]) for group in range(self._groups)]
        self.run(pb.Step(rows=[pb.Row(new_sequence=pb.NewSequence(), tokens=[0], pages=pages, sample=True)]))
        self._sequences.clear()

    def run(self, step: pb.Step, receive_masks: Callable[[], pb.Masks] = pb.Masks) -> pb.StepResult:
        for finished in step.finished:
            del self._sequences[finished]
        for asset in step.evicted_assets:
            self._assets.drop(asset)
        result = pb.StepResult()
        if not step.rows:
            return result
        started = time.perf_counter()
        batch, wanted = self._batch(step)
        logits = self._forward(batch)
        forwarded = time.perf_counter()
        if wanted:
            # Sampling overwrites the logits.
            raw = {
                index: logits[index].float().log_softmax(-1)
                for row in wanted
                if row.sequence.sampler.raw_logprobs
                for index in row.sampling
            }
            draws = self._prepare(logits, batch, wanted, receive_masks() if step.awaits_masks else None)
            tokens, logprobs = self._backend.sample(logits, draws)
            for row in wanted:
                self._report(row, logits, raw, tokens, logprobs, result.outputs.add(sequence=row.sequence.id))
        result.forward_seconds, result.sample_seconds = forwarded - started, time.perf_counter() - forwarded
        return result

    def _batch(self, step: pb.Step) -> tuple[Batch, list[_RowLogits]]:
        rows, wanted = [], []
        tokens: list[int] = []
        positions: list[int] = []
        logit_tokens: list[int] = []
        for row in step.rows:
            if row.HasField("new_sequence"):
                self._sequences[row.sequence] = self._start(row.sequence, row.new_sequence)
            sequence = self._sequences[row.sequence]
            for group, pages in enumerate(row.pages):
                sequence.tables[group].extend(pages.ids)
            draft, scored, first, position = row.draft[:], row.prompt_logprob_ids[:], len(tokens), row.position
            tokens += (row.tokens[:] or [sequence.last_token]) + draft
            size, sampled = len(tokens) - first, row.sample + len(draft)
            multimodal = sequence.placement.inputs_for(position, size) if sequence.placement else None
            tables, state = sequence.tables, _row_state(row)
            rows.append(Row(first, size, position, tables, sequence.rope_length, sequence.adapter, multimodal, state))
            positions += range(position, position + size)
            if scored or sampled:
                scoring = range(len(logit_tokens), len(logit_tokens) + len(scored))
                wanted.append(_RowLogits(sequence, scored, scoring, draft, range(scoring.stop, scoring.stop + sampled)))
                logit_tokens += (*range(first, first + len(scored)), *range(len(tokens) - sampled, len(tokens)))
        return Batch(rows, tokens, positions, logit_tokens, step.freed_states), wanted

    def _start(self, id_: int, start: pb.NewSequence) -> _Sequence:
        tables = [array("I") for _ in range(self._groups)]
        adapter, placement = self._assets.adapter_of(start), self._assets.placement_of(start)
        return _Sequence(id_, Sampler(start, self._backend.upload), start.rope_length, tables, adapter, placement)

    def _prepare(self, logits: Tensor, batch: Batch, wanted: list[_RowLogits], masks: pb.Masks | None) -> list[Draw]:
        """Does to the logits what comes before the temperature. A greedy draw leaves a scoring token's as they are."""
        draws = []
        for sequence, scored, _, draft, sampling in wanted:
            draws += [GREEDY] * len(scored)
            sampler = sequence.sampler
            allowed = masks.sequences[sequence.id].allowed if masks and sequence.id in masks.sequences else ()
            for ahead, index in enumerate(sampling):
                token = batch.logit_tokens[index]
                position = batch.positions[token] + 1
                if sampler.has_processors:
                    sampler.process(logits[index], position, batch.tokens[token], draft[:ahead])
                if ahead < len(allowed):
                    self._grammar_masks.apply(logits[index], allowed[ahead])
                if sampler.min_p:
                    sampler.apply_min_p(logits[index])
                draws.append(sampler.draw(position))
        return draws

    def _report(
        self,
        row: _RowLogits,
        logits: Tensor,
        raw: dict[int, Tensor],
        tokens: list[int],
        logprobs: list[float],
        out: pb.Output,
    ) -> None:
        sequence, count = row.sequence, row.sequence.sampler.top_n

        def top(index: int) -> list[pb.TopToken]:
            return top_logprobs(raw.get(index, logits[index]), count, tokens[index], logprobs[index]) if count else []

        if row.scored:
            own, width = slice(row.scoring.start, row.scoring.stop), logits.shape[1]
            ids = self._backend.upload(torch.tensor([row.scored, tokens[own]]).T.clamp(max=width - 1))
            scores = logits[own].gather(1, ids)
            values = (scores[:, 0] - scores[:, 1] + self._backend.upload(torch.tensor(logprobs[own]))).tolist()
            for index, token, value in zip(row.scoring, row.scored, values, strict=True):
                out.prompt_logprobs.add(id=token, logprob=value if token < width else math.nan, top=top(index))
        for index, drafted in zip(row.sampling, (*row.draft, None), strict=False):
            if not math.isfinite(logprobs[index]):
                out.error = "the model's logits are not finite; check its weights, or try a wider --dtype"
                return
            if index in raw:
                logprobs[index] = raw[index][tokens[index]].item()
            sequence.last_token = tokens[index]
            sequence.sampler.accept(tokens[index])
            out.tokens.add(id=tokens[index], logprob=logprobs[index], top=top(index))
            if tokens[index] != drafted:
                return
