"""Reads `config.json` as transformers understands it."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers import __version__ as transformers_version

from shardline.checkpoint import config_files, overrides, rope
from shardline.checkpoint.context_length import Context, find_context
from shardline.checkpoint.options import CheckpointOptions
from shardline.checkpoint.quantization_config import CONFIG_KEYS, Quantization, detect
from shardline.checkpoint.source import Source
from shardline.checkpoint.task import Task, find_task
from shardline.errors import Problem, describe, some


@dataclass(frozen=True)
class Config:
    name: str
    folder: Path  # the staged config files
    model_type: str
    whole: PreTrainedConfig
    text: PreTrainedConfig  # `whole`, unless that has towers beside its language model
    remote_code: bool  # the model's class comes from the checkpoint
    context: Context | None
    rope_switch: rope.RopeSwitch | None
    quantization: Quantization | None
    task: Task | None  # absent if the model generates text

    @property
    def has_vision(self) -> bool:
        return self.is_image_text or "vision_config" in self.whole.sub_configs

    @property
    def is_image_text(self) -> bool:
        """Whether it is one of transformers' models that put a vision tower before a language model."""
        if self.text is self.whole or self.remote_code or self.whole.is_encoder_decoder:
            return False
        # Imported late: it takes a second, and a model of text alone can do without.
        from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

        return self.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    @property
    def image_feature_layers(self) -> int:
        """So many layers get more features of an image. In Qwen3-VL, those are added to the first layers' outputs."""
        indexes = getattr(getattr(self.whole, "vision_config", None), "deepstack_visual_indexes", None)
        return len(indexes or named_feature_layers(self.whole))


def named_feature_layers(whole: PreTrainedConfig) -> list[int]:
    """The layers to whose input Granite 4 Vision adds an image's features."""
    if whole.model_type != "granite4_vision":
        return []
    return sorted({*(layer for _, layer in whole.deepstack_layer_map), *whole.spatial_target_layers})


def read_config(source: Source, options: CheckpointOptions, folder: Path) -> Config:
    """`folder` holds the staged config files."""
    _check_is_model(source)
    raw = config_files.read_json(folder / "config.json")
    if options.overrides:
        overrides.apply(raw, json.loads(options.overrides))
        (folder / "config.json").write_text(json.dumps(raw))
    if raw.get("model_type") == "kimi_k2":  # DeepSeek V3 under a name that transformers lacks
        raw["model_type"] = "deepseek_v3"
        (folder / "config.json").write_text(json.dumps(raw))
    remote_code = _check_model_type(raw, source.name, options.trust_remote_code)
    quantization = detect(raw, folder, source.name, options.quantize)
    _hide_quantization(raw, folder)
    try:
        whole = AutoConfig.from_pretrained(folder, trust_remote_code=remote_code)
        text = whole.get_text_config()
    except Exception as error:
        raise Problem(
            f"transformers rejects the config.json of {source.name}: {describe(error)}",
            "Correct that setting" + " there or in --hf-overrides" * bool(options.overrides),
        ) from error
    task = find_task(whole, folder, source.name)
    if task is None and not all(getattr(part, "is_causal", True) for part in (whole, text)):
        raise Problem(
            f"The config.json of {source.name} sets is_causal to false, so its tokens would attend to later ones",
            "Serve a model that was trained to generate text, or remove the setting",
        )
    if not remote_code:
        rope.check_types(text)
    context = find_context(raw, text, nested=text is not whole)
    if options.rope_factor is not None:
        rope.override(text, options.rope_scaling or "linear", options.rope_factor)
        context = context.scaled(options.rope_factor, options.rope_scaling == "dynamic") if context else None
    switch = rope.find_switch(text)
    return Config(source.name, folder, whole.model_type, whole, text, remote_code, context, switch, quantization, task)


def _hide_quantization(raw: dict[str, Any], folder: Path) -> None:
    """From transformers, which would call for the format's own package."""
    for place in (raw, raw.get("text_config")):
        for key in CONFIG_KEYS:
            if isinstance(place, dict) and key in place:
                del place[key]
                (folder / "config.json").write_text(json.dumps(raw))


def _check_is_model(source: Source) -> None:
    if "config.json" in source.files:
        return
    if inner := [PurePosixPath(file).parent for file in source.files if file.endswith("/config.json")]:
        remedy = f"Give one of the folders in it: {some(map(str, inner))}"
    else:
        remedy = "Give the folder that `save_pretrained` wrote, or copy the base model's config.json into this one"
    raise Problem(f"{source.name} has no config.json", remedy)


def _check_model_type(raw: dict[str, Any], name: str, trusted: bool) -> bool:
    """Whether the model is to come from the checkpoint's own code. transformers' own class wins if there is one."""
    model_type = raw.get("model_type")
    if isinstance(model_type, str) and model_type in CONFIG_MAPPING:
        return False
    if "AutoConfig" in (raw.get("auto_map") or {}):
        if trusted:
            return True
        raise Problem(
            f"{name} is a {model_type} model, which needs the Python code that comes with it",
            "Read that code, and pass --trust-remote-code if you trust it",
        )
    if not model_type:
        raise Problem(
            f"The config.json of {name} has no model_type", "Copy that line from the base model's config.json"
        )
    raise Problem(
        f"transformers {transformers_version} does not know the model type {model_type}",
        "Check model_type in config.json, or upgrade transformers",
    )
