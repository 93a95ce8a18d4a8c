"""What the shard needs of a model, whichever implementation runs it."""

from dataclasses import dataclass
from typing import Protocol

from shardline.ops.batch import Limits
from shardline.ops.interface import Forward


@dataclass(frozen=True)
class CacheNeeds:
    page_bytes: int
    windows: tuple[int | None, ...]  # of each cache group


class Model(Protocol):
    cache: CacheNeeds

    def compile(self, pages: int, limits: Limits) -> Forward: ...
