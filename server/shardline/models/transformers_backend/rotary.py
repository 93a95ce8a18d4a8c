"""Gives each sequence the rope frequencies that the router chose for it, whatever else is in the step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class RotaryHooks:
    """Dynamic scaling and longrope pick their frequencies by the highest position that they are shown."""

    def __init__(self, model: nn.Module) -> None:
        self.runs: Sequence[tuple[slice, int]] = [(slice(None), 0)]  # of the next pass: tokens, and their rope length
        for module in model.modules():
            if type(module).__name__.endswith("RotaryEmbedding") and _follows_length(module):
                module.forward = partial(self._rotate, module.forward)

    def _rotate(self, forward: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        parts = []
        for tokens, rope_length in self.runs:
            first = torch.zeros_like(position_ids[..., :1])
            forward(x, first, *args, **kwargs)  # dynamic scaling remembers, until it sees a low position
            positions = torch.cat([position_ids[..., tokens], first + max(rope_length - 1, 0)], -1)
            parts.append([table[:, :-1] for table in forward(x, positions, *args, **kwargs)])
        return tuple(torch.cat(tables, 1) for tables in zip(*parts, strict=True))


def _follows_length(rotary: nn.Module) -> bool:
    kinds = getattr(rotary, "rope_type", None)
    return bool({"dynamic", "longrope"} & set(kinds.values() if isinstance(kinds, dict) else [kinds]))
