"""Rotary position embeddings."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Callable[[int], NDArray[np.float32]]  # for a sequence length past the rope switch, or for 0
    scale: float
    axes: tuple[int, ...] = ()  # M-RoPE: whether each pair turns with time (0), height (1) or width (2)
