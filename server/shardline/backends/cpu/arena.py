"""Memory for the kernels: zeroed, in huge pages, and resident only once touched."""

import contextlib
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64


class Arena:
    """Packs allocations together, so that small matrices share huge pages. It frees nothing before it is dropped."""

    def __init__(self, chunk_bytes: int = 256 << 20, skew_lines: int = 0) -> None:
        """Each chunk starts `skew_lines` cache lines after a huge page does."""
        self._chunk_bytes = chunk_bytes
        self._skew = skew_lines * _CACHE_LINE
        self._chunks: list[Tensor] = []
        self._free = torch.empty(0, dtype=torch.uint8)

    def reserve(self, size: int) -> int:
        """The address of what is taken next, if that is at most `size` bytes."""
        if size > len(self._free):
            self._free = _map(max(size, self._chunk_bytes) + self._skew)[self._skew :]
            self._chunks.append(self._free)
        return self._free.data_ptr()

    def take(self, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        self.reserve(size)
        taken, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE :]
        return taken.view(dtype)


def _map(size: int) -> Tensor:
    mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # a kernel without huge pages is only slower
        mapping.madvise(mmap.MADV_HUGEPAGE)
    chunk = torch.frombuffer(mapping, dtype=torch.uint8)
    return chunk[-chunk.data_ptr() % _HUGE_PAGE :]
