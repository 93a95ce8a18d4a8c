"""Phi-3 and Phi-4: Mistral with fused tensors and partial rotary."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shardline.models.families import llama
from shardline.models.spec import ModelSpec

NAMES = replace(
    llama.NAMES, block={**llama.NAMES.block, "self_attn.qkv_proj": "attn.qkv", "mlp.gate_up_proj": "mlp.gate_up"}
)


def spec(config: PreTrainedConfig) -> ModelSpec:
    layers = llama.layers(config, [config.sliding_window] * config.num_hidden_layers, partial_rope=True)
    return replace(llama.base(config, layers, config.rms_norm_eps, config.hidden_act), fused=True)
