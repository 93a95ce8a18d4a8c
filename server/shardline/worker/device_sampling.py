"""Describes a step's sampling to a back end that does all of it on the device, and reads the result later."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shardline.backends.batch import Batch
from shardline.backends.batch_sampler import BatchSampler, Column, Sampled, SamplingStep, Watermark
from shardline.proto import shard_pb2 as pb
from shardline.worker import result_encoding
from shardline.worker.sampling import uniforms, watermarked_ids
from shardline.worker.step_sampling import NOT_FINITE, Collect, RowLogits, masks_of

_MANY_ROWS = 32  # from which a result is made faster from arrays


@dataclass(frozen=True)
class _Slot:
    number: int
    last_token: int  # as `BatchSampler.fill_in` takes it
    top_n: int
    prompt_top_n: int
    ranks: bool
    watermark: pb.Watermark | None
    biases: NDArray[np.float64] | None
    early_biases: NDArray[np.float64] | None  # in their place before `first_end`, with the end tokens barred
    first_end: int


class DeviceSampling:
    """Settings lie in arrays by slot, so that a step's table is one gather. Slot 0 is that of rows that only score."""

    def __init__(self, sampler: BatchSampler, slots: int) -> None:
        self._sampler = sampler
        self._free = list(range(slots, 0, -1))
        self._settings = np.zeros((1 + slots, len(Column)))
        self._seeds = np.zeros(1 + slots, np.uint64)
        self._raw = np.zeros(1 + slots, np.bool_)
        self._ranks = np.zeros(1 + slots, np.bool_)
        self._top_n = np.zeros(1 + slots, np.int64)
        self._watermarked: set[int] = set()
        self._biased: set[int] = set()

    def start(self, start: pb.NewSequence) -> _Slot:
        given, number = start.sampling, self._free.pop()
        own = self._settings[number]
        own[: Column.UNIFORM] = given.temperature, given.top_k, given.top_p, given.typical_p
        own[Column.REPETITION : Column.MIN_P] = (
            given.repetition_penalty,
            given.frequency_penalty,
            given.presence_penalty,
        )
        own[Column.MIN_P], own[Column.SLOT] = given.min_p, number
        self._seeds[number], self._raw[number], self._top_n[number] = given.seed, given.raw_logprobs, given.top_n
        self._ranks[number] = given.ranks
        if own[Column.REPETITION : Column.MIN_P].any():
            self._sampler.count(number, start.history[:], start.prompt_length)
        biases = dict(given.logit_bias)
        early = biases | dict.fromkeys(given.eos_ids if given.min_tokens else (), -math.inf)
        if early:
            self._biased.add(number)
        if watermark := given.watermark if given.HasField("watermark") else None:
            self._watermarked.add(number)
        pairs = [np.array([*amounts.items()], np.float64) if amounts else None for amounts in (biases, early)]
        reports = given.top_n, given.prompt_top_n, given.ranks
        return _Slot(number, -number, *reports, watermark, pairs[0], pairs[1], start.prompt_length + given.min_tokens)

    def finish(self, sampler: _Slot) -> None:
        self._free.append(sampler.number)
        self._watermarked.discard(sampler.number)
        self._biased.discard(sampler.number)

    def fill_in(self, batch: Batch, wanted: Sequence[RowLogits]) -> Batch:
        tokens = self._sampler.fill_in(batch.tokens)
        if self._watermarked and any(row.sampler.watermark for row in wanted):
            # torch's generator on the host defines a watermark, from the token before. So this step waits for the last.
            return replace(batch, tokens=tokens.tolist(), device_tokens=tokens)
        return replace(batch, device_tokens=tokens)

    def launch(self, logits: Tensor, batch: Batch, wanted: Sequence[RowLogits], masks: pb.Masks | None) -> Collect:
        assert batch.device_tokens is not None
        step, width = self._describe(batch, wanted, masks, logits.shape[1]), logits.shape[1]
        sampled = self._sampler.launch(logits, batch.device_tokens, step)
        slots = step.table[:, Column.SLOT].astype(np.int64)
        one_each = len(slots) == len(wanted) >= _MANY_ROWS and slots.all()
        top_n, ranks = self._top_n[slots], self._ranks[slots]  # a slot may be reused before the result is read

        def collect() -> pb.StepResult:
            found = sampled()
            if one_each and np.isfinite(found.logprobs).all():
                return _report_one_each(wanted, found, top_n, ranks)
            return _report(wanted, found, step.top_rows.tolist(), width)

        return collect

    def _describe(self, batch: Batch, wanted: Sequence[RowLogits], masks: pb.Masks | None, width: int) -> SamplingStep:
        slots = np.array([row.sampler.number for row in wanted], np.int64)
        if len(wanted) < len(batch.logit_tokens):
            slots = slots.repeat(np.diff([*[row.first for row in wanted], len(batch.logit_tokens)]))
        table, raw, top_n = self._settings[slots], self._raw[slots], self._top_n[slots]
        for row in (*filter(attrgetter("scored"), wanted), *filter(attrgetter("draft"), wanted)):
            if row.scored:
                table[row.scoring], raw[row.scoring], top_n[row.scoring] = 0, False, row.sampler.prompt_top_n
                table[row.scoring, Column.TARGET] = row.scored
            if row.draft:
                table[row.sampling, Column.DRAFTS] = range(row.sampled)
                table[row.sampling[:-1], Column.DRAFT_FOLLOWS] = 1
        table[:, Column.TOKEN] = batch.logit_tokens
        positions = np.array([*map(batch.positions.__getitem__, batch.logit_tokens)], np.uint64) + np.uint64(1)
        if len(drawing := table[:, Column.TEMPERATURE].nonzero()[0]):
            table[drawing, Column.UNIFORM] = uniforms(self._seeds[slots[drawing]], positions[drawing])

        watermarks: list[Watermark] = []
        allowed: list[bytes] = []
        mask_bytes = -(-width // 8)  # adapters' vocabularies differ
        biases: list[NDArray[np.float64]] = []
        for row in wanted if masks or self._watermarked or self._biased else ():
            slot: _Slot = row.sampler
            for index, mask in zip(row.sampling, masks_of(masks, row.sequence), strict=False):
                allowed.append(mask.ljust(mask_bytes, b"\0")[:mask_bytes])
                table[index, Column.MASK] = len(allowed)
            for index in row.sampling if slot.watermark or slot.early_biases is not None else ():
                if slot.watermark:
                    before = batch.tokens[batch.logit_tokens[index]]
                    ids = watermarked_ids(before, slot.watermark.gamma, min(width, row.vocab_size))
                    watermarks.append(Watermark(index, ids, slot.watermark.delta))
                if (own := slot.early_biases if positions[index] < slot.first_end else slot.biases) is not None:
                    biases.append(own)
                    table[index, Column.BIASES] = len(own)
        table[:, Column.FIRST_BIAS] = table[:, Column.BIASES].cumsum() - table[:, Column.BIASES]
        most, ranks = int(top_n.max(initial=0)), bool(self._ranks[slots].any())
        return SamplingStep(table, watermarks, allowed, biases, raw.nonzero()[0], top_n.nonzero()[0], most, ranks)


def _report_one_each(
    wanted: Sequence[RowLogits], sampled: Sampled, top_n: NDArray[np.int64], ranks: NDArray[np.bool_]
) -> pb.StepResult:
    shape = len(wanted), sampled.top_ids.shape[1]
    ids, logprobs = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
    ids[top_n > 0], logprobs[top_n > 0] = sampled.top_ids, sampled.top_logprobs
    logprobs[np.arange(shape[1]) >= top_n[:, None]] = -np.inf
    sequences = np.array([*map(attrgetter("sequence"), wanted)], np.uint64)
    places = sampled.ranks * ranks if ranks.any() else np.zeros(len(wanted), np.int32)
    return result_encoding.one_token_each(sequences, sampled.tokens, sampled.logprobs, places, ids, logprobs)


def _report(wanted: Sequence[RowLogits], sampled: Sampled, top_rows: list[int], width: int) -> pb.StepResult:
    result, tokens, logprobs = pb.StepResult(), sampled.tokens.tolist(), sampled.logprobs.tolist()
    tops = dict(zip(top_rows, zip(sampled.top_ids.tolist(), sampled.top_logprobs.tolist(), strict=True), strict=True))

    def add_top(token: pb.Token, index: int, count: int) -> None:
        add, (ids, values) = token.top.add, tops[index]
        for id_, value in zip(ids[:count], values, strict=False):
            if value > -math.inf:  # not filtered out
                add(id=id_, logprob=value)

    add_output = result.outputs.add
    for sequence, slot, index, scored, draft, count, _ in wanted:
        out = add_output(sequence=sequence)
        for target in scored:
            logprob = float(sampled.target_logprobs[index]) if target < width else math.nan
            token = out.prompt_logprobs.add(id=target, logprob=logprob)
            if slot.prompt_top_n:
                add_top(token, index, slot.prompt_top_n)
            if slot.ranks:
                token.rank = sampled.ranks[index] if target < width else width + 1
            index += 1
        for drafted in (*draft, None) if count else ():
            if not math.isfinite(logprobs[index]):
                out.error = NOT_FINITE
                break
            token = out.tokens.add(id=tokens[index], logprob=logprobs[index])
            if slot.top_n:
                add_top(token, index, slot.top_n)
            if slot.ranks:
                token.rank = sampled.ranks[index]
            if tokens[index] != drafted:
                break
            index += 1
    return result
