"""The two file formats of weights. Each lists its tensors without reading them, and reads one at a time."""

import json
import math
import os
import pickle
import struct
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from shardline.checkpoint.config_files import refuse_lfs_pointer, unreadable
from shardline.errors import Problem, describe
from shardline.quantization.stored import BlockReader, Shape, StoredTensor

_SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_PAGE_BYTES = 4096  # a disk gives no less, so a shorter gap between rows is read with them
_FETCH_AGAIN = "Download or copy that file again"
# Some quantized formats keep a matrix's shape in a small tensor. Those are read with the headers, which may be remote.
_DESCRIPTIONS = (".weight_shape", ".quant_state.bitsandbytes__nf4")
_MAX_DESCRIPTION_VALUES = 1 << 12


def list_tensors(file: BinaryIO, path: Path) -> list[StoredTensor]:
    """`file` may be remote. The tensors can be read once it is at `path`."""
    refuse_lfs_pointer(file.read(64), path)
    size = file.seek(0, 2)
    file.seek(0)
    return _list_safetensors(file, path, size) if path.suffix == ".safetensors" else _list_pickle(file, path)


def _list_safetensors(file: BinaryIO, path: Path, size: int) -> list[StoredTensor]:
    def check_size(needed: int) -> None:
        if size < needed:
            raise Problem(f"{path} is truncated: it has {size} bytes and needs at least {needed}", _FETCH_AGAIN)

    # Opened at the first read. Not mapped: what has been read through a mapping stays resident while that lives.
    opened = cache(partial(safe_open, path, framework="pt", backend="pread"))
    check_size(8)
    (header_size,) = struct.unpack("<Q", file.read(8))
    try:
        if header_size > _MAX_HEADER_BYTES:
            raise ValueError(f"its header claims {header_size} bytes")
        check_size(8 + header_size)
        entries = {name: entry for name, entry in json.loads(file.read(header_size)).items() if name != "__metadata__"}
        end = 8 + header_size + max((entry["data_offsets"][1] for entry in entries.values()), default=0)
        check_size(end)
        if size > end:
            raise ValueError(f"{size - end} bytes follow its last tensor")
        tensors = []
        for name, entry in entries.items():
            shape, dtype = tuple(entry["shape"]), _SAFETENSORS_DTYPES[entry["dtype"]]
            start, stop = entry["data_offsets"]
            if stop - start != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"{name} has {stop - start} bytes, which does not fit its shape")
            # The library reads a whole tensor for each slice of it.
            rows = BlockReader(partial(_read_block, path, 8 + header_size + start, shape, dtype))
            tensor = StoredTensor(name, shape, dtype, partial(_read_safetensor, opened, path, name), rows)
            tensors.append(_with_description(tensor, file, path, 8 + header_size + start))
        return tensors
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Problem(f"{path} is not a readable safetensors file ({describe(error)})", _FETCH_AGAIN) from error


def _read_safetensor(opened: Callable[[], Any], path: Path, name: str) -> Tensor:
    try:
        tensor: Tensor = opened().get_tensor(name)
    except Exception as error:
        raise Problem(f"Cannot read {name} from {path} ({describe(error)})", _FETCH_AGAIN) from error
    return tensor


def _list_pickle(file: BinaryIO, path: Path) -> list[StoredTensor]:
    if file.read(1) == pickle.PROTO:
        raise Problem(
            f"{path} is a bare pickle, as torch saved before 1.6, and cannot be read without the risk of running code",
            "If you trust it, load it with `torch.load(..., weights_only=False)` and save it again with `torch.save`",
        )
    if not zipfile.is_zipfile(file):
        raise Problem(f"{path} is truncated: its archive has no end", _FETCH_AGAIN)
    file.seek(0)
    tensors = []
    for name, like in _unpickle(file, path).items():
        storage: Any = like.untyped_storage()
        start, shape = storage._checkpoint_offset + int(like.storage_offset()) * like.itemsize, tuple(like.shape)
        rows = BlockReader(partial(_read_block, path, start, shape, like.dtype)) if like.is_contiguous() else None
        tensor = StoredTensor(name, shape, like.dtype, partial(_read_view, path, start, like), rows)
        tensors.append(_with_description(tensor, file, path, start))
    return tensors


