"""Phi-1.5 and Phi-2: attention and the feed-forward network side by side, and partial rotary."""

from transformers import PreTrainedConfig

from shardline.checkpoint.names import TensorNames
from shardline.layers.decoder_layer import LayerSpec, Norms
from shardline.layers.parameters import NormSpec
from shardline.models.families import llama
from shardline.models.families.common import rope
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
    norm, rotary = NormSpec(config.layer_norm_eps, centered=True), rope(config, llama.head_size(config), partial=True)
    layer = LayerSpec(
        llama.attention(
            config, rope=rotary, qk_norm=norm if config.qk_layernorm else None, qkv_bias=True, out_bias=True
        ),
        llama.dense(config, gated=False, bias=True),
        Norms(norm, "parallel"),
    )
    return llama.model(config, [layer] * config.num_hidden_layers, head_bias=True)
