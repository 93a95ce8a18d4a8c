"""GLM-4.5 to 4.7: DeepSeek's experts, with ordinary attention and partial rotary."""

from transformers import PreTrainedConfig

from shardline.layers.decoder_layer import LayerSpec
from shardline.models.families import deepseek, llama, mixtral
from shardline.models.families.common import rope
from shardline.models.spec import ModelSpec

NAMES = mixtral.NAMES


def spec(config: PreTrainedConfig) -> ModelSpec:
    norms, rotary = llama.norms(config), rope(config, llama.head_size(config), partial=True)
    qk_norm = norms.spec if config.use_qk_norm else None
    mixer = llama.attention(config, rope=rotary, qk_norm=qk_norm, qkv_bias=config.attention_bias)
    layers = (
        LayerSpec(
            mixer, llama.dense(config) if index < config.first_k_dense_replace else deepseek.experts(config), norms
        )
        for index in range(config.num_hidden_layers)
    )
    return llama.model(config, layers, prediction_layers=deepseek.prediction_layers(config))
