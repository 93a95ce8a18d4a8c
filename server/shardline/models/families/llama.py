"""Llama 2 to 3.x, and the base of the families that descend from it."""

from collections.abc import Iterable
from typing import Any

from transformers import PreTrainedConfig

from shardline.checkpoint.names import TensorNames
from shardline.layers.attention import Attention
from shardline.layers.decoder_layer import LayerSpec, Norms
from shardline.layers.dense import Dense
from shardline.layers.parameters import NormSpec
from shardline.models.families.common import activation, rope
from shardline.models.spec import ModelSpec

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
    mixer = attention(config, qkv_bias=config.attention_bias, out_bias=config.attention_bias)
    layer = LayerSpec(mixer, dense(config, bias=config.mlp_bias), norms(config))
    return model(config, [layer] * config.num_hidden_layers)


def model(config: PreTrainedConfig, layers: Iterable[LayerSpec], **differences: Any) -> ModelSpec:
    """Its final norm is of the same kind as its layers' norms."""
    layers = tuple(layers)
    usual: dict[str, Any] = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "final_norm": layers[-1].norms.spec if layers else None,
        "tied_head": getattr(config, "tie_word_embeddings", False),
    }
    return ModelSpec(layers=layers, **usual | differences)


def attention(config: PreTrainedConfig, kind: type[Attention] = Attention, **differences: Any) -> Attention:
    size = head_size(config)
    usual: dict[str, Any] = {
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads,
        "head_size": size,
        "scale": size**-0.5,
        "rope": None if "rope" in differences else rope(config, size),
    }
    return kind(**usual | differences)


def dense(config: PreTrainedConfig, **differences: Any) -> Dense:
    return Dense(size=config.intermediate_size, activation=activation(config.hidden_act), **differences)


def norms(config: PreTrainedConfig) -> Norms:
    return Norms(NormSpec(config.rms_norm_eps))


def window(config: PreTrainedConfig, layer_type: str) -> int | None:
    return config.sliding_window if layer_type == "sliding_attention" else None


def head_size(config: PreTrainedConfig) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
