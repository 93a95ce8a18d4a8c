"""The one kind of error that is the user's to fix. Any other exception is our bug."""

from collections.abc import Iterable


class Problem(Exception):
    """Why the server cannot start, and what to do about it. Both are sentences without the full stop."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}. {remedy}.")
        self.cause = cause
        self.remedy = remedy


def describe(error: BaseException, limit: int = 400) -> str:
    """Another library's error, on one line."""
    text = " ".join(str(error).split()).rstrip(".")
    return f"{type(error).__name__}: {text[:limit]}{'…' if len(text) > limit else ''}"


def some(names: Iterable[str], most: int = 4) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:most]) + (f" and {len(ordered) - most} more" if len(ordered) > most else "")


def size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
