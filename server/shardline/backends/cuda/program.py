"""A model with its cache, run one launch at a time."""

from functools import reduce
from operator import or_

import torch
from torch import Tensor

from shardline.backends.batch import Batch
from shardline.backends.cuda.flash import FlashInfer
from shardline.backends.cuda.inputs import Layout, lay_out
from shardline.backends.cuda.runtime import Runtime
from shardline.backends.cuda.step import Settings, Step
from shardline.backends.cuda.trace import Model, ShapeTrace
from shardline.backends.paged import cache_size
from shardline.backends.recurrent import StatePool


class Program:
    cache: Tensor
    states: StatePool

    def __init__(
        self,
        model: Model,
        trace: ShapeTrace,
        pages: int,
        settings: Settings,
        runtime: Runtime,
        state_slots: int,
        shared: "Program | None" = None,
    ) -> None:
        self.trace = trace
        self.settings = settings
        self.runtime = runtime
        self.flash = None
        if settings.flashinfer and trace.groups:
            self.flash = FlashInfer(
                trace, runtime, settings.dtype, settings.cache_dtype, settings.flash_mask, settings.flash3
            )
        self._model = model
        self._spare_page = pages  # where padding writes
        if shared is None:
            size = cache_size(trace.cache, pages + 1)
            self.cache = torch.empty(size, dtype=settings.cache_dtype, device=runtime.device)
            # A row without a source reads slot 0, and ignores it.
            self.states = StatePool.of(trace.cache.state, max(state_slots, 1), runtime.device)
        else:
            self.cache, self.states = shared.cache, shared.states

    def __call__(self, batch: Batch) -> Tensor:
        layout = self.lay_out(batch)
        inputs = layout.views(self.runtime.upload(layout.packed()))
        if batch.device_tokens is not None:
            inputs = inputs._replace(tokens=batch.device_tokens)
        beyond_windows = any((own := row.multimodal) and own.beyond_windows and own.bidirectional for row in batch.rows)
        flash = self.flash.plan(layout) if self.flash and not beyond_windows else None
        parts = self.settings, self.trace, self.cache, self.states, batch, layout, inputs
        return self.run(Step(*parts, lora_ranks(batch), adapted_modules(batch), flash)).float()

    def lay_out(self, batch: Batch, padded: int | None = None, rows: int | None = None) -> Layout:
        return lay_out(batch, self.trace, self.settings.dtype, self.settings.tiling, self._spare_page, padded, rows)

    def run(self, step: Step) -> Tensor:
        result: Tensor = self._model(step).tensor
        return result


def adapted_modules(batch: Batch) -> int:
    """A bit for each module that some row's adapter changes."""
    return reduce(or_, (adapter.modules for adapter in {row.adapter for row in batch.adapted_rows}), 0)


def lora_ranks(batch: Batch) -> int | None:
    return max((row.adapter.ranks for row in batch.adapted_rows), default=None)
