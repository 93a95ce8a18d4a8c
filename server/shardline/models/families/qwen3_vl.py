"""Qwen3-VL's decoders: Qwen3 and its mixtures of experts, without windows."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shardline.layers.decoder_layer import LayerSpec
from shardline.models.families import llama, qwen, qwen3_moe
from shardline.models.spec import ModelSpec

NAMES = replace(qwen3_moe.NAMES, experts_either_way=True)


def spec(config: PreTrainedConfig) -> ModelSpec:
    mixer, norms = qwen.attention(config, "full_attention"), llama.norms(config)
    is_dense, layers = config.model_type == "qwen3_vl_text", range(config.num_hidden_layers)
    ffns = (llama.dense(config) if is_dense else qwen3_moe.ffn(config, index, normalize=True) for index in layers)
    return llama.model(config, (LayerSpec(mixer, ffn, norms) for ffn in ffns))
