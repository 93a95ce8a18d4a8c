"""Finds transformers' processor, whose files a merge often leaves behind."""

import inspect
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loguru import logger
from transformers import PROCESSOR_MAPPING, PreTrainedConfig
from transformers.models.auto.processing_auto import processor_class_from_name
from transformers.processing_utils import MODALITY_TO_AUTOPROCESSOR_MAPPING

from shardline.checkpoint import config_files
from shardline.checkpoint.config import Config
from shardline.checkpoint.options import CheckpointOptions
from shardline.checkpoint.tokenizer import Text
from shardline.errors import Problem, describe
from shardline.multimodal import processor_defaults
from shardline.multimodal.decoder_inputs import Unsupported
from shardline.multimodal.processor_defaults import Settings

FILE = "preprocessor_config.json"
_VIDEO_FILE = "video_preprocessor_config.json"
_CLASS_KEYS = ("image_processor_type", "video_processor_type", "feature_extractor_type")


@dataclass(frozen=True)
class FoundProcessor:
    processor: Any
    source: str  # in words


def find_processor(config: Config, text: Text, options: CheckpointOptions, scratch: Path) -> FoundProcessor | None:
    def elsewhere(name: str) -> Settings:
        files = config_files.fetch_from(name, options.hub_cache, with_code=False)
        return _settings(config_files.stage(files, scratch))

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
        settings = processor_defaults.of_parts(config.whole)
        source = f"{config.model_type}'s defaults, as there is no {FILE}"
    if not settings:
        return None
    return FoundProcessor(_build(config.whole, text, settings, source, scratch), source)


def _build(config: PreTrainedConfig, text: Text, settings: Settings, source: str, scratch: Path) -> Any:
    """With the tokenizer that is served, so that both spell an image alike."""
    named = processor_class_from_name(settings.get("processor_class") or "")
    kind: Any = named or PROCESSOR_MAPPING.get(type(config), None)
    if kind is None:
        raise Unsupported("transformers has no processor for it")
    _name_tokens(config, text)
    parts = {}
    for name in kind.get_attributes():
        try:
            own = settings.get(name) or {}
            parts[name] = text.loaded if "tokenizer" in name else _build_part(name, own, config, scratch)
        except ImportError as error:
            raise Unsupported(f"its processor needs another package ({describe(error, 200)})") from error
        except (KeyError, OSError, TypeError, ValueError) as error:
            if name != "image_processor":
                raise Unsupported(f"its {name} cannot be built ({describe(error, 200)})") from error
            cause = f"The image processor from {source} is unusable: {describe(error)}"
            raise Problem(cause, f"Correct {FILE}") from error
    own = {name: value for name, value in settings.items() if value is not None and name != "audio_tokenizer"}
    own, accepted = processor_defaults.of_processor(config) | own, inspect.getfullargspec(kind.__init__).args
    try:
        # As `from_dict` does, which transformers 5.17 lacks.
        processor = kind(**{name: value for name, value in own.items() if name in accepted} | parts)
    except (AttributeError, ImportError, KeyError, TypeError, ValueError) as error:
        raise Unsupported(f"{kind.__name__} cannot be built with this tokenizer ({describe(error, 200)})") from error
    vars(processor).update(processor_defaults.of_calls(config))
    return processor


def _build_part(name: str, settings: Settings, config: PreTrainedConfig, scratch: Path) -> Any:
    """Of the class that the settings name if transformers has that, and else of the model type's usual one."""
    modality = next(key for key in MODALITY_TO_AUTOPROCESSOR_MAPPING.keys() if key in name)  # noqa: SIM118
    own = {key: value for key, value in settings.items() if key != "auto_map"}
    if "auto_map" in settings:
        own = {key: value for key, value in own.items() if key not in _CLASS_KEYS}
    # transformers chooses a class only from files.
    (folder := scratch / name).mkdir(parents=True, exist_ok=True)
    config.save_pretrained(folder)
    (folder / FILE).write_text(json.dumps(own))
    return MODALITY_TO_AUTOPROCESSOR_MAPPING[modality].from_pretrained(folder, trust_remote_code=False)


def _name_tokens(config: PreTrainedConfig, text: Text) -> None:
    """Gemma's processors ask the tokenizer for its `boi_token` and the like, which one from elsewhere may not name."""
    if "boi_token" in text.special_tokens or not config.model_type.startswith("gemma"):
        return
    ids = {f"{name}_token": getattr(config, f"{name}_token_id", -1) for name in ("boi", "eoi", "image")}
    text.loaded._set_model_specific_special_tokens(
        {name: text.added_tokens[id_] for name, id_ in ids.items() if id_ in text.added_tokens}
    )


def _settings(folder: Path) -> Settings:
    """The processor's, with those of its parts inside, as transformers saves them today. Empty without an image's."""
    settings = config_files.read_json(folder / "processor_config.json")
    images = settings.get("image_processor") or config_files.read_json(folder / FILE)
    if not images:
        return {}
    shared = {key: value for key, value in images.items() if key != "feature_extractor_type"}
    videos = settings.get("video_processor") or config_files.read_json(folder / _VIDEO_FILE) or shared
    own = {"processor_class": images.get("processor_class")} | settings
    return own | {"image_processor": images, "video_processor": videos}


def _base_name(config: Config) -> str | None:
    raw = config_files.read_json(config.folder / "config.json")
    names = (raw.get(key) for key in ("base_model_name_or_path", "_name_or_path", "model_name"))
    return next((name for name in names if name and isinstance(name, str)), None)
