"""Qwen2, 2.5 and their VLs have biases on queries, keys and values. Qwen3 normalizes instead."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shardline.models.families import llama
from shardline.models.spec import ModelSpec

NAMES = llama.NAMES


def spec(config: PreTrainedConfig) -> ModelSpec:
    layers = llama.layers(config, llama.windows_by_type(config))
    base = llama.base(config, layers, config.rms_norm_eps, config.hidden_act)
    if config.model_type != "qwen3":
        return replace(base, biased=("attn.q", "attn.k", "attn.v"))
    return replace(base, qk_norm=True, biased=("attn",) * config.attention_bias)
