"""Steps as CUDA graphs. A step is padded to the next size that has one."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from loguru import logger
from torch import Tensor

from shardline.backends.batch import PAGE_TOKENS, Batch, Limits
from shardline.backends.cuda.inputs import PROMPT_ADAPTERS, Layout
from shardline.backends.cuda.program import Program, adapted_modules, lora_ranks
from shardline.backends.cuda.step import Step
from shardline.errors import describe

ALL_MODULES = -1

# In a decode graph each token reads its sequence's keys by itself. That suits drafts, but not prompts.
LONGEST_DECODED_ROW = 8
# Of the adapters of one linear layer together, as queries, keys and values of rank 128.
_RANKS = 384
_IMAGE_WORDS = 3 * 16  # for each token
_LARGEST_DEFAULT = 256
_NOTHING = Batch([], [], [], [])
# A capture stalls the step for about as long as a few steps take, and its memory was not set aside.
_STEPS_BEFORE_CAPTURE, _MOST_LATE_CAPTURES = 16, 32


class Shape(NamedTuple):
    """What a graph is captured for."""

    tokens: int
    prompts: bool  # whether rows may be long. Such a graph pauses for FlashInfer, whose launches depend on the rows
    adapted: int  # a bit for each module that adapters may change


def graph_sizes(asked: Sequence[int] | None, limits: Limits) -> list[int]:
    """Of decode graphs. A size beyond any step's is lowered to the largest step's."""
    most = min(limits.rows, limits.tokens)
    if asked is None:
        asked = [1, 2, 4, *range(8, 64, 8), *range(64, _LARGEST_DEFAULT + 1, 16)]
    return sorted({min(size, most) for size in asked})


def prompt_graph_sizes(asked: Sequence[int] | None, limits: Limits) -> list[int]:
    """Padding costs little while reading the weights bounds a step, and at most an eighth of a larger one."""
    if asked is None:
        asked = [*range(32, 256, 32), *range(256, 1024, 64), *range(1024, limits.tokens + 128, 128), limits.tokens]
    return sorted(size for size in {min(size, limits.tokens) for size in asked} if size > LONGEST_DECODED_ROW)


class Graphs:
    """Each size has a graph without the adapters' kernels, and one with them at every module.

    Adapters come later. Those that run often get a graph with kernels only at the modules that they change.
    """

    def __init__(self, program: Program, sizes: Sequence[int], prompt_sizes: Sequence[int], limits: Limits) -> None:
        self._program = program
        self._sizes = {False: sizes, True: prompt_sizes}
        self._replays: dict[Shape, Callable[[], None]] = {}
        self._wanted: Counter[Shape] = Counter()
        self._late_captures = _MOST_LATE_CAPTURES
        self._capture = program.runtime.capturer()
        self._rows, device = sizes[-1], program.runtime.device
        pages = self._rows * -(-limits.length // PAGE_TOKENS)
        if program.flash:
            program.flash.reserve(pages, max(prompt_sizes, default=0))
        words = pages * len(program.trace.groups) + self._rows * _IMAGE_WORDS
        largest = [Shape(own[-1], prompts, 0) for prompts, own in self._sizes.items() if own]
        words += max(shape.tokens for shape in largest) * -(-sum(map(len, program.trace.usual_frequencies)) // 2)
        room = max(len(self._lay_out(_NOTHING, shape).packed()) for shape in largest) + 8 * words
        self._packed = torch.zeros(room, dtype=torch.uint8, device=device)
        self._logits = torch.zeros(self._rows, program.trace.width, device=device)

    def runs(self, prompts: bool) -> Iterator[tuple[list[Shape], list[Shape]]]:
        """What to rehearse and then capture at the start. The largest comes first, whose memory the others share.

        A long step takes its time even if it is all padding. Between two powers of two, a matmul changes its kernel
        once at most, so there the ends stand for the rest.
        """
        for _, run in groupby(
            reversed(self._sizes[prompts]), lambda size: (size - 1).bit_length() if prompts else size
        ):
            shapes = [Shape(size, prompts, own) for size in run for own in (ALL_MODULES, 0)]
            yield list(dict.fromkeys(shapes[:2] + shapes[-2:])), shapes

    def rehearse(self, shape: Shape, alone: bool) -> None:
        """Runs a step of padding, which compiles its kernels. If `alone`, it leaves out the collectives."""
        self._padding_step(shape, alone)()

    def capture(self, shape: Shape) -> None:
        self._replays[shape] = self._capture(self._padding_step(shape, alone=False))

    def drop_prompts(self) -> None:
        self._sizes[True] = ()
        self._replays = {shape: replay for shape, replay in self._replays.items() if not shape.prompts}

    def __call__(self, batch: Batch) -> Tensor:
        if (shape := self._shape_for(batch)) is None:
            return self._program(batch)
        layout, flash = self._lay_out(batch, shape), self._program.flash
        if len(packed := layout.packed()) > len(self._packed):
            return self._program(batch)
        replay = self._replays.get(shape) or self._replay_for_adapters(shape)
        self._send(packed)
        if batch.device_tokens is not None:  # the tokens come first
            self._packed[: batch.device_tokens.nbytes].view(torch.int64).copy_(batch.device_tokens)
        if flash and not shape.prompts:
            flash.plan(layout, graph=True)
        elif flash and flash.takes_prompts:
            flash.plan_pauses(layout)
        replay()
        return self._logits[: len(batch.logit_tokens)]

    def _shape_for(self, batch: Batch) -> Shape | None:
        count, rows, adapted = len(batch.tokens), batch.rows, adapted_modules(batch)
        images = any(
            row.multimodal.embeddings or row.multimodal.bidirectional for row in batch.multimodal_rows if row.multimodal
        )
        if images or not batch.may_replay or (adapted and (lora_ranks(batch) or 0) > _RANKS):
            return None
        prompts = count > self._rows or (count > len(rows) and max(batch.row_sizes) > LONGEST_DECODED_ROW)
        if prompts and (
            max(len(rows), len(batch.logit_tokens)) > self._rows
            or len({row.adapter for row in batch.adapted_rows}) > PROMPT_ADAPTERS
        ):
            return None
        sizes = self._sizes[prompts]
        index = bisect_left(sizes, count)
        return Shape(sizes[index], prompts, adapted) if index < len(sizes) else None

    def _replay_for_adapters(self, shape: Shape) -> Callable[[], None]:
        """Its kernels are among those of the graph for all modules, so they need no rehearsal."""
        if self._late_captures:
            self._wanted[shape] += 1
            if self._wanted[shape] == _STEPS_BEFORE_CAPTURE:
                self._late_captures -= 1
                try:
                    self.capture(shape)
                except RuntimeError as error:
                    self._late_captures = 0
                    logger.warning(f"Adapters get no more CUDA graphs of their own: {describe(error)}")
        return self._replays.get(shape) or self._replays[shape._replace(adapted=ALL_MODULES)]

    def _lay_out(self, batch: Batch, shape: Shape) -> Layout:
        return self._program.lay_out(batch, shape.tokens, min(shape.tokens, self._rows) if shape.prompts else None)

    def _padding_step(self, shape: Shape, alone: bool) -> Callable[[], None]:
        program, layout, attend = self._program, self._lay_out(_NOTHING, shape), None
        self._send(layout.packed())
        if program.flash and not shape.prompts:
            attend = program.flash.plan(layout, graph=True)
        elif program.flash and program.flash.takes_prompts:
            program.flash.plan_pauses(layout)
            attend = program.flash.attend_in_pause
        inputs, ranks = layout.views(self._packed), _RANKS if shape.adapted else None
        parts = program.settings, program.trace, program.cache, program.states, _NOTHING, layout, inputs, ranks
        logits = self._logits[: len(inputs.logit_tokens)]

        def run() -> None:
            logits.copy_(program.run(Step(*parts, shape.adapted, attend, alone)))

        return run

    def _send(self, packed: Tensor) -> None:
        self._packed[: len(packed)].copy_(self._program.runtime.pinned(packed), non_blocking=True)
