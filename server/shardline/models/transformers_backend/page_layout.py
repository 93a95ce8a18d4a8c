"""Deals attention layers of any widths into cache groups whose pages are all of one size."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

# What one more group, with its page tables, is worth in memory.
_GROUP_COST = 0.02


@dataclass(frozen=True)
class PageLayout:
    width: int  # values that a page holds for each token
    windows: tuple[int | None, ...]  # of each group
    places: tuple[tuple[int, int], ...]  # of each layer: its group, and its first value

    @staticmethod
    def of(layers: Sequence[tuple[int | None, int]]) -> "PageLayout":
        """From each layer's window and width. It takes the page width that leaves least unused."""
        windows = dict.fromkeys(window for window, _ in layers)
        sums = {total for kind in windows for total in accumulate(width for own, width in layers if own == kind)}
        layouts = [_fill(layers, width) for width in sorted(sums) if width >= max(width for _, width in layers)]
        return min(layouts, key=lambda one: one.width * len(one.windows) * (1 + _GROUP_COST * len(one.windows)))


def _fill(layers: Sequence[tuple[int | None, int]], page_width: int) -> PageLayout:
    windows: list[int | None] = []
    used: list[int] = []
    places = []
    for window, width in layers:
        fitting = (group for group, own in enumerate(windows) if own == window and used[group] + width <= page_width)
        if (group := next(fitting, len(windows))) == len(windows):
            windows.append(window)
            used.append(0)
        places.append((group, used[group]))
        used[group] += width
    return PageLayout(page_width, tuple(windows), tuple(places))
