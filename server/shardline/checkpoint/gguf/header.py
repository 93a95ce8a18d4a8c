"""A GGUF file's metadata and its list of tensors."""

import struct
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import gguf
import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardline.checkpoint.config_files import refuse_lfs_pointer, unreadable
from shardline.checkpoint.gguf.tensor import FETCH_AGAIN, GgufTensor, corrupt
from shardline.checkpoint.source import Source
from shardline.checkpoint.stamps import stamp
from shardline.errors import Problem, describe

_T = TypeVar("_T")
_LENGTH = struct.Struct("<Q")
# How much of a remote file is fetched in search of the header's end.
_REMOTE_BYTES = (1 << 20, 1 << 23, 1 << 25, 1 << 27)
_LARGEST_SIZE = 1 << 20


@dataclass(frozen=True)
class Metadata:
    """Its methods raise ValueError if a value is missing and has no default, or is of the wrong type."""

    values: Mapping[str, Any]
    prefix: str = ""

    def within(self, prefix: str) -> "Metadata":
        return Metadata(self.values, f"{prefix}.")

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.values

    def get(self, key: str, kind: type[_T], default: _T | None = None) -> _T:
        value = self.values.get(self.prefix + key, default)
        if value is None:
            raise ValueError(f"{self.prefix}{key} is missing")
        if not isinstance(value, kind) or (isinstance(value, float) and not np.isfinite(value)):
            raise ValueError(f"{self.prefix}{key} is {str(value)[:40]!r}")
        return value

    def optional(self, key: str, kind: type[_T]) -> _T | None:
        return self.get(key, kind) if key in self else None

    def size(self, key: str, default: int | None = None) -> int:
        """The largest, if each layer has its own."""
        return max(self.sizes(key, 1, default))

    def sizes(self, key: str, layers: int, default: int | None = None) -> list[int]:
        """Each layer's."""
        is_list = isinstance(self.values.get(self.prefix + key), list)
        sizes = self.get(key, list) if is_list else [self.get(key, int, default)] * layers
        if len(sizes) < layers or not all(isinstance(size, int) and 0 <= size <= _LARGEST_SIZE for size in sizes):
            raise ValueError(f"{self.prefix}{key} is {sizes[:4]}")
        return sizes


def read_headers(source: Source, files: Sequence[str]) -> tuple[Metadata, dict[str, GgufTensor]]:
    """Of one file, or of all parts of a split one. None is downloaded."""
    folder = source.fetch([])
    headers = [_read(source, file, folder / file) for file in files]
    first, tensors = headers[0][0], {tensor.name: tensor for _, own in headers for tensor in own}
    for number, (file, (metadata, _)) in enumerate(zip(files, headers, strict=True)):
        stated = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if stated != (number, len(files)):
            raise Problem(
                f"{folder / file} says that it is part {stated[0]} of {stated[1]}, counting from 0, "
                f"but by its name it is part {number} of {len(files)}",
                "Give the parts the names that they were written with, such as model-00001-of-00002.gguf",
            )
    if len(tensors) != (count := first.get("split.tensors.count", sum(len(own) for _, own in headers))):
        raise Problem(
            f"{folder / files[0]} and its other parts hold {len(tensors)} tensors where {count} are expected",
            "Download all parts of one model again",
        )
    return Metadata(first), tensors


class _Reader(gguf.GGUFReader):
    """The package's own takes seconds for a vocabulary, as it makes an array of each entry. It also trusts lengths."""

    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        if (end := int(offset) + np.dtype(dtype).itemsize * int(count)) > len(self.data):
            raise EOFError(end)
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[gguf.GGUFValueType]]:
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = gguf.GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if kind == gguf.GGUFValueType.STRING:
            values, end = self._strings(start, count)
        else:
            values = self._get(start, self.gguf_scalar_to_np[kind], count)
            end = start + values.nbytes
        return end - orig_offs, [values], [0], [gguf.GGUFValueType.ARRAY, kind]

    def _strings(self, end: int, count: int) -> tuple[NDArray[Any], int]:
        self._get(end, np.uint64, count)
        data, strings = self.data.data, []
        for _ in range(count):
            start = end + _LENGTH.size
            if start > len(data) or (end := start + _LENGTH.unpack_from(data, end)[0]) > len(data):
                raise EOFError(max(start, end))
            strings.append(str(data[start:end], "utf-8"))
        return np.array(strings, object), end


def _read(source: Source, name: str, path: Path) -> tuple[dict[str, Any], list[GgufTensor]]:
    listed, size = stamp(path), 0
    try:
        with source.open(name) as file:
            refuse_lfs_pointer(start := file.read(64), path)
            if not b"GGUF".startswith(start[:4]):
                raise Problem(f"{path} is not a GGUF file: it starts with {start[:16]!r}", FETCH_AGAIN)
            if (size := file.seek(0, 2)) < 4:
                raise EOFError(4)
            reader = _Reader(path) if listed else _read_remote(file, size)
        _check_extents(reader)
        metadata = {key: _value(field) for key, field in reader.fields.items()}
    except OSError as error:
        raise unreadable(path, error) from error
    except EOFError as error:
        cause = f"{path} is truncated or corrupt: it has {size} bytes and needs at least {error}"
        raise Problem(cause, FETCH_AGAIN) from error
    except (ArithmeticError, LookupError, ValueError) as error:
        if "GGMLQuantizationType" in str(error):
            raise Problem(
                f"{path} is corrupt, or has a type of tensor that the gguf package lacks ({describe(error)})",
                f"{FETCH_AGAIN}, or serve another quantization",
            ) from error
        raise corrupt(path, describe(error, 200)) from error
    return metadata, [
        GgufTensor(t.name, t.tensor_type, tuple(reversed(t.shape.tolist())), path, listed, t.data_offset)
        for t in reader.tensors
    ]


def _read_remote(file: BinaryIO, size: int) -> _Reader:
    """The package maps a local file. It gets a sparse one, of which only the start is filled in."""
    with tempfile.NamedTemporaryFile() as copy:
        copy.truncate(size)
        file.seek(0)
        for length in _REMOTE_BYTES:
            copy.write(file.read(length - copy.tell()))
            copy.flush()
            try:
                if (reader := _Reader(copy.name)).data_offset <= length:
                    return reader
            except (ArithmeticError, EOFError, LookupError, ValueError):
                if length >= min(size, _REMOTE_BYTES[-1]):
                    raise
    raise ValueError(f"its header is longer than {length} bytes")


def _check_extents(reader: _Reader) -> None:
    """Tensors follow each other, with only padding between them. A wrong offset, shape or type breaks that."""
    extents = sorted((t.data_offset, t.data_offset + int(t.n_bytes), t.name) for t in reader.tensors)
    for (_, end, _), (start, stop, name) in pairwise([(0, int(reader.data_offset), ""), *extents]):
        if start != end + -end % int(reader.alignment) or stop == start:
            raise ValueError(f"{name} does not start where the tensor before it ends")
    if extents and (spare := len(reader.data) - extents[-1][1]) >= reader.alignment:
        raise ValueError(f"{spare} bytes follow its last tensor")


def _value(field: gguf.ReaderField) -> Any:
    if field.types[0] == gguf.GGUFValueType.ARRAY:
        return field.parts[-1].tolist()
    # The shortest decimal that gives these 32 bits is what the config had.
    return float(str(field.parts[-1][0])) if field.types[0] == gguf.GGUFValueType.FLOAT32 else field.contents()
