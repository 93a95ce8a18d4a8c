"""Lets a shard launch a step while the one before is still on the device."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from queue import SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")


def run_ahead(items: Iterable[Item], executor: Executor) -> Iterator[Item]:
    """Takes the items on another thread, as fast as they come.

    The router sends a step's masks, or a step with a draft, only once it has the result of the step before. One thread
    that waited for those with that result unread would wait forever. With two, no result waits for an input.
    """
    taken: SimpleQueue[tuple[Item] | None] = SimpleQueue()

    def take() -> None:
        try:
            for item in items:
                taken.put((item,))
        finally:
            taken.put(None)

    taking = executor.submit(take)
    for (item,) in iter(taken.get, None):
        yield item
    taking.result()
