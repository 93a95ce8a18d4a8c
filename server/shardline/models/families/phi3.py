"""Phi-3 and Phi-4: Mistral with fused tensors and partial rotary."""

from transformers import PreTrainedConfig

from shardline.layers.decoder_layer import LayerSpec
from shardline.models.families import llama
from shardline.models.families.common import rope
from shardline.models.spec import ModelSpec

NAMES = llama.NAMES.extended({"self_attn.qkv_proj": "attn.qkv", "mlp.gate_up_proj": "mlp.gate_up"})


def spec(config: PreTrainedConfig) -> ModelSpec:
    rotary = rope(config, llama.head_size(config), partial=True)
    mixer = llama.attention(config, rope=rotary, window=config.sliding_window, fused=True)
    layer = LayerSpec(mixer, llama.dense(config, fused=True), llama.norms(config))
    return llama.model(config, [layer] * config.num_hidden_layers)
