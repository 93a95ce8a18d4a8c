"""OLMo 3 normalizes each sublayer's result rather than its input, and its queries and keys across all heads."""

from transformers import PreTrainedConfig

from shardline.layers.decoder_layer import LayerSpec, Norms
from shardline.layers.full_norm_attention import FullNormAttention
from shardline.layers.parameters import NormSpec
from shardline.models.families import llama
from shardline.models.families.common import rope
from shardline.models.spec import ModelSpec

NAMES = llama.NAMES.extended(
    {"post_attention_layernorm": "attn_out_norm", "post_feedforward_layernorm": "mlp_out_norm"}
)


def spec(config: PreTrainedConfig) -> ModelSpec:
    norm, bias = NormSpec(config.rms_norm_eps), config.attention_bias

    def layer(layer_type: str) -> LayerSpec:
        rotary, window = rope(config, llama.head_size(config), layer_type), llama.window(config, layer_type)
        mixer = llama.attention(
            config, FullNormAttention, rope=rotary, window=window, norm=norm, qkv_bias=bias, out_bias=bias
        )
        return LayerSpec(mixer, llama.dense(config), Norms(norm, "output"))

    return llama.model(config, map(layer, config.layer_types))
