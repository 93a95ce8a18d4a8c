"""Drafts with a smaller model of the same tokenizer. That reads every token too, and keeps a cache of its own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from shardline.backends.batch import Batch, Limits, Row
from shardline.drafts.interface import DraftedForward
from shardline.drafts.pages import DraftPages
from shardline.errors import Problem
from shardline.lora.module import ModuleAdapter
from shardline.models.interface import Model
from shardline.models.spec import ModelSpec


class WithSeparateModel:
    """The draft model sees neither adapters nor images."""

    def __init__(self, target: Model, draft: Model, draft_spec: ModelSpec) -> None:
        self._pages = DraftPages(target.cache, draft.cache)
        self.cache = self._pages.both
        self._target, self._draft, self._spec = target, draft, draft_spec

    @property
    def limitations(self) -> tuple[str, ...]:
        return self._target.limitations

    def adapter(self, modules: Mapping[str, ModuleAdapter]) -> Any:
        return self._target.adapter(modules)

    def compile(self, pages: int, limits: Limits) -> DraftedForward:
        if (positions := self._spec.learned_positions) and positions < limits.length:
            raise Problem(
                f"The draft model has {positions} positions, but a request may have {limits.length} tokens",
                f"Pass --max-total-tokens {positions}, or choose another draft model",
            )
        target, draft = self._target.compile(pages, limits), self._draft.compile(pages * self._pages.per_page, limits)

        def step(batch: Batch) -> Tensor:
            draft(replace(self._for_draft(batch), logit_tokens=()))
            return target(batch)

        return DraftedForward(step, lambda batch: draft(self._for_draft(batch)))

    def _for_draft(self, batch: Batch) -> Batch:
        """A token that only the target has is read as the last of the draft model's."""
        last, tables, given = self._spec.vocab_size - 1, self._pages.tables, batch.device_tokens
        return replace(
            batch,
            rows=[Row(row.first, row.size, row.position, tables(row.tables), state=row.state) for row in batch.rows],
            tokens=[min(token, last) for token in batch.tokens],
            device_tokens=None if given is None else given.clamp(max=last),
        )
