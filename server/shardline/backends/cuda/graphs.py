"""Decode steps as CUDA graphs. A step is padded to the next size that has one."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardline.backends.batch import PAGE_TOKENS, Batch, Limits
from shardline.backends.cuda.program import Program, lora_ranks
from shardline.backends.cuda.step import Step

# In a graph each token reads its sequence's keys by itself. That suits drafts, but not prompts.
_LONGEST_ROW = 8
# Of the adapters of one linear layer together, as queries, keys and values of rank 128.
_RANKS = 384
_IMAGE_WORDS = 3 * 16  # for each token
_LARGEST_DEFAULT = 256
_NOTHING = Batch([], [], [], [])


def graph_sizes(asked: Sequence[int] | None, limits: Limits) -> list[int]:
    """A size beyond any step's is lowered to the largest step's."""
    most = min(limits.rows, limits.tokens)
    if asked is None:
        asked = [1, 2, 4, *range(8, 64, 8), *range(64, _LARGEST_DEFAULT + 1, 16)]
    return sorted({min(size, most) for size in asked})


class Graphs:
    """Each size has a graph with the adapters' kernels and one without."""

    def __init__(self, program: Program, sizes: Sequence[int], limits: Limits) -> None:
        self._program = program
        self._sizes = sizes
        self._replays: dict[tuple[int, bool], Callable[[], None]] = {}
        self._capture = program.runtime.capturer()
        most, device = sizes[-1], program.runtime.device
        pages = most * -(-limits.length // PAGE_TOKENS)
        if program.flash:
            program.flash.reserve(pages)
        words = pages * len(program.trace.groups) + most * _IMAGE_WORDS
        room = len(program.lay_out(_NOTHING, most).packed()) + 8 * words
        self._packed = torch.zeros(room, dtype=torch.uint8, device=device)
        self._logits = torch.zeros(most, program.trace.width, device=device)

    def rehearse(self, size: int, adapted: bool, alone: bool) -> None:
        """Runs a step of padding, which compiles its kernels. If `alone`, it leaves out the collectives."""
        self._padding_step(size, adapted, alone)()

    def capture(self, size: int, adapted: bool) -> None:
        self._replays[size, adapted] = self._capture(self._padding_step(size, adapted, alone=False))

    def __call__(self, batch: Batch) -> Tensor:
        index, ranks = bisect_left(self._sizes, len(batch.tokens)), lora_ranks(batch)
        prompting = any(
            row.size > _LONGEST_ROW or (row.multimodal and (row.multimodal.embeddings or row.multimodal.bidirectional))
            for row in batch.rows
        )
        if index == len(self._sizes) or prompting or (ranks or 0) > _RANKS:
            return self._program(batch)
        layout = self._program.lay_out(batch, self._sizes[index])
        if len(packed := layout.packed()) > len(self._packed):
            return self._program(batch)
        self._send(packed)
        if batch.device_tokens is not None:  # the tokens come first
            self._packed[: batch.device_tokens.nbytes].view(torch.int64).copy_(batch.device_tokens)
        if self._program.flash:
            self._program.flash.plan(layout, graph=True)
        self._replays[self._sizes[index], ranks is not None]()
        return self._logits[: len(batch.logit_tokens)]

    def _padding_step(self, size: int, adapted: bool, alone: bool) -> Callable[[], None]:
        program, layout = self._program, self._program.lay_out(_NOTHING, size)
        self._send(layout.packed())
        inputs, flash = layout.views(self._packed), program.flash.plan(layout, graph=True) if program.flash else None
        ranks = _RANKS if adapted else None
        parts = program.settings, program.trace, program.cache, program.states, _NOTHING, layout, inputs, ranks
        logits = self._logits[:size]

        def run() -> None:
            logits.copy_(program.run(Step(*parts, flash, alone)))

        return run

    def _send(self, packed: Tensor) -> None:
        self._packed[: len(packed)].copy_(self._program.runtime.pinned(packed), non_blocking=True)
