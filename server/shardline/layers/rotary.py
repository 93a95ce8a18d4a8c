"""Rotary position embeddings."""

from functools import lru_cache

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray


class DynamicNtk(Struct, frozen=True):
    """Dynamic scaling raises the base with the sequence's length."""

    base: float
    factor: float
    trained_length: int

    def frequencies(self, length: int, size: int) -> NDArray[np.float32]:
        stretch = self.factor * max(length, self.trained_length) / self.trained_length - (self.factor - 1)
        return plain_frequencies(self.base * stretch ** (size / (size - 2)), size)


class Rope(Struct, frozen=True, cache_hash=True):
    short: tuple[float, ...]  # radians a position, for each pair of a head
    long: tuple[float, ...] | DynamicNtk | None = None  # in place of those, for a sequence past the rope switch
    scale: float = 1  # of the cosines and sines
    axes: tuple[int, ...] = ()  # M-RoPE: whether each pair rotates with time (0), height (1) or width (2)

    def frequencies(self, length: int) -> NDArray[np.float32]:
        """For a sequence of that length past the rope switch, or for 0."""
        return _frequencies(self, length)


def plain_frequencies(base: float, size: int) -> NDArray[np.float32]:
    """In torch, to round as transformers does."""
    frequencies: NDArray[np.float32] = (1 / base ** (torch.arange(0, size, 2).float() / size)).numpy()
    return frequencies


@lru_cache(maxsize=1024)
def _frequencies(rope: Rope, length: int) -> NDArray[np.float32]:
    if length and isinstance(rope.long, DynamicNtk):
        return rope.long.frequencies(length, 2 * len(rope.short))
    return np.array(rope.long if length and rope.long else rope.short, np.float32)
