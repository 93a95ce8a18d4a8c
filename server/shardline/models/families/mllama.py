"""Llama 3.2 Vision's decoder: Llama, with gated layers between its own that attend to images."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shardline.models.families import llama
from shardline.models.spec import ModelSpec

NAMES = replace(
    llama.NAMES,
    block={
        **llama.NAMES.block,
        "cross_attn.q_proj": "cross.q",
        "cross_attn.o_proj": "cross.o",
        "cross_attn.q_norm": "cross.q_norm",
        "cross_attn_attn_gate": "attn_gate",
        "cross_attn_mlp_gate": "mlp_gate",
    },
)


def spec(config: PreTrainedConfig) -> ModelSpec:
    crossing = config.cross_attention_layers
    layers = tuple(replace(layer, cross=index in crossing) for index, layer in enumerate(llama.layers(config)))
    return replace(llama.base(config, layers, config.rms_norm_eps, config.hidden_act), extra_embeddings=8)
