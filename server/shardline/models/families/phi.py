"""Phi-1.5 and Phi-2: attention and the feed-forward network side by side, and partial rotary."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shardline.checkpoint.names import TensorNames
from shardline.models.families import llama
from shardline.models.spec import ModelSpec

NAMES = TensorNames(
    outer={"embed_tokens": "embed", "final_layernorm": "norm", "lm_head": "head"},
    block={
        "input_layernorm": "attn_norm",
        "self_attn.q_proj": "attn.q",
        "self_attn.k_proj": "attn.k",
        "self_attn.v_proj": "attn.v",
        "self_attn.dense": "attn.o",
        "self_attn.q_layernorm": "attn.q_norm",
        "self_attn.k_layernorm": "attn.k_norm",
        "mlp.fc1": "mlp.up",
        "mlp.fc2": "mlp.down",
    },
)


def spec(config: PreTrainedConfig) -> ModelSpec:
    return replace(
        llama.base(config, llama.layers(config, partial_rope=True), config.layer_norm_eps, config.hidden_act),
        order="parallel",
        norm="layer",
        qk_norm=config.qk_layernorm,
        gated=False,
        biased=("attn", "mlp", "head"),
    )
