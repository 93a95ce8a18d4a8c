"""GPT-OSS: attention sinks, and experts with biases and a clamped gate."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shardline.backends.interface import ClampedSwiglu
from shardline.layers.decoder_layer import LayerSpec
from shardline.layers.experts import Experts, RoutingSpec
from shardline.models.families import llama, mixtral
from shardline.models.spec import ModelSpec

NAMES = replace(
    mixtral.NAMES.extended({"mlp.router": "mlp.router", "self_attn.sinks": "attn.sinks"}),
    transposed_experts=True,
    interleaved_experts=True,
)


def spec(config: PreTrainedConfig) -> ModelSpec:
    ffn = Experts(
        count=config.num_local_experts,
        size=config.intermediate_size,
        routing=RoutingSpec(config.num_experts_per_tok),
        # Older versions of transformers have these as constants.
        activation=ClampedSwiglu(getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)),
        bias=True,
    )

    def layer(layer_type: str) -> LayerSpec:
        bias, window = config.attention_bias, llama.window(config, layer_type)
        mixer = llama.attention(config, window=window, sinks=True, qkv_bias=bias, out_bias=bias)
        return LayerSpec(mixer, ffn, llama.norms(config))

    return llama.model(config, map(layer, config.layer_types))
