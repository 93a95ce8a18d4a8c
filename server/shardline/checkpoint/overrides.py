"""Applies `--hf-overrides` to the contents of config.json."""

from collections.abc import Mapping
from typing import Any

from loguru import logger

from shardline.errors import Problem

_ROPE_KEYS = ("rope_scaling", "rope_parameters", "rope_theta")
# Stored beside a scaling, but no part of it.
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def apply(config: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """A nested config is merged, and any other value replaced. A language model's settings reach its `text_config`."""
    text = config.get("text_config")
    for key, value in overrides.items():
        places = [config]
        if isinstance(text, dict) and key not in ("architectures", "model_type") and not key.endswith("_config"):
            places += [text] if key in text or key not in config or key in _ROPE_KEYS else []
        if key not in _ROPE_KEYS and not any(key in place for place in places):
            logger.warning(f"--hf-overrides adds {key}, which config.json does not have; check its spelling")
        for place in places:
            if key in _ROPE_KEYS:
                _override_rope(place, key, value)
            elif key.endswith("_config") and isinstance(value, dict) and isinstance(place.get(key), dict):
                apply(place[key], value)
            else:
                place[key] = value


def _override_rope(config: dict[str, Any], key: str, value: Any) -> None:
    """In the config's own spelling: given both, transformers reads one and drops the other, with its `rope_theta`."""
    spelling = "rope_parameters" if config.get("rope_parameters") and not config.get("rope_scaling") else "rope_scaling"
    stated = config.get(spelling) or {}
    parameters = stated.get("full_attention", stated)
    if key == "rope_theta":
        (parameters if key in parameters else config)[key] = value
    elif not isinstance(value, dict | None):
        raise Problem(f"--hf-overrides gives {key} the value {value!r}", "Give it a JSON object, or null")
    elif value and all(isinstance(by_layer_type, dict) for by_layer_type in value.values()):
        config["rope_parameters"] = (config.get("rope_parameters") or {}) | value
    else:
        kept = {name: parameters[name] for name in _BESIDE_SCALING if name in parameters}
        parameters.clear()
        parameters.update(kept | (value or {"rope_type": "default"}))
        config[spelling] = stated
