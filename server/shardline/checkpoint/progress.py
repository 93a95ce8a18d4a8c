"""Progress of downloads and of loading, for a log that is no terminal."""

import io
import threading
import time
from typing import Any

from loguru import logger
from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 2


class LoggedBar(tqdm):  # type: ignore[type-arg]
    """Logs a line every few seconds, and one at the end."""

    monitor_interval = 0
    _lock = threading.RLock()  # tqdm's own is a semaphore in /dev/shm

    def __init__(self, **options: Any) -> None:
        self._logged = time.monotonic()
        options.update(file=io.StringIO(), disable=False, ascii=True)
        super().__init__(**options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.disable or time.monotonic() > self._logged + _SECONDS_BETWEEN_LINES:  # it is disabled on closing
            self._logged = time.monotonic()
            logger.info(str(self))


def loading_weights(total: int, unit: str) -> LoggedBar:
    return LoggedBar(total=total, unit=unit, bar_format="Loading weights: {n} of {total} {unit} in {elapsed_s:.1f} s")
