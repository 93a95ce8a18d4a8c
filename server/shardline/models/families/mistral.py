"""Mistral: Llama with one sliding window for all layers."""

from transformers import PreTrainedConfig

from shardline.layers.decoder_layer import LayerSpec
from shardline.models.families import llama
from shardline.models.spec import ModelSpec

NAMES = llama.NAMES


def spec(config: PreTrainedConfig) -> ModelSpec:
    layer = LayerSpec(llama.attention(config, window=config.sliding_window), llama.dense(config), llama.norms(config))
    return llama.model(config, [layer] * config.num_hidden_layers)
