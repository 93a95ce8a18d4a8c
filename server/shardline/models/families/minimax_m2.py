"""MiniMax-M2: sigmoid routing, partial rotary, and norms across all heads."""

from transformers import PreTrainedConfig

from shardline.layers.decoder_layer import LayerSpec
from shardline.layers.experts import Experts, RoutingSpec
from shardline.layers.full_norm_attention import FullNormAttention
from shardline.models.families import llama, mixtral
from shardline.models.families.common import activation, rope
from shardline.models.spec import ModelSpec

NAMES = mixtral.NAMES


def spec(config: PreTrainedConfig) -> ModelSpec:
    norms, rotary = llama.norms(config), rope(config, llama.head_size(config), partial=True)
    ffn = Experts(
        count=config.num_local_experts,
        size=config.intermediate_size,
        routing=RoutingSpec(config.num_experts_per_tok, "sigmoid"),
        activation=activation(config.hidden_act),
        correction_bias=True,
    )
    layer = LayerSpec(llama.attention(config, FullNormAttention, rope=rotary, norm=norms.spec), ffn, norms)
    return llama.model(config, [layer] * config.num_hidden_layers)
