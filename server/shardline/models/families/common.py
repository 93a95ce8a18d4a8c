"""What the families share in reading a config."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from shardline.backends.interface import Activation
from shardline.checkpoint.rope import rope_parameters
from shardline.errors import Problem, describe
from shardline.layers.decoder_layer import Mixer
from shardline.layers.rotary import DynamicNtk, Rope, plain_frequencies

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}
# The decoders with M-RoPE, and how many of a head's pairs follow time, height and width unless the config says.
_MROPE_SECTIONS = {
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text"), (16, 24, 24)),
    **dict.fromkeys(("qwen3_vl_text", "qwen3_vl_moe_text"), (24, 20, 20)),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), (11, 11, 10)),
}


class NotNative(Exception):
    """The config asks for something that only transformers' own class has."""


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise NotNative(f"{name} activation")
    return _ACTIVATIONS[name]


def mixers(layer_types: Sequence[str], known: Mapping[str, Mixer]) -> list[Mixer]:
    """Each layer's."""
    if others := sorted({*layer_types} - known.keys()):
        raise NotNative(f"{others[0]} layers")
    return [known[layer_type] for layer_type in layer_types]


def has_fused_projections(config: PreTrainedConfig) -> bool:
    """A GGUF file holds their parts apart, perhaps in different types."""
    return bool(getattr(config, "fused_projections", True))


def require_silu(name: str) -> None:
    """Of a recurrent layer's convolution."""
    if activation(name) != "silu":
        raise NotNative(f"{name} activation after a convolution")


def rope(config: PreTrainedConfig, head_size: int, layer_type: str | None = None, partial: bool = False) -> Rope:
    """`partial`: the family reads `partial_rotary_factor`; the others rotate whole heads whatever it says."""
    layer_type = layer_type if layer_type in rope_parameters(config) else None
    parameters = rope_parameters(config)[layer_type]
    kind = parameters["rope_type"]

    def scaled(length: int | None) -> tuple[tuple[float, ...], float]:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length, layer_type=layer_type)
        return tuple(frequencies.float().tolist()), scale

    try:
        if kind == "default":
            size = int(head_size * parameters.get("partial_rotary_factor", 1)) if partial else head_size
            short, scale = tuple(plain_frequencies(parameters["rope_theta"], size).tolist()), 1.0
        else:
            short, scale = scaled(None)
        long: tuple[float, ...] | DynamicNtk | None = None
        if kind == "longrope":
            long = scaled(parameters["original_max_position_embeddings"] + 1)[0]
        elif kind == "dynamic":
            long = DynamicNtk(parameters["rope_theta"], parameters["factor"], config.max_position_embeddings)
        if 2 * len(short) > head_size:
            raise ValueError(f"{2 * len(short)} rotated values do not fit a head of {head_size}")
        axes = _mrope_axes(config.model_type, parameters, len(short))
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise Problem(f"The {kind} rope in config.json is not usable: {describe(error)}", "Correct it") from error
    return Rope(short, long, scale, axes)


def _mrope_axes(model_type: str, parameters: Mapping[str, Any], pairs: int) -> tuple[int, ...]:
    if model_type not in _MROPE_SECTIONS:
        return ()
    sections = parameters.get("mrope_section", _MROPE_SECTIONS[model_type])
    if model_type.startswith("qwen3"):  # time, height and width take turns, and time has what is left
        return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))
    if sum(sections) != pairs:
        raise ValueError(f"mrope_section {list(sections)} does not add up to {pairs}")
    return tuple(axis % 3 for axis, count in enumerate(sections) for _ in range(count))
