"""What the shard needs of a model, whichever implementation runs it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from shardline.backends.batch import Limits
from shardline.backends.interface import Forward
from shardline.lora.module import ModuleAdapter


@dataclass(frozen=True)
class CacheNeeds:
    page_bytes: int
    windows: tuple[int | None, ...]  # of each cache group; a model of recurrent layers alone has none
    state_bytes: int = 0  # of one slot, which holds the state of all recurrent layers
    state_token_bytes: int = 0  # what a state grows by with each of its tokens


class Model(Protocol):
    cache: CacheNeeds

    @property
    def limitations(self) -> tuple[str, ...]:
        """What it lacks beside a native model, in words."""

    def compile(self, pages: int, limits: Limits) -> Forward: ...

    def adapter(self, modules: Mapping[str, ModuleAdapter]) -> Any:
        """What `Row.adapter` takes. Called after `compile`, while steps run."""
