"""What the shard tells the launcher: one JSON object a line on standard output.

Only the standard library is used here, so that a broken installation can still say what is broken.
"""

import errno
import json
import os
import sys
import traceback
from typing import NoReturn

from shardline.errors import Problem, describe


class Reporter:
    def __init__(self) -> None:
        # Take the pipe for ourselves; whatever else prints goes to standard error.
        self._pipe = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)

    def log(self, level: str, message: str) -> None:
        self._send({"log": {"level": level, "message": message}})

    def fail(self, error: BaseException) -> NoReturn:
        problem, trace = explain(error)
        self._send({"failure": {"cause": problem.cause, "remedy": problem.remedy, "traceback": trace}})
        sys.stderr.flush()
        os._exit(1)

    def _send(self, record: dict[str, dict[str, str | None]]) -> None:
        # A path that is not UTF-8 holds lone surrogates, which JSON readers refuse.
        self._pipe.write(json.dumps(record, ensure_ascii=False).encode(errors="replace").decode() + "\n")


def explain(error: BaseException) -> tuple[Problem, str | None]:
    """With a traceback if it is our bug."""
    if (problem := _known_cause(error)) is not None:
        return problem, None
    bug = Problem(f"The shard hit a bug: {describe(error)}", "Please report it, with the traceback in the log")
    return bug, "".join(traceback.format_exception(error))


def _known_cause(error: BaseException) -> Problem | None:
    if isinstance(error, Problem):
        return error
    if _is_disk_full(error):
        return Problem(
            f"The disk is full ({describe(error)})",
            f"Free some space in {os.environ.get('TMPDIR') or '/tmp'}, or set TMPDIR to another folder",
        )
    if (failed := _failed_import(error)) is not None:
        return Problem(
            f"An import failed in the shard: {failed}",
            f"Repair that package in the environment of {sys.executable}, and check PYTHONPATH",
        )
    out_of_memory = isinstance(error, RuntimeError) and ("out of memory" in str(error) or "t allocate" in str(error))
    if out_of_memory or isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return Problem(
            f"The shard ran out of memory ({describe(error)})",
            "Free some, or lower --max-batch-total-tokens or --max-batch-prefill-tokens",
        )
    if isinstance(error, OSError) and error.filename is not None:
        return Problem(
            f"Cannot use {error.filename}: {error.strerror}", "Check that path, its permissions and its disk"
        )
    return None


def _is_disk_full(error: BaseException) -> bool:
    """Of a write that names no file, or of `tempfile` when it can write in none of its folders."""
    if not isinstance(error, OSError):
        return error.__cause__ is not None and _is_disk_full(error.__cause__)
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT) and error.filename is None
    return is_full or "No usable temporary directory" in str(error)


def _failed_import(error: BaseException) -> str | None:
    """The error at the bottom of a failed import, which lazy importers wrap in vaguer ones of their own."""
    importing = isinstance(error, ImportError)
    while isinstance(error, ImportError) and error.__cause__ is not None:
        error = error.__cause__
    # The outermost frame is the entry script; any other at module level is a module being imported.
    modules = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if frame.name == "<module>"]
    if not importing and not modules:
        return None
    return describe(error) + (f" (in {modules[-1].filename})" if modules else "")
