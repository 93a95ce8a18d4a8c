"""Memory for the kernels: zeroed, in huge pages, and resident only once touched."""

import contextlib
import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Sequence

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


class Recycler:
    """Large float32 tensors whose memory is used again once they are dropped. Fresh pages cost more than a sum does."""

    def __init__(self) -> None:
        self._unused: defaultdict[int, list[Tensor]] = defaultdict(list)

    def empty(self, shape: Sequence[int]) -> Tensor:
        if (size := math.prod(shape) * torch.float32.itemsize) < _HUGE_PAGE // 2:
            return torch.empty(shape, dtype=torch.float32)
        unused = self._unused[size]
        memory = unused.pop() if unused else _map(size)[:size]
        owner = memory.numpy()  # the tensor and all its views hold on to it
        weakref.finalize(owner, unused.append, memory)
        return torch.from_numpy(owner).view(torch.float32).view(shape)

    def release(self) -> None:
        """Gives all back to the system: what is in use, once it is dropped."""
        for unused in self._unused.values():
            unused.clear()
        self._unused.clear()


def _map(size: int) -> Tensor:
    mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # a kernel without huge pages is only slower
        mapping.madvise(mmap.MADV_HUGEPAGE)
    chunk = torch.frombuffer(mapping, dtype=torch.uint8)
    return chunk[-chunk.data_ptr() % _HUGE_PAGE :]
