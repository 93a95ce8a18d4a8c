"""Rotary position encodings. transformers has already merged the old and the new config spelling."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from loguru import logger
from numpy.typing import NDArray
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from shardline.errors import Problem, describe
from shardline.layers.rotary import Rope


@dataclass(frozen=True)
class RopeSwitch:
    """Longer sequences have other frequencies, which for dynamic scaling also follow their length."""

    length: int
    follows_length: bool


def check_types(config: PreTrainedConfig) -> None:
    known = ["default", *sorted(ROPE_INIT_FUNCTIONS)]
    for parameters in _parameters(config).values():
        if (kind := parameters.get("rope_type", "default")) not in known:
            raise Problem(f"config.json asks for the unknown rope type {kind}", f"Use one of {', '.join(known)}")


def override(config: PreTrainedConfig, kind: str, factor: float) -> None:
    """Applies `--rope-scaling`. Layers with a sliding window and a rope of their own keep it."""
    by_layer = _parameters(config)
    if (parameters := by_layer.get(None) or by_layer.get("full_attention")) is None:
        raise Problem(
            f"{config.model_type} has no rotary positions to scale", "Remove --rope-scaling and --rope-factor"
        )
    if (stated := parameters.get("rope_type", "default")) != "default":
        logger.warning(f"{kind} rope scaling from the command line replaces the checkpoint's {stated} scaling")
    kept: dict[str, Any] = {
        key: parameters[key] for key in ("rope_theta", "partial_rotary_factor") if key in parameters
    }
    parameters.clear()
    parameters.update(kept, rope_type=kind, factor=factor)


def find_switch(config: PreTrainedConfig) -> RopeSwitch | None:
    for parameters in _parameters(config).values():
        if parameters.get("rope_type") == "dynamic":
            return RopeSwitch(config.max_position_embeddings, follows_length=True)
        if parameters.get("rope_type") == "longrope":
            return RopeSwitch(parameters["original_max_position_embeddings"], follows_length=False)
    return None


def scaled_length(config: PreTrainedConfig) -> float:
    """The positions that a scaling covers, which configs often leave out of `max_position_embeddings`."""
    return max(
        (
            parameters.get("original_max_position_embeddings", config.max_position_embeddings) * parameters["factor"]
            for parameters in _parameters(config).values()
            if parameters.get("rope_type") in ("linear", "dynamic", "yarn") and parameters.get("factor")
        ),
        default=0,
    )


def build(config: PreTrainedConfig, layer_type: str | None, head_size: int, partial: bool) -> Rope:
    """`partial`: the family reads `partial_rotary_factor`; the others rotate whole heads whatever it says."""
    parameters = _parameters(config)[layer_type]
    kind = parameters["rope_type"]

    @lru_cache(maxsize=1024)
    def compute(length: int) -> tuple[NDArray[np.float32], float]:
        if kind == "default":
            size = int(head_size * parameters.get("partial_rotary_factor", 1)) if partial else head_size
            return (1 / parameters["rope_theta"] ** (torch.arange(0, size, 2).float() / size)).numpy(), 1.0
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length or None, layer_type=layer_type)
        return frequencies.float().numpy(), scale

    try:
        frequencies, scale = compute(0)
        if 2 * len(frequencies) > head_size:
            raise ValueError(f"{2 * len(frequencies)} rotated values do not fit a head of {head_size}")
        sections = parameters.get("mrope_section", (16, 24, 24)) if config.model_type.endswith("_vl_text") else ()
        axes = tuple(axis % 3 for axis, pairs in enumerate(sections) for _ in range(pairs))
        if axes and len(axes) != len(frequencies):
            raise ValueError(f"mrope_section {list(sections)} does not add up to {len(frequencies)}")
    except (ArithmeticError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise Problem(f"The {kind} rope in config.json is not usable: {describe(error)}", "Correct it") from error
    return Rope(lambda length: compute(length)[0], scale, axes)


def _parameters(config: PreTrainedConfig) -> dict[str | None, dict[str, Any]]:
    """By layer type, or under `None` if all layers share them. These are the config's own dicts, not copies."""
    parameters = getattr(config, "rope_parameters", None) or {}
    nested: dict[str | None, dict[str, Any]] = {k: v for k, v in parameters.items() if isinstance(v, dict)}
    return nested or ({None: parameters} if parameters else {})
