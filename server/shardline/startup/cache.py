"""The start-up cache: what a native text model's config files come to, so that a second start needs no transformers."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import resources
from importlib.util import find_spec
from pathlib import Path

import msgspec
from loguru import logger

from shardline.checkpoint.names import TensorNames
from shardline.checkpoint.options import CheckpointOptions
from shardline.models.spec import ModelSpec

_KEPT = 16
_PACKAGES = ("transformers", "tokenizers", "msgspec")


@dataclass(frozen=True)
class CachedStartup:
    spec: ModelSpec
    names: TensorNames
    tokens: int  # that the tokenizer has
    description: bytes  # a serialized `pb.Description`

    @property
    def native(self) -> tuple[ModelSpec, TensorNames]:
        return self.spec, self.names


def entry_path(files: Mapping[str, Path], options: CheckpointOptions) -> Path | None:
    """Named for all that an entry depends on. `None` if that is more than the checkpoint's config `files`."""
    elsewhere = (options.tokenizer, options.tokenizer_config, options.chat_template, options.processor)
    if any(elsewhere) or options.overrides or options.trust_remote_code or "config.json" not in files:
        return None
    packages = [spec.origin for name in _PACKAGES if (spec := find_spec(name)) and spec.origin]
    code = [*map(Path, packages), *sorted(Path(str(resources.files("shardline"))).rglob("*.py"))]
    key = hashlib.blake2b(repr((options.rope_scaling, options.rope_factor)).encode(), digest_size=20)
    try:
        key.update(repr([(str(path), path.stat().st_mtime_ns, path.stat().st_size) for path in code]).encode())
        for file, path in sorted(files.items()):
            key.update(os.fsencode(file) + hashlib.blake2b(path.read_bytes()).digest())
        home = os.environ.get("HF_HOME") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    except (OSError, RuntimeError):  # the full start says what is wrong with a file, and needs no home
        return None
    return Path(os.path.expanduser(home), "shardline", key.hexdigest())  # noqa: PTH111


def load(entry: Path) -> CachedStartup | None:
    try:
        digest, _, content = entry.read_bytes().partition(b"\n")
    except OSError:
        return None
    if digest != _digest(content):
        return None
    with suppress(OSError):
        entry.touch()
    return msgspec.msgpack.decode(content, type=CachedStartup)


def store(startup: CachedStartup, entry: Path) -> None:
    content = msgspec.msgpack.encode(startup)
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        # A reader that comes too early finds the digest wrong, and so a miss.
        entry.write_bytes(_digest(content) + b"\n" + content)
        entries = (path for path in entry.parent.iterdir() if len(path.name) == len(entry.name) and path.is_file())
        for old in sorted(entries, key=lambda path: path.stat().st_mtime)[:-_KEPT]:
            old.unlink()
    except OSError as error:
        logger.debug(f"The next start will be no quicker: {error}")


def _digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=16).hexdigest().encode()