def _unpickle(file: BinaryIO, path: Path) -> dict[str, Tensor]:
    """Tensors without values, which know where in the file theirs are."""
    try:
        with warnings.catch_warnings(action="ignore"):
            state: Any = torch.load(file, map_location="meta", weights_only=True)
    except pickle.UnpicklingError as error:
        raise Problem(
            f"{path} holds pickled objects other than tensors, or is damaged; loading it could run code",
            "Save the model with `save_pretrained`, or save only its `state_dict()`",
        ) from error
    except Exception as error:
        raise Problem(f"{path} is truncated or damaged ({describe(error, 200)})", _FETCH_AGAIN) from error
    for wrapper in ("state_dict", "module", "model"):
        if isinstance(state, dict) and isinstance(state.get(wrapper), dict):
            state = state[wrapper]
    if not isinstance(state, dict):
        raise Problem(f"{path} holds a {type(state).__name__}, not named tensors", "Save the model's `state_dict()`")
    return {str(name): value for name, value in state.items() if isinstance(value, Tensor)}


def _read_view(path: Path, start: int, like: Tensor) -> Tensor:
    """Reads only the bytes under a tensor: a ZeRO merge saves them all as views of one huge storage."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
    return read_values(path, start, extent, like.dtype).as_strided(like.shape, like.stride())


def _read_rows(path: Path, start: int, shape: Shape, dtype: torch.dtype, index: slice) -> Tensor:
    rows, width = range(shape[0])[index], math.prod(shape[1:])
    values = read_values(path, start + rows.start * width * dtype.itemsize, len(rows) * width, dtype)
    return values.view(len(rows), *shape[1:])


def _read_block(path: Path, start: int, shape: Shape, dtype: torch.dtype, *index: slice) -> Tensor:
    """`index` slices the leading dimensions. Each run of values that lie together takes one read."""
    ranges = [range(size)[own] for size, own in zip(shape, index, strict=False)]
    strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(ranges))]
    if len(ranges) == 1:
        return _read_rows(path, start, shape, dtype, index[0])
    if (shape[len(ranges) - 1] - len(ranges[-1])) * strides[-1] < _PAGE_BYTES and len(ranges[-2]) > 1:
        return _read_block(path, start, shape, dtype, *index[:-1])[*[slice(None)] * (len(index) - 1), index[-1]]
    offsets = np.array(start + ranges[-1].start * strides[-1])
    for own, stride in zip(ranges[:-1], strides, strict=False):
        offsets = np.add.outer(offsets, np.arange(own.start, own.stop) * stride)
    data = torch.empty(offsets.size, len(ranges[-1]) * strides[-1], dtype=torch.uint8)
    try:
        with path.open("rb") as file:
            for run, offset in zip(data.numpy(), offsets.ravel().tolist(), strict=True):
                if os.preadv(file.fileno(), [run], offset) != len(run):  # one call may give less than there is
                    run[:] = _fill(file, path, offset, len(run), torch.uint8).numpy()
    except OSError as error:
        raise unreadable(path, error) from error
    return data.flatten().view(dtype).view(*map(len, ranges), *shape[len(ranges) :])


def _with_description(tensor: StoredTensor, file: BinaryIO, path: Path, start: int) -> StoredTensor:
    if not tensor.name.endswith(_DESCRIPTIONS) or tensor.count > _MAX_DESCRIPTION_VALUES:
        return tensor
    return replace(tensor, read=_fill(file, path, start, tensor.count, tensor.dtype).view(tensor.shape).clone)


def read_values(path: Path, start: int, count: int, dtype: torch.dtype) -> Tensor:
    try:
        with path.open("rb") as file:
            return _fill(file, path, start, count, dtype)
    except OSError as error:
        raise unreadable(path, error) from error


def _fill(file: Any, path: Path, start: int, count: int, dtype: torch.dtype) -> Tensor:
    data = torch.empty(count * dtype.itemsize, dtype=torch.uint8)
    file.seek(start)
    if file.readinto(data.numpy().data) != len(data):
        raise Problem(f"{path} is truncated: a tensor reaches past its end", _FETCH_AGAIN)
    return data.view(dtype)
