"""Qwen2, 2.5 and their VLs have biases on queries, keys and values. Qwen3 normalizes instead."""

from transformers import PreTrainedConfig

from shardline.layers.attention import Attention
from shardline.layers.decoder_layer import LayerSpec
from shardline.layers.parameters import NormSpec
from shardline.models.families import llama
from shardline.models.spec import ModelSpec

NAMES = llama.NAMES


def spec(config: PreTrainedConfig) -> ModelSpec:
    ffn, norms = llama.dense(config), llama.norms(config)
    return llama.model(config, (LayerSpec(attention(config, kind), ffn, norms) for kind in config.layer_types))


def attention(config: PreTrainedConfig, layer_type: str) -> Attention:
    window = llama.window(config, layer_type)
    if config.model_type.startswith("qwen2"):
        return llama.attention(config, window=window, qkv_bias=True)
    bias, norm = config.attention_bias, NormSpec(config.rms_norm_eps)
    return llama.attention(config, window=window, qk_norm=norm, qkv_bias=bias, out_bias=bias)
