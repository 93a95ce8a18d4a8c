"""Qwen3's mixtures of experts."""

from transformers import PreTrainedConfig

from shardline.layers.decoder_layer import LayerSpec
from shardline.layers.dense import Dense
from shardline.layers.experts import Experts, RoutingSpec
from shardline.models.families import llama, mixtral
from shardline.models.families.common import activation
from shardline.models.spec import ModelSpec

NAMES = mixtral.NAMES


def spec(config: PreTrainedConfig) -> ModelSpec:
    bias, norms = config.attention_bias, llama.norms(config)
    mixer = llama.attention(config, window=config.sliding_window, qk_norm=norms.spec, qkv_bias=bias, out_bias=bias)
    layers = (LayerSpec(mixer, ffn(config, index), norms) for index in range(config.num_hidden_layers))
    return llama.model(config, layers)


def ffn(config: PreTrainedConfig, index: int, normalize: bool = False) -> Dense | Experts:
    if index in config.mlp_only_layers or config.num_experts == 0 or (index + 1) % config.decoder_sparse_step:
        return llama.dense(config)
    return Experts(
        count=config.num_experts,
        size=config.moe_intermediate_size,
        routing=RoutingSpec(config.num_experts_per_tok, normalize=normalize or config.norm_topk_prob),
        activation=activation(config.hidden_act),
    )
