"""Llama 2 to 3.x, and the base of the families that descend from it."""

from collections.abc import Sequence
from dataclasses import replace

from transformers import PreTrainedConfig

from shardline.checkpoint import rope
from shardline.checkpoint.names import TensorNames
from shardline.models.families.common import activation
from shardline.models.spec import LayerSpec, ModelSpec

NAMES = TensorNames(
    outer={"embed_tokens": "embed", "norm": "norm", "lm_head": "head"},
    block={
        "input_layernorm": "attn_norm",
        "self_attn.q_proj": "attn.q",
        "self_attn.k_proj": "attn.k",
        "self_attn.v_proj": "attn.v",
        "self_attn.o_proj": "attn.o",
        "self_attn.q_norm": "attn.q_norm",
        "self_attn.k_norm": "attn.k_norm",
        "post_attention_layernorm": "mlp_norm",
        "mlp.gate_proj": "mlp.gate",
        "mlp.up_proj": "mlp.up",
        "mlp.down_proj": "mlp.down",
    },
)


def spec(config: PreTrainedConfig) -> ModelSpec:
    biased = ("attn",) * config.attention_bias + ("mlp",) * config.mlp_bias
    return replace(base(config, layers(config), config.rms_norm_eps, config.hidden_act), biased=biased)


def base(config: PreTrainedConfig, layers: tuple[LayerSpec, ...], norm_eps: float, function: str) -> ModelSpec:
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size(config),
        layers=layers,
        tied_head=getattr(config, "tie_word_embeddings", False),
        norm_eps=norm_eps,
        activation=activation(function),
    )


def layers(
    config: PreTrainedConfig, windows: Sequence[int | None] | None = None, partial_rope: bool = False
) -> tuple[LayerSpec, ...]:
    size = head_size(config)
    shared = rope.build(config, None, size, partial_rope)
    return tuple(LayerSpec(size**-0.5, shared, window) for window in windows or [None] * config.num_hidden_layers)


def windows_by_type(config: PreTrainedConfig) -> list[int | None]:
    return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]


def head_size(config: PreTrainedConfig) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
