"""What a config says of its rotary embeddings. transformers has already merged the old and the new config spelling."""

from dataclasses import dataclass
from typing import Any

from loguru import logger
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from shardline.errors import Problem


@dataclass(frozen=True)
class RopeSwitch:
    """Longer sequences have other frequencies, which for dynamic scaling also follow their length."""

    length: int
    follows_length: bool


def check_types(config: PreTrainedConfig) -> None:
    known = ["default", *sorted(ROPE_INIT_FUNCTIONS)]
    for parameters in rope_parameters(config).values():
        if (kind := parameters.get("rope_type", "default")) not in known:
            raise Problem(f"config.json asks for the unknown rope type {kind}", f"Use one of {', '.join(known)}")


def override(config: PreTrainedConfig, kind: str, factor: float) -> None:
    """Applies `--rope-scaling`. Layers with a sliding window and a rope of their own keep it."""
    by_layer = rope_parameters(config)
    if (parameters := by_layer.get(None) or by_layer.get("full_attention")) is None:
        raise Problem(
            f"{config.model_type} has no rotary positions to scale", "Remove --rope-scaling and --rope-factor"
        )
    if (stated := parameters.get("rope_type", "default")) == "proportional":
        # No other type rotates the same pairs of a head, and this one has a linear factor.
        if kind != "linear":
            raise Problem(f"The proportional rope of {config.model_type} has no {kind} scaling", "Use linear scaling")
        parameters["factor"] = factor
        return
    if stated != "default":
        logger.warning(f"{kind} rope scaling from the command line replaces the checkpoint's {stated} scaling")
    kept: dict[str, Any] = {
        key: parameters[key] for key in ("rope_theta", "partial_rotary_factor") if key in parameters
    }
    parameters.clear()
    parameters.update(kept, rope_type=kind, factor=factor)


def find_switch(config: PreTrainedConfig) -> RopeSwitch | None:
    for parameters in rope_parameters(config).values():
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
            for parameters in rope_parameters(config).values()
            if parameters.get("rope_type") in ("linear", "dynamic", "yarn") and parameters.get("factor")
        ),
        default=0,
    )


def rope_parameters(config: PreTrainedConfig) -> dict[str | None, dict[str, Any]]:
    """By layer type, or under `None` if all layers share them. These are the config's own dicts, not copies."""
    parameters = getattr(config, "rope_parameters", None) or {}
    nested: dict[str | None, dict[str, Any]] = {k: v for k, v in parameters.items() if isinstance(v, dict)}
    return nested or ({None: parameters} if parameters else {})
