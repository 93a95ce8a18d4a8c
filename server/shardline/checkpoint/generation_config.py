"""The sampling values that a checkpoint recommends."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from loguru import logger

from shardline.checkpoint import config_files

_VALID: dict[str, Callable[[float], bool]] = {
    "temperature": lambda value: 0 <= value < float("inf"),
    "top_k": lambda value: -1 <= value < 2**32 and value == int(value),
    "top_p": lambda value: 0 <= value <= 1,
    "min_p": lambda value: 0 <= value <= 1,
    "repetition_penalty": lambda value: 0 < value < float("inf"),
}


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    """Without a value that a request could not give either, since it would fail every request that gives none."""
    stated, defaults = config_files.read_json(folder / "generation_config.json"), {}
    for name, is_valid in _VALID.items():
        value = stated.get(name)
        if isinstance(value, int | float) and is_valid(value):
            defaults[name] = int(value) if name == "top_k" else float(value)
        elif value is not None:
            logger.warning(f"generation_config.json has the invalid {name} {value!r}, which is not used")
    return defaults | {"temperature": 0.0} if stated.get("do_sample") is False else defaults
