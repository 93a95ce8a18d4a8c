"""Mistral: Llama with one sliding window for all layers."""

from transformers import PreTrainedConfig

from shardline.models.families import llama
from shardline.models.spec import ModelSpec

NAMES = llama.NAMES


def spec(config: PreTrainedConfig) -> ModelSpec:
    layers = llama.layers(config, [config.sliding_window] * config.num_hidden_layers)
    return llama.base(config, layers, config.rms_norm_eps, config.hidden_act)
