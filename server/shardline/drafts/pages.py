"""A draft model's KV cache, kept under its target's page ids, so that the router manages both as one."""

from array import array
from collections.abc import Sequence

import numpy as np

from shardline.errors import Problem
from shardline.models.interface import CacheNeeds


class DraftPages:
    """Each of the draft model's cache groups follows one of the target's that keeps at least as many tokens.

    Where several follow the same one, each of the target's pages stands for `per_page` of the draft model's.
    """

    def __init__(self, target: CacheNeeds, draft: CacheNeeds) -> None:
        if draft.state_bytes and (not target.state_bytes or target.state_token_bytes):
            raise Problem(
                "The draft model has recurrent layers, and the model has no state slots to keep them in",
                "Choose a draft model of the model's own family",
            )
        followers = [0] * len(target.windows)
        self._places = []  # for each group: the target's, and a place among that one's followers
        for window in draft.windows:
            fitting = [group for group, own in enumerate(target.windows) if own is None or (window and window <= own)]
            if not fitting:
                raise Problem(
                    "The draft model attends to more earlier tokens than the model keeps in its KV cache",
                    "Choose a draft model of the model's own family",
                )
            group = min(fitting, key=followers.__getitem__)
            self._places.append((group, followers[group]))
            followers[group] += 1
        self.per_page = max(followers)
        self.both = CacheNeeds(
            target.page_bytes + self.per_page * draft.page_bytes,
            target.windows,
            target.state_bytes + draft.state_bytes,
            target.state_token_bytes,
        )

    def tables(self, target: Sequence["array[int]"]) -> list["array[int]"]:
        if self.per_page == 1:
            return [target[group] for group, _ in self._places]
        pages = (np.array(target[group], np.uint32) * self.per_page + place for group, place in self._places)
        return [array("I", table.tobytes()) for table in pages]
