"""SmolLM3: Llama, with some layers that have no rotary embedding."""

from transformers import PreTrainedConfig

from shardline.layers.decoder_layer import LayerSpec
from shardline.models.families import llama
from shardline.models.families.common import rope
from shardline.models.spec import ModelSpec

NAMES = llama.NAMES


def spec(config: PreTrainedConfig) -> ModelSpec:
    bias, ffn = config.attention_bias, llama.dense(config, bias=config.mlp_bias)

    def layer(index: int) -> LayerSpec:
        # Despite its name, `no_rope_layers` has a 1 for each layer with one.
        rotary = rope(config, llama.head_size(config)) if config.no_rope_layers[index] else None
        window = llama.window(config, config.layer_types[index])
        mixer = llama.attention(config, rope=rotary, window=window, qkv_bias=bias, out_bias=bias)
        return LayerSpec(mixer, ffn, llama.norms(config))

    return llama.model(config, map(layer, range(config.num_hidden_layers)))
