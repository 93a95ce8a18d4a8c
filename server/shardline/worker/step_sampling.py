"""From a step's logits to its result: what the model runner asks of that, and the way that goes row by row."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from shardline.backends.batch import Batch
from shardline.backends.interface import Backend, Draw
from shardline.proto import shard_pb2 as pb
from shardline.worker.sampling import GREEDY, GrammarMasks, Sampler, rank_of, top_logprobs

NOT_FINITE = "the model's logits are not finite; check its weights, or try a wider --dtype"

# Waits for a launched step, if it has to, and gives its result.
Collect = Callable[[], pb.StepResult]


class RowLogits(NamedTuple):
    """A row's part of the step's logits: first those that score its prompt, then those that it samples from."""

    sequence: int
    sampler: Any  # what `StepSampling.start` gave
    first: int
    scored: Sequence[int]
    draft: Sequence[int]
    sampled: int
    vocab_size: int  # logits beyond it are spare, or another adapter's

    @property
    def scoring(self) -> range:
        return range(self.first, self.first + len(self.scored))

    @property
    def sampling(self) -> range:
        start = self.first + len(self.scored)
        return range(start, start + self.sampled)


class StepSampling(Protocol):
    def start(self, start: pb.NewSequence) -> Any:
        """A sequence's sampler. Its `last_token` is what a row without tokens runs."""

    def finish(self, sampler: Any) -> None: ...

    def fill_in(self, batch: Batch, wanted: Sequence[RowLogits]) -> Batch:
        """The batch as the model takes it."""

    def launch(self, logits: Tensor, batch: Batch, wanted: Sequence[RowLogits], masks: pb.Masks | None) -> Collect: ...


def masks_of(masks: pb.Masks | None, sequence: int) -> Sequence[bytes]:
    return masks.sequences[sequence].allowed if masks and sequence in masks.sequences else ()


class HostSampling:
    """Reads each step's tokens before it returns. Only the draw itself is the back end's."""

    def __init__(self, backend: Backend[Any]) -> None:
        self._backend = backend
        self._grammar_masks = GrammarMasks(backend.upload)

    def start(self, start: pb.NewSequence) -> Sampler:
        return Sampler(start, self._backend.upload)

    def finish(self, sampler: Sampler) -> None:
        pass

    def fill_in(self, batch: Batch, wanted: Sequence[RowLogits]) -> Batch:
        return batch

    def launch(self, logits: Tensor, batch: Batch, wanted: Sequence[RowLogits], masks: pb.Masks | None) -> Collect:
        result = pb.StepResult()
        if wanted:
            # Sampling overwrites the logits.
            raw = {
                index: logits[index].float().log_softmax(-1)
                for row in wanted
                if row.sampler.raw_logprobs
                for index in row.sampling
            }
            tokens, logprobs = self._backend.sample(logits, self._prepare(logits, batch, wanted, masks))
            for row in wanted:
                self._report(row, logits, raw, tokens, logprobs, result.outputs.add(sequence=row.sequence))
        return lambda: result

    def _prepare(self, logits: Tensor, batch: Batch, wanted: Sequence[RowLogits], masks: pb.Masks | None) -> list[Draw]:
        """Does to the logits what comes before the temperature. A greedy draw leaves a scoring token's as they are."""
        draws = []
        for row in wanted:
            draws += [GREEDY] * len(row.scored)
            sampler, allowed = row.sampler, masks_of(masks, row.sequence)
            for ahead, index in enumerate(row.sampling):
                token = batch.logit_tokens[index]
                position = batch.positions[token] + 1
                if sampler.has_processors:
                    sampler.process(logits[index, : row.vocab_size], position, batch.tokens[token], row.draft[:ahead])
                if ahead < len(allowed):
                    self._grammar_masks.apply(logits[index, : row.vocab_size], allowed[ahead])
                if sampler.min_p:
                    sampler.apply_min_p(logits[index])
                draws.append(sampler.draw(position))
        return draws

    def _report(
        self,
        row: RowLogits,
        logits: Tensor,
        raw: dict[int, Tensor],
        tokens: list[int],
        logprobs: list[float],
        out: pb.Output,
    ) -> None:
        def describe(token: pb.Token, index: int, top_n: int) -> None:
            if top_n:
                token.top.extend(top_logprobs(raw.get(index, logits[index]), top_n, tokens[index], logprobs[index]))
            if row.sampler.ranks:
                token.rank = rank_of(raw.get(index, logits[index]), token.id, token.top)

        if row.scored:
            own, width = slice(row.scoring.start, row.scoring.stop), logits.shape[1]
            ids = self._backend.upload(torch.tensor([row.scored, tokens[own]]).T.clamp(max=width - 1))
            scores = logits[own].gather(1, ids)
            values = (scores[:, 0] - scores[:, 1] + self._backend.upload(torch.tensor(logprobs[own]))).tolist()
            for index, token, value in zip(row.scoring, row.scored, values, strict=True):
                scored = out.prompt_logprobs.add(id=token, logprob=value if token < width else math.nan)
                describe(scored, index, row.sampler.prompt_top_n)
        for index, drafted in zip(row.sampling, (*row.draft, None), strict=False):
            if not math.isfinite(logprobs[index]):
                out.error = NOT_FINITE
                return
            if index in raw:
                logprobs[index] = raw[index][tokens[index]].item()
            row.sampler.accept(tokens[index])
            describe(out.tokens.add(id=tokens[index], logprob=logprobs[index]), index, row.sampler.top_n)
            if tokens[index] != drafted:
                return
