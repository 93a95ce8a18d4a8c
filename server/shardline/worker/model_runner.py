"""Runs the router's steps. What it keeps of a sequence, the router can send again."""

import math
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any

from torch import Tensor

from shardline.backends.batch import Batch, Limits, Row, RowState, StateSave
from shardline.backends.interface import Backend, Forward
from shardline.drafts.interface import DraftedForward
from shardline.multimodal.placement import Placement
from shardline.proto import shard_pb2 as pb
from shardline.worker.assets import Assets
from shardline.worker.device_sampling import DeviceSampling
from shardline.worker.drafter import Drafter, Drafting, set_draft
from shardline.worker.pooled_outputs import PooledOutputs
from shardline.worker.step_sampling import Collect, HostSampling, RowLogits, StepSampling


@dataclass
class _Sequence:
    sampler: Any  # as the step's sampling started it
    rope_length: int
    tables: list["array[int]"]
    adapter: Any
    placement: Placement | None
    vocab_size: int
    drafting: Drafting | None


_NO_STATE = RowState()
_SEQUENCE, _POSITION, _SAMPLE = (pb.Row.DESCRIPTOR.fields_by_name[name] for name in ("sequence", "position", "sample"))


def _row_state(row: pb.Row) -> RowState:
    if not row.state_saves:  # the router has every row of a model with states save one
        return _NO_STATE
    source = row.state_source if row.HasField("state_source") else None
    return RowState(source, [StateSave(save.tokens, save.slot) for save in row.state_saves])


def _hide_spare_tokens(logits: Tensor, wanted: list[RowLogits]) -> None:
    for size, rows in groupby(wanted, attrgetter("vocab_size")):
        if size < logits.shape[1]:
            run = list(rows)
            logits[run[0].first : run[-1].sampling.stop, size:] = -math.inf


