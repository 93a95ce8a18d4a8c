"""One step's tokens, as arrays."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PAGE_TOKENS = 32

# The radians by which each pair of a head turns per position, given a row's `rope_length`.
Frequencies = Callable[[int], NDArray[np.float32]]


class Row(NamedTuple):
    """Consecutive tokens of one sequence."""

    first: int  # index of its first token in the batch
    size: int
    position: int  # of its first token in the sequence
    tables: Sequence["array[int]"]  # for each cache group, the page of every PAGE_TOKENS positions
    rope_length: int = 0


@dataclass(frozen=True)
class Batch:
    rows: Sequence[Row]
    tokens: Sequence[int]
    positions: Sequence[int]
    logit_tokens: Sequence[int]  # indices of the tokens whose logits are wanted

    def angles(self, frequencies: Frequencies) -> NDArray[np.float32]:
        """[tokens, pairs], rounded as transformers rounds them."""
        positions = np.array(self.positions, np.float32)[:, None]
        angles = positions * frequencies(0)
        for row in self.rows:
            if row.rope_length:
                tokens = slice(row.first, row.first + row.size)
                angles[tokens] = positions[tokens] * frequencies(row.rope_length)
        return angles


@dataclass(frozen=True)
class Limits:
    """What no step exceeds."""

    tokens: int
    rows: int
    length: int  # of one sequence
