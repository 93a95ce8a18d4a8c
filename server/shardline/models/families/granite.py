"""Granite: Llama with multipliers on its embeddings, scores, residuals and logits."""

from transformers import PreTrainedConfig

from shardline.layers.decoder_layer import LayerSpec
from shardline.models.families import llama
from shardline.models.spec import ModelSpec

NAMES = llama.NAMES


def spec(config: PreTrainedConfig) -> ModelSpec:
    bias = config.attention_bias
    mixer = llama.attention(config, scale=config.attention_multiplier, qkv_bias=bias, out_bias=bias)
    layer = LayerSpec(mixer, llama.dense(config, bias=config.mlp_bias), llama.norms(config), config.residual_multiplier)
    layers = [layer] * config.num_hidden_layers
    return llama.model(config, layers, embed_scale=config.embedding_multiplier, logit_scale=1 / config.logits_scaling)