class ModelRunner:
    """A step is launched, and its result collected. If it `runs_ahead`, the next may be launched in between."""

    def __init__(
        self, forward: Forward, backend: Backend[Any], groups: int, assets: Assets, limits: Limits, pools: bool = False
    ) -> None:
        self._forward = forward
        self._groups = groups
        self._assets = assets
        sampler = None if pools else backend.batch_sampler(limits)
        self.runs_ahead = sampler is not None
        self._sampling: StepSampling = (
            DeviceSampling(sampler, limits.rows) if sampler else PooledOutputs() if pools else HostSampling(backend)
        )
        self._drafter = Drafter(forward.draft, backend) if isinstance(forward, DraftedForward) else None
        self._sequences: dict[int, _Sequence] = {}
        self._collected = 0.0  # when the last result was

    def warm_up(self) -> None:
        """One step through everything, on pages that hold nothing yet."""
        pages = [pb.PageIds(ids=[group]) for group in range(self._groups)]
        self.launch(pb.Step(rows=[pb.Row(new_sequence=pb.NewSequence(), tokens=[0], pages=pages, sample=True)]))()
        self._forget(0)

    def launch(self, step: pb.Step, receive_masks: Callable[[], pb.Masks] = pb.Masks) -> Collect:
        """Results are to be collected in order. That touches nothing that a launch does, so another thread may."""
        for finished in step.finished:
            self._forget(finished)
        for asset in step.evicted_assets:
            self._assets.drop(asset)
        if not step.rows:
            return pb.StepResult
        started = time.perf_counter()
        passes = self._draft(step, self._drafter) if self._drafter else 0
        drafted = time.perf_counter()
        batch, wanted = self._batch(step)
        batch = self._sampling.fill_in(batch, wanted)
        logits = self._forward(batch)
        _hide_spare_tokens(logits, wanted)
        forwarded = time.perf_counter()
        sampled = self._sampling.launch(logits, batch, wanted, receive_masks() if step.awaits_masks else None)

        def collect() -> pb.StepResult:
            result, now = sampled(), time.perf_counter()
            if self.runs_ahead:  # the host sees only when each step ends
                result.forward_seconds, self._collected = now - max(started, self._collected), now
            else:
                result.forward_seconds, result.sample_seconds = forwarded - started, now - forwarded
            if passes:
                result.draft_cost = (drafted - started) / passes / (now - drafted)
            return result

        return collect

    def _draft(self, step: pb.Step, drafter: Drafter) -> int:
        """Fills in the drafts that the router has left to the draft model. Gives the number of its passes."""
        rows = []
        for row in step.rows:
            if (sequence := self._sequences.get(row.sequence)) is None or sequence.drafting is None:
                continue
            sequence.drafting.settle(row.position)
            if row.leaves_draft and row.draft:
                for group, pages in enumerate(row.pages):
                    sequence.tables[group].extend(pages.ids)
                del row.pages[:]
                last = Row(0, 1, row.position, sequence.tables, sequence.rope_length, sequence.adapter)
                rows.append((row, last._replace(state=_row_state(row)), sequence.drafting))
        return drafter.fill_in(rows, step.draft_cost) if rows else 0

    def _batch(self, step: pb.Step) -> tuple[Batch, list[RowLogits]]:
        rows: list[Row] = []
        wanted: list[RowLogits] = []
        tokens: list[int] = []
        positions: list[int] = []
        logit_tokens: list[int] = []
        for row in step.rows:
            # Most rows only decode. Reading their empty fields one by one would take longer than all else in a step.
            fields = row.ListFields()
            if len(fields) == 3 and (fields[0][0], fields[1][0], fields[2][0]) == (_SEQUENCE, _POSITION, _SAMPLE):
                id_, position, first = fields[0][1], fields[1][1], len(tokens)
                if (sequence := self._sequences[id_]).placement is None:
                    sampler = sequence.sampler
                    rows.append(Row(first, 1, position, sequence.tables, sequence.rope_length, sequence.adapter))
                    wanted.append(RowLogits(id_, sampler, len(logit_tokens), (), (), 1, sequence.vocab_size))
                    tokens.append(sampler.last_token)
                    positions.append(position)
                    logit_tokens.append(first)
                    continue
            id_ = row.sequence
            if row.HasField("new_sequence"):
                self._start(id_, row.new_sequence)
            sequence = self._sequences[id_]
            for group, pages in enumerate(row.pages):
                sequence.tables[group].extend(pages.ids)
            if row.leaves_draft and not self._drafter:  # swapped-in weights may lack the prediction head
                set_draft(row, [])
            draft, scored, first, position = row.draft[:], row.prompt_logprob_ids[:], len(tokens), row.position
            tokens += (row.tokens[:] or [sequence.sampler.last_token]) + draft
            size, sampled = len(tokens) - first, row.sample + len(draft)
            multimodal = sequence.placement.inputs_for(position, size) if sequence.placement else None
            tables, state = sequence.tables, _row_state(row)
            rows.append(Row(first, size, position, tables, sequence.rope_length, sequence.adapter, multimodal, state))
            positions += range(position, position + size)
            if scored or sampled:
                wanted.append(
                    RowLogits(id_, sequence.sampler, len(logit_tokens), scored, draft, sampled, sequence.vocab_size)
                )
                logit_tokens += (*range(first, first + len(scored)), *range(len(tokens) - sampled, len(tokens)))
        return Batch(rows, tokens, positions, logit_tokens, step.freed_states), wanted

    def _start(self, id_: int, start: pb.NewSequence) -> None:
        if id_ in self._sequences:
            self._forget(id_)
        tables = [array("I") for _ in range(self._groups)]
        adapter, placement = self._assets.adapter_of(start), self._assets.placement_of(start)
        sampler, vocab_size = self._sampling.start(start), self._assets.vocab_size_of(start)
        drafting = Drafting(start.sampling, placement, vocab_size) if self._drafter else None
        self._sequences[id_] = _Sequence(sampler, start.rope_length, tables, adapter, placement, vocab_size, drafting)

    def _forget(self, id_: int) -> None:
        self._sampling.finish(self._sequences.pop(id_).sampler)
