"""Llama 3.2 Vision's decoder: Llama, with gated layers between its own that attend to images."""

from transformers import PreTrainedConfig

from shardline.layers.cross_attention import CrossAttention, CrossDense
from shardline.layers.decoder_layer import LayerSpec
from shardline.models.families import llama
from shardline.models.families.common import activation
from shardline.models.spec import ModelSpec

NAMES = llama.NAMES.extended(
    {
        "cross_attn.q_proj": "cross.q",
        "cross_attn.o_proj": "cross.o",
        "cross_attn.q_norm": "cross.q_norm",
        "cross_attn_attn_gate": "attn_gate",
        "cross_attn_mlp_gate": "mlp_gate",
    }
)


def spec(config: PreTrainedConfig) -> ModelSpec:
    own, norms = llama.attention(config), llama.norms(config)
    plain = LayerSpec(own, llama.dense(config), norms)
    cross = LayerSpec(
        CrossAttention(heads=own.heads, kv_heads=own.kv_heads, head_size=own.head_size, query_norm=norms.spec),
        CrossDense(size=config.intermediate_size, activation=activation(config.hidden_act)),
        norms,
    )
    layers = (cross if index in config.cross_attention_layers else plain for index in range(config.num_hidden_layers))
    return llama.model(config, layers, extra_embeddings=8)
