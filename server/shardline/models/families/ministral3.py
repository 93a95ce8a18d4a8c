"""Ministral 3: Mistral, with queries that grow past the length it was trained on."""

from transformers import PreTrainedConfig

from shardline.backends.interface import QueryScaling
from shardline.layers.decoder_layer import LayerSpec
from shardline.models.families import llama
from shardline.models.spec import ModelSpec

NAMES = llama.NAMES


def spec(config: PreTrainedConfig) -> ModelSpec:
    beta, length = map(config.rope_parameters.get, ("llama_4_scaling_beta", "original_max_position_embeddings"))
    scaling = QueryScaling(beta, length) if beta and length else None
    mixer = llama.attention(config, window=config.sliding_window, query_scaling=scaling)
    layer = LayerSpec(mixer, llama.dense(config), llama.norms(config))
    return llama.model(config, [layer] * config.num_hidden_layers)
