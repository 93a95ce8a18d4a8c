"""The kernels' C interface. Each structure mirrors the one of its name in `server/kernels`, which documents it."""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import Structure, c_bool, c_double, c_float, c_int32, c_size_t, c_uint8, c_uint32, c_void_p
from pathlib import Path

import torch

from shardline.backends.interface import CacheShape
from shardline.errors import Problem

LEVELS = ("portable", "avx2", "avx512", "avx512-vnni", "avx512-bf16")
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
CODES = ("dense", "squeezed", "int4", "int8", "nf4", "fp8")
FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu", "soft_cap")
ALIGN = 32
STREAMS = 4
RANK_BLOCK = 4
BLOCK_KEYS = 256


def padded(width: int) -> int:
    return -(-width // ALIGN) * ALIGN


class Rows(Structure):
    _fields_ = (("count", c_size_t), ("adapters", c_void_p), ("runs", c_void_p), ("run_count", c_size_t))


class Piece(Structure):
    _fields_ = (
        ("down", c_void_p),
        ("up", c_void_p),
        ("keep", c_void_p),
        ("shift", c_void_p),
        ("rank", c_size_t),
        ("column", c_size_t),
        ("width", c_size_t),
    )


class Pieces(Structure):
    _fields_ = (("pieces", c_void_p), ("count", c_size_t))


class Matrix(Structure):
    _fields_ = (("data", c_void_p), ("rows", c_void_p), ("width", c_size_t))


class Weight(Structure):
    _fields_ = (
        ("format", c_void_p * 2),
        ("units", c_size_t),
        ("unit_bytes", c_size_t),
        ("streams", c_void_p * STREAMS),
        ("keys", c_void_p),
        ("outputs", c_size_t),
        ("columns", c_size_t),
        ("order", c_void_p),
        ("group", c_size_t),
        ("code", c_uint32),
        ("scales", c_uint32),
        ("zero", c_int32),
    )

    def stream_bytes(self, outputs: int) -> int:
        return int(-(-padded(outputs) // ALIGN * self.units // STREAMS) * self.unit_bytes)


class Key(Structure):
    _fields_ = (("table", c_uint8 * 16), ("exceptions", c_size_t), ("count", c_size_t))


class Source(Structure):
    _fields_ = (
        ("values", c_void_p),
        ("scales", c_void_p),
        ("zeros", c_void_p),
        ("first", c_size_t),
        ("rows", c_size_t),
    )


class NormWeights(Structure):
    _fields_ = (("weight", c_void_p), ("bias", c_void_p), ("site", c_size_t), ("eps", c_float), ("centered", c_bool))


class Paged(Structure):
    _fields_ = (
        ("qkv", Matrix),
        ("cos_sin", Matrix),
        ("spans", c_void_p),
        ("teams", c_void_p),
        ("team_count", c_void_p),
        ("tables", c_void_p),
        ("cache", c_void_p),
        ("page_bytes", c_size_t),
        ("heads", c_size_t),
        ("kv_heads", c_size_t),
        ("head_size", c_size_t),
    )


class Draw(Structure):
    _fields_ = (
        ("temperature", c_float),
        ("top_k", c_uint32),
        ("top_p", c_float),
        ("typical_p", c_float),
        ("uniform", c_double),
    )


class Chain(Structure):
    _fields_ = (("ops", c_void_p), ("count", c_size_t), ("rows", c_void_p), ("rows_per_task", c_size_t))


class Survey(Structure):
    _fields_ = (("values", c_void_p), ("strips", c_size_t), ("columns", c_size_t), ("keys", c_void_p))


class Pack(Structure):
    _fields_ = (("source", Source), ("weight", Weight))


class Embed(Structure):
    _fields_ = (
        ("table", Weight),
        ("first", c_size_t),
        ("ids", c_void_p),
        ("offset", c_size_t),
        ("site", c_size_t),
        ("scale", c_float),
        ("out", Matrix),
    )


class Stage(Structure):
    _fields_ = (("x", Matrix), ("weight", Weight), ("staged", c_void_p))


class Linear(Structure):
    _fields_ = (
        ("staged", c_void_p),
        ("weight", Weight),
        ("bias", c_void_p),
        ("first", c_size_t),
        ("out", Matrix),
        ("next", c_void_p),
    )


class Add(Structure):
    _fields_ = (("x", Matrix), ("y", Matrix), ("out", Matrix))


class Gather(Structure):
    _fields_ = (("x", Matrix), ("index", c_void_p), ("out", Matrix))


class Norm(Structure):
    _fields_ = (("x", Matrix), ("weights", c_void_p), ("out", Matrix))


class Activate(Structure):
    _fields_ = (("x", Matrix), ("function", c_uint32), ("cap", c_float), ("out", Matrix))


class Turns(Structure):
    _fields_ = (("angles", Matrix), ("scale", c_float), ("out", Matrix))


class CacheWrite(Structure):
    _fields_ = (("paged", Paged), ("key_norm", c_void_p))


class Attend(Structure):
    _fields_ = (
        ("paged", Paged),
        ("query_norm", c_void_p),
        ("window", c_size_t),
        ("scale", c_float),
        ("soft_cap", c_float),
        ("out", Matrix),
        ("wanted", c_void_p),
        ("wanted_rows", c_void_p),
    )


class CrossAttend(Structure):
    _fields_ = (("attend", Attend), ("views", c_void_p), ("offset", c_size_t))


class Adapt(Structure):
    _fields_ = (("x", Matrix), ("site", c_size_t), ("out", Matrix))


class Blend(Structure):
    _fields_ = (
        ("x", Matrix),
        ("y", Matrix),
        ("flags", c_void_p),
        ("flag", c_uint8),
        ("keep", c_float),
        ("scale", c_float),
        ("out", Matrix),
    )


class Sample(Structure):
    _fields_ = (("logits", Matrix), ("draws", c_void_p), ("tokens", c_void_p), ("logprobs", c_void_p))


OPERATIONS = (Chain, Survey, Pack, Linear, Adapt, Sample, CacheWrite, Attend, CrossAttend)
ROW_OPERATIONS = (Embed, Stage, Add, Gather, Blend, Norm, Activate, Turns)


class Program:
    """Operations in the form that the kernels take: pairs of a tag and an address."""

    def __init__(self, operations: Sequence[Structure], kinds: Sequence[type[Structure]] = OPERATIONS) -> None:
        self.operations = operations
        words = [word for op in operations for word in (kinds.index(type(op)), ctypes.addressof(op))]
        self.words = (c_size_t * len(words))(*words)


def _library() -> ctypes.CDLL:
    path = Path(__file__).with_name("libshardline_kernels.so")
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        remedy = "Reinstall Shardline, or pass --disable-custom-kernels"
        raise Problem(f"The CPU kernels do not load: {error}", remedy) from error
    library.shardline_engine_new.argtypes = (c_uint32, c_uint32, c_size_t)
    library.shardline_engine_new.restype = c_void_p
    library.shardline_engine_free.argtypes = (c_void_p,)
    library.shardline_lay_out.argtypes = (c_void_p, c_void_p)
    library.shardline_head_bytes.argtypes = (c_void_p, c_size_t)
    library.shardline_head_bytes.restype = c_size_t
    library.shardline_run.argtypes = (c_void_p, c_void_p, c_size_t)
    return library


def available_levels() -> tuple[str, ...]:
    return LEVELS[: _library().shardline_best_level() + 1]


class Engine:
    """The kernels of one level and dtype, with their threads. For one caller at a time."""

    def __init__(self, level: str, dtype: torch.dtype, threads: int) -> None:
        if level not in (levels := available_levels()):
            raise Problem(f"This CPU lacks the vector level {level}", f"Set --cpu-level to one of {', '.join(levels)}")
        self.threads = threads
        self._library = _library()
        self._handle = self._library.shardline_engine_new(LEVELS.index(level), DTYPES.index(dtype), threads)
        if self._handle is None:
            raise Problem(f"The system refuses to start {threads} threads", "Lower --cpu-threads")
        weakref.finalize(self, self._library.shardline_engine_free, self._handle)

    def lay_out(self, weight: Weight) -> bool:
        """Whether this engine has a format for it."""
        self._library.shardline_lay_out(self._handle, ctypes.addressof(weight))
        return bool(weight.units)

    def slot_bytes(self, cache: CacheShape) -> int:
        """What one layer takes of a page."""
        return cache.kv_heads * int(self._library.shardline_head_bytes(self._handle, cache.head_size))

    def run(self, program: Program) -> None:
        self._library.shardline_run(self._handle, program.words, len(program.operations))
