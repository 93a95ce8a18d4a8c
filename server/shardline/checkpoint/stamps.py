"""Notices when a weight file is overwritten, so that no model is made of two checkpoints' tensors."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, ParamSpec

from torch import Tensor

from shardline.errors import Problem
from shardline.quantization.stored import BlockReader, StoredTensor

_Arguments = ParamSpec("_Arguments")


class Stamp(NamedTuple):
    """Hashing the content instead would take as long as loading it."""

    size: int
    modified_ns: int


def stamp(path: Path) -> Stamp | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return Stamp(status.st_size, status.st_mtime_ns)


def check_unchanged(path: Path, listed: Stamp | None) -> None:
    if stamp(path) not in (listed, None):
        raise Problem(f"{path} has changed since it was opened", "Wait until it is written, and load it again")


def guarded(tensors: Iterable[StoredTensor], path: Path, listed: Stamp | None) -> list[StoredTensor]:
    """Reading fails once the file has changed. Some adapters read the base's tensors long after the start."""

    def checking(read: Callable[_Arguments, Tensor]) -> Callable[_Arguments, Tensor]:
        def checked(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> Tensor:
            values = read(*arguments, **named)
            check_unchanged(path, listed)
            return values

        return checked

    def guard(tensor: StoredTensor) -> StoredTensor:
        rows = tensor.read_rows
        rows = BlockReader(checking(rows.read)) if isinstance(rows, BlockReader) else rows and checking(rows)
        return replace(tensor, read=checking(tensor.read), read_rows=rows)

    return [guard(tensor) for tensor in tensors]
