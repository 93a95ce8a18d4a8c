"""Finds the image processor, which a merge often leaves behind."""

from pathlib import Path
from typing import Any

import transformers
from loguru import logger

from shardline.checkpoint import config_files
from shardline.checkpoint.config import Config
from shardline.checkpoint.options import CheckpointOptions
from shardline.errors import Problem, describe
from shardline.multimodal.families import VisionFamily

FILE = "preprocessor_config.json"


def find_processor(
    config: Config, family: VisionFamily, options: CheckpointOptions, scratch: Path
) -> tuple[Any, str] | None:
    """With where it is from."""

    def elsewhere(name: str) -> dict[str, Any]:
        files = config_files.fetch_from(name, options.hub_cache, with_code=False)
        return _settings(config_files.stage(files, scratch))

    settings: dict[str, Any] | None
    if options.processor is not None:
        settings, source = elsewhere(options.processor), f"--processor {options.processor}"
        if not settings:
            raise Problem(f"{source} has no {FILE}", "Give the base model's id or folder")
    else:
        settings, source = _settings(config.folder), "the checkpoint"
    if not settings and (base := _base_name(config)):
        try:
            settings, source = elsewhere(base), f"{base}, the base that config.json names"
        except Problem as problem:
            logger.info(f"No image processor from {base}: {problem.cause}")
    if not settings:
        settings, source = family.default_processor(), f"{config.model_type}'s defaults, as there is no {FILE}"
    if settings is None:
        return None
    try:
        return getattr(transformers, family.processor_class).from_dict(settings), source
    except (KeyError, TypeError, ValueError) as error:
        raise Problem(f"The image processor from {source} is unusable: {describe(error)}", f"Correct {FILE}") from error


def _settings(folder: Path) -> dict[str, Any]:
    nested: dict[str, Any] = config_files.read_json(folder / "processor_config.json").get("image_processor") or {}
    return nested or config_files.read_json(folder / FILE)


def _base_name(config: Config) -> str | None:
    raw = config_files.read_json(config.folder / "config.json")
    names = (raw.get(key) for key in ("base_model_name_or_path", "_name_or_path", "model_name"))
    return next((name for name in names if name and isinstance(name, str)), None)
