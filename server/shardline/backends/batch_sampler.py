"""Sampling that stays on the device from the logits to the next step's tokens, so that no step waits for the last."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


class Column(IntEnum):
    """What there is to know about one row of logits. The first five are a `Draw`. Zero switches a setting off."""

    TEMPERATURE = 0
    TOP_K = 1
    TOP_P = 2
    TYPICAL_P = 3
    UNIFORM = 4
    REPETITION = 5
    FREQUENCY = 6
    PRESENCE = 7
    MIN_P = 8
    MASK = 9  # which of the step's masks, counted from 1
    BIASES = 10  # how many. They follow those of the rows before
    FIRST_BIAS = 11
    SLOT = 12  # of its sequence, counted from 1. A row without one only scores a prompt
    TOKEN = 13  # the index in the step of the token that gave these logits
    DRAFTS = 14  # how many of the step's tokens up to that one are the sequence's draft
    DRAFT_FOLLOWS = 15  # whether the step's next token is too
    TARGET = 16  # a token to report the score of


class Watermark(NamedTuple):
    row: int
    ids: Tensor
    delta: float


@dataclass
class SamplingStep:
    """Applied in this order: watermarks, penalties, masks and biases, min-p, and the draw."""

    table: NDArray[np.float64]  # [rows of logits, columns]
    watermarks: Sequence[Watermark] = ()
    masks: Sequence[bytes] = ()  # of one length, with a bit for each allowed token
    biases: Sequence[NDArray[np.float64]] = ()  # [n, 2] each: distinct tokens, and what is added to their logits
    raw_rows: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))  # report the model's logprobs
    top_rows: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    top_n: int = 0
    ranks: bool = False


class Sampled(NamedTuple):
    tokens: NDArray[np.int64]  # for each row, as are the next two
    logprobs: NDArray[np.float32]  # not finite if the logits are not
    target_logprobs: NDArray[np.float32]
    top_ids: NDArray[np.int64]  # [top rows, top n], the likeliest first, and of equals the lowest id
    top_logprobs: NDArray[np.float32]
    ranks: NDArray[
        np.int32
    ]  # if asked for: each row's token's place in that order, from 1. Without a slot, its target's


class BatchSampler(Protocol):
    """Each running sequence has a slot, from 1 to `Limits.rows`, with its last token and the counts of all of them."""

    def count(self, slot: int, history: Sequence[int], prompt_length: int) -> None:
        """Starts the slot's counts. Only a sequence with a penalty needs that."""

    def fill_in(self, tokens: Sequence[int]) -> Tensor:
        """A step's tokens on the device. A negative one stands for the last token of the slot with that number."""

    def launch(self, logits: Tensor, tokens: Tensor, step: SamplingStep) -> Callable[[], Sampled]:
        """Does not wait for the device. What it gives does, and may be called on another thread.

        A sequence takes its rows' tokens for as long as they agree with its draft.
        """
