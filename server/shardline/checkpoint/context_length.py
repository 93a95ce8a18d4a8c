"""How many positions a model has, and on whose word."""

from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

from shardline.checkpoint import rope
from shardline.errors import Problem

_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_sequence_length",
    "max_seq_length",
    "seq_length",
    "max_target_positions",
    "n_ctx",
    "context_length",
)
# For a model such as Mamba or BLOOM, whose config has no such setting: its length without a flag, and with one.
_UNLIMITED_DEFAULT, _UNLIMITED = 8192, 1 << 20
# Dynamic scaling with a factor of 1 follows any length. A flag may ask for so many times the model's own.
_DYNAMIC_REACH = 16


@dataclass(frozen=True)
class Context:
    length: int
    source: str
    limit: int  # what the rope scaling covers, if that is more

    @staticmethod
    def within(context: "Context | None", learned_positions: int) -> "Context":
        """Whatever the config says, there is no position beyond the table of them."""
        if context is not None and context.limit <= learned_positions:
            return context
        return Context(learned_positions, "the rows of the position embedding", learned_positions)

    def scaled(self, factor: float, is_dynamic: bool) -> "Context":
        if is_dynamic and factor == 1:
            return Context(self.length, self.source, _bounded(self.length * _DYNAMIC_REACH))
        length = _bounded(self.length * factor)
        return Context(length, f"{self.source} ({self.length}) times --rope-factor {factor:g}", length)


def find_context(raw: dict[str, Any], text: PreTrainedConfig, nested: bool) -> Context | None:
    """`raw` is the file itself: `text` cannot tell a stated length from its class's default."""
    places = [("text_config.", raw.get("text_config") or {}), ("", raw)]
    stated = [(prefix + key, place[key]) for key in _KEYS for prefix, place in places if place.get(key) is not None]
    if stated:
        key, length = stated[0]
        source = f"context_length in {origin}" if (origin := raw.get("converted_from")) else f"{key} in config.json"
    elif nested and (length := text.to_dict().get("max_position_embeddings")):
        # A nested config is saved as its differences from the defaults, so there an absent key does state a value.
        source = f"max_position_embeddings, which text_config leaves at {text.model_type}'s default"
    elif not any(hasattr(type(text), text.attribute_map.get(key, key)) for key in _KEYS) and not rope.rope_parameters(
        text
    ):
        return Context(_UNLIMITED_DEFAULT, f"the default, as {text.model_type} has no limit of positions", _UNLIMITED)
    else:
        return None
    if not isinstance(length, int) or length < 2:
        raise Problem(f"{source} is {length!r}", "Set it to the model's context length")
    return Context(_bounded(length), source, _bounded(max(length, rope.scaled_length(text))))


def _bounded(length: float) -> int:
    """Positions are 32-bit numbers."""
    return int(min(length, 2**31 - 1))
