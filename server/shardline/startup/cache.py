"""What a native text model's side files come to, kept between starts so that a second one needs no transformers."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from loguru import logger

import shardline
from shardline.checkpoint.names import TensorNames
from shardline.checkpoint.options import CheckpointOptions
from shardline.layers.rotary import Rope
from shardline.models.spec import LayerSpec, ModelSpec

_KEPT = 16


@dataclass(frozen=True)
class CachedStartup:
    spec: ModelSpec
    names: TensorNames
    tokens: int  # that the tokenizer has
    switch: int | None  # the length past which ropes have their one other set of frequencies
    description: bytes  # the planner's own

    @property
    def native(self) -> tuple[ModelSpec, TensorNames]:
        return self.spec, self.names


def entry_path(files: Mapping[str, Path], options: CheckpointOptions) -> Path | None:
    """Named for all that an outline depends on. `None` if that is more than the checkpoint's side `files`."""
    elsewhere = (options.tokenizer, options.tokenizer_config, options.chat_template, options.processor)
    if any(elsewhere) or options.trust_remote_code or "config.json" not in files:
        return None
    packages = [spec.origin for name in ("transformers", "tokenizers") if (spec := find_spec(name)) and spec.origin]
    code = [
        *map(Path, packages),
        *sorted(Path(shardline.__file__).parent.rglob("*.py")),
    ]
    key = hashlib.blake2b(repr((options.rope_scaling, options.rope_factor)).encode(), digest_size=20)
    try:
        key.update(repr([(str(path), path.stat().st_mtime_ns, path.stat().st_size) for path in code]).encode())
        for file, path in sorted(files.items()):
            key.update(os.fsencode(file) + hashlib.blake2b(path.read_bytes()).digest())
        home = os.environ.get("HF_HOME") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    except (OSError, RuntimeError):  # the full start says what is wrong with a file, and needs no home
        return None
    return Path(os.path.expanduser(home), "shardline", key.hexdigest())  # noqa: PTH111


def load(place: Path) -> CachedStartup | None:
    try:
        digest, _, content = place.read_bytes().partition(b"\n")
    except OSError:
        return None
    if digest != _digest(content):
        return None
    with suppress(OSError):
        place.touch()
    header, _, description = content.partition(b"\n")
    fields = json.loads(header)
    ropes = [_rope(*rope) for rope in fields.pop("ropes")]
    spec: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in fields.pop("spec").items()
    }
    spec["layers"] = tuple(
        LayerSpec(**layer | {"rope": None if layer["rope"] is None else ropes[layer["rope"]]})
        for layer in spec["layers"]
    )
    names = TensorNames(**fields.pop("names"))
    return CachedStartup(ModelSpec(**spec), names, description=description, **fields)


def store(outline: CachedStartup, place: Path) -> None:
    ropes, lengths = list(outline.spec.ropes), (0, 0 if outline.switch is None else outline.switch + 1)
    layers = [
        asdict(replace(layer, rope=None)) | {"rope": None if layer.rope is None else ropes.index(layer.rope)}
        for layer in outline.spec.layers
    ]
    fields = {
        "spec": asdict(replace(outline.spec, layers=())) | {"layers": layers},
        "ropes": [([rope.frequencies(length).tolist() for length in lengths], rope.scale, rope.axes) for rope in ropes],
        "names": asdict(outline.names),
        "tokens": outline.tokens,
        "switch": outline.switch,
    }
    content = json.dumps(fields).encode() + b"\n" + outline.description
    try:
        place.parent.mkdir(parents=True, exist_ok=True)
        # A reader that comes too early finds the digest wrong, and so a miss.
        place.write_bytes(_digest(content) + b"\n" + content)
        entries = (path for path in place.parent.iterdir() if len(path.name) == len(place.name) and path.is_file())
        for old in sorted(entries, key=lambda path: path.stat().st_mtime)[:-_KEPT]:
            old.unlink()
    except OSError as error:
        logger.debug(f"The next start will be no quicker: {error}")


def _digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=16).hexdigest().encode()


def _rope(tables: list[list[float]], scale: float, axes: list[int]) -> Rope:
    short, long = (np.array(table, np.float32) for table in tables)
    return Rope(lambda length: long if length else short, scale, tuple(axes))
