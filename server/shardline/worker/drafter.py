"""Runs a draft model for the rows of a step, for as many tokens as are likely to pay."""

import math
from bisect import bisect
from collections.abc import Sequence
from typing import Any

from shardline.backends.batch import Batch, Row, RowState, StateSave
from shardline.backends.interface import Backend, Forward
from shardline.multimodal.placement import Placement
from shardline.proto import shard_pb2 as pb
from shardline.worker.sampling import Draws

# Drafted tokens are counted in bins, by the draft model's own probability for them.
_BIN_ENDS = (0.25, 0.5, 0.8)
# The share of each bin that is taken to be accepted before any is counted, and as how many tokens that counts.
_PRIOR_ACCEPTANCE, _PRIOR_TOKENS = (0.55, 0.75, 0.9, 0.98), 3
# What a count is worth one step later. So a sequence whose drafts have failed tries again after a while.
_DECAY = 0.98
# The time of a whole prefill chunk, in steps of one token. It gives the cost of verifying a further token.
# AVX2 has far less arithmetic than AVX-512, beside the same memory.
_CHUNK_OVER_STEP, _CHUNK_OVER_STEP_WITH_AVX2 = 16, 32


def set_draft(row: pb.Row, draft: Sequence[int]) -> None:
    """In the places that the router has left. Those that stay empty lose their state saves."""
    del row.state_saves[len(row.state_saves) - len(row.draft) + len(draft) :]
    row.draft[:] = draft


class Drafting:
    """One sequence's drafts: how they are drawn, and how often they have been accepted."""

    def __init__(self, sampling: pb.SamplingParams, placement: Placement | None, vocab_size: int) -> None:
        self.placement, self.vocab_size = placement, vocab_size
        # With the random numbers of the model's own draws, similar distributions give the same token.
        self.draw = Draws(sampling).at
        self._tried, self._accepted = [0.0] * len(_PRIOR_ACCEPTANCE), [0.0] * len(_PRIOR_ACCEPTANCE)
        self._bins: list[int] = []  # of the tokens of its latest draft
        self._position = 0  # of the first of those

    def settle(self, position: int) -> None:
        """For each of its rows, whose position tells how much of the last draft was accepted."""
        self._tried = [count * _DECAY for count in self._tried]
        self._accepted = [count * _DECAY for count in self._accepted]
        for drafted, bin_ in zip(range(self._position, position + 1), self._bins, strict=False):
            self._tried[bin_] += 1
            self._accepted[bin_] += drafted < position
        self._bins, self._position = [], position + 1

    def add(self, logprob: float) -> float:
        """Notes a drafted token. Gives the chance that it is accepted, if those before it are."""
        self._bins.append(bin_ := bisect(_BIN_ENDS, math.exp(logprob)))
        return (self._accepted[bin_] + _PRIOR_TOKENS * _PRIOR_ACCEPTANCE[bin_]) / (self._tried[bin_] + _PRIOR_TOKENS)

    @property
    def acceptance(self) -> float:
        """That chance for a token that is not drafted yet."""
        return (sum(self._accepted) + _PRIOR_TOKENS * _PRIOR_ACCEPTANCE[-2]) / (sum(self._tried) + _PRIOR_TOKENS)


class Drafter:
    """It reads no clock, so all ranks decide alike."""

    def __init__(self, forward: Forward, backend: Backend[Any]) -> None:
        self._forward, self._backend = forward, backend
        chunk_cost = _CHUNK_OVER_STEP_WITH_AVX2 if backend.cpu_level == "avx2" else _CHUNK_OVER_STEP
        self._token_cost = chunk_cost / backend.prefill_tokens
        self._speedup = 1.0  # that drafts have lately been expected to give

    def fill_in(self, rows: Sequence[tuple[pb.Row, Row, Drafting]], pass_cost: float) -> int:
        """Each row comes with the `Row` of its one token. Gives the number of passes.

        A pass is made if the tokens that it is expected to add are more than its time would give without it.
        """
        chances, drafts = [1.0] * len(rows), [[row.tokens[0]] for row, _, _ in rows]
        passes, tokens, cost = 0, float(len(rows)), 1.0
        # It was measured against steps that verified drafts, of about two tokens a row.
        pass_cost *= 1 + self._token_cost * 2 * len(rows)
        while going := [index for index, (row, _, _) in enumerate(rows) if passes < len(row.draft)]:
            extra = pass_cost + self._token_cost * len(going)
            gain = sum(chances[index] * rows[index][2].acceptance for index in going)
            if gain < extra * len(rows) * (self._speedup if passes else 1):
                break
            drawn = self._pass([rows[index][1:] for index in going], [drafts[index][-1] for index in going], passes)
            for index, token, logprob in zip(going, *drawn, strict=True):
                drafting = rows[index][2]
                drafts[index].append(min(token, drafting.vocab_size - 1))
                chances[index] *= drafting.add(logprob)
                tokens += chances[index]
            passes, cost = passes + 1, cost + extra
        self._speedup += (1 - _DECAY) * (max(1, tokens / len(rows) / cost) - self._speedup)
        for (row, _, _), (_, *draft) in zip(rows, drafts, strict=True):
            set_draft(row, draft)
        return passes

    def _pass(
        self, going: Sequence[tuple[Row, Drafting]], tokens: list[int], ahead: int
    ) -> tuple[list[int], list[float]]:
        rows = []
        for first, (row, drafting) in enumerate(going):
            position, state = row.position + ahead, row.state
            if state.saves:  # the slot of the last drafted token is free until the model's own pass
                slot = state.saves[-1].slot
                state = RowState(slot if ahead else state.source, [StateSave(1, slot)])
            multimodal = drafting.placement.inputs_for(position, 1) if drafting.placement else None
            rows.append(row._replace(first=first, position=position, multimodal=multimodal, state=state))
        logits = self._forward(Batch(rows, tokens, [row.position for row in rows], range(len(rows))))
        draws = [drafting.draw(row.position + 1) for row, (_, drafting) in zip(rows, going, strict=True)]
        return self._backend.sample(logits, draws)
