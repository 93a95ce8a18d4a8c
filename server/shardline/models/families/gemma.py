"""Gemma 2 caps its attention scores. Gemma 3 normalizes queries and keys, and has a rope for each kind of layer."""

from transformers import PreTrainedConfig

from shardline.layers.decoder_layer import LayerSpec, Norms
from shardline.layers.dense import Dense
from shardline.layers.parameters import NormSpec
from shardline.models.families import llama
from shardline.models.families.common import NotNative, activation, rope
from shardline.models.spec import ModelSpec

NAMES = llama.NAMES.extended(
    {
        "post_attention_layernorm": "attn_out_norm",
        "pre_feedforward_layernorm": "mlp_norm",
        "post_feedforward_layernorm": "mlp_out_norm",
    }
)


def spec(config: PreTrainedConfig) -> ModelSpec:
    if config.use_bidirectional_attention:
        raise NotNative("bidirectional attention")
    is_third, norm = config.model_type != "gemma2", NormSpec(config.rms_norm_eps, offset=1)

    def layer(layer_type: str) -> LayerSpec:
        mixer = llama.attention(
            config,
            scale=config.query_pre_attn_scalar**-0.5,
            rope=rope(config, config.head_dim, layer_type),
            window=llama.window(config, layer_type),
            soft_cap=None if is_third else config.attn_logit_softcapping,
            qk_norm=norm if is_third else None,
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
        )
        ffn = Dense(size=config.intermediate_size, activation=activation(config.hidden_activation))
        return LayerSpec(mixer, ffn, Norms(norm, "sandwich"))

    layers = map(layer, config.layer_types)
    return llama.model(config, layers, embed_scale=config.hidden_size**0.5, logit_cap=config.final_logit_softcapping)
