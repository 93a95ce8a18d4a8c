"""Loads the kernels, and runs lists of the operations that `bindings.py` describes."""

import ctypes
import weakref
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from shardline.backends.batch import PAGE_TOKENS
from shardline.backends.cpu import bindings, ffi
from shardline.backends.interface import CacheShape
from shardline.errors import Problem
from shardline.hardware import host

if bindings.PAGE_TOKENS != PAGE_TOKENS:
    raise ImportError(f"a page has {PAGE_TOKENS} tokens, but the kernels take {bindings.PAGE_TOKENS}")

# As --cpu-level names them.
_LEVELS = {level.name.lower().replace("_", "-"): level for level in bindings.Level}
DTYPES: dict[torch.dtype, bindings.Dtype] = {getattr(torch, dtype.name.lower()): dtype for dtype in bindings.Dtype}
BARRIER_BYTES = 64  # for each process


def padded(width: int) -> int:
    return -(-width // bindings.ALIGN) * bindings.ALIGN


class Program:
    """Operations in the form that the kernels take: pairs of a tag and an address."""

    def __init__(
        self, operations: Sequence[ctypes.Structure], tags: Sequence[type[ctypes.Structure]] = bindings.OPERATIONS
    ) -> None:
        self.operations = operations
        words = [word for op in operations for word in (tags.index(type(op)), ctypes.addressof(op))]
        self._words = (ctypes.c_size_t * len(words))(*words)
        self.address = ctypes.addressof(self._words)

    def tasks(self) -> list[int]:
        """How many each operation has, for the step that their inputs now hold."""
        tasks = (ctypes.c_size_t * len(self.operations))()
        _library().shardline_count_tasks(self.address, len(tasks), ctypes.addressof(tasks))
        return list(tasks)


@cache
def _library() -> bindings.Library:
    remedy = "Reinstall Shardline, or pass --disable-custom-kernels"
    try:
        library = ffi.open_library()
        expected = ffi.bindings_of(library)
    except (OSError, AttributeError) as error:  # no library, or no such function in it
        raise Problem(f"The CPU kernels do not load: {error}", remedy) from error
    if Path(bindings.__file__).read_text() != expected:
        cause = "The CPU kernels do not load: they were built for other bindings"
        raise Problem(cause, f"{remedy}. In a checkout, run scripts/generate-bindings")
    return bindings.Library(library)


def available_levels() -> tuple[str, ...]:
    return tuple(name for name, level in _LEVELS.items() if _library().shardline_has_level(level))


def fastest_level() -> str:
    """By rule and not by timing, because the level decides an answer's last bits.

    Intel's bfloat16 dot product does half the operations a second of its float32 multiply-add; AMD's does more.
    """
    return [level for level in available_levels() if not (level == "avx512-bf16" and host.is_intel())][-1]


def barrier(address: int, count: int, own: int, number: int) -> bool:
    """Whether all `count` processes reached the barrier with that `number` soon. If not, call again."""
    return _library().shardline_barrier(address, count, own, number)


class Engine:
    """The kernels of one level and dtype, with their threads. For one caller at a time."""

    def __init__(self, level: str, dtype: torch.dtype, threads: int) -> None:
        if level not in (levels := available_levels()):
            raise Problem(f"This CPU lacks the vector level {level}", f"Set --cpu-level to one of {', '.join(levels)}")
        self.threads = threads
        self._library = _library()
        self._handle = self._library.shardline_engine_new(_LEVELS[level], DTYPES[dtype], threads)
        if self._handle is None:
            raise Problem(f"The system refuses to start {threads} threads", "Lower --cpu-threads")
        weakref.finalize(self, self._library.shardline_engine_free, self._handle)

    def lay_out(self, weight: bindings.Weight) -> bool:
        """Whether this engine has a format for it."""
        self._library.shardline_lay_out(self._handle, ctypes.addressof(weight))
        return bool(weight.chunks)

    def has(self, weight_type: bindings.WeightType) -> bool:
        return self.lay_out(bindings.Weight(columns=bindings.ALIGN, group=bindings.ALIGN, weight_type=weight_type))

    def slot_bytes(self, cache: CacheShape) -> int:
        """What one layer takes of a page."""
        return cache.kv_heads * self._library.shardline_head_bytes(
            self._handle, cache.head_size, bool(cache.latent_size)
        )

    def page_bytes(self, cache: CacheShape) -> int:
        return max(shape.slots * self.slot_bytes(shape) for shape in cache.shapes)

    def run(self, program: Program) -> None:
        self._library.shardline_run(self._handle, program.address, len(program.operations))
