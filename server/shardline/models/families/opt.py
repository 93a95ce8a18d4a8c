"""OPT. The 350m model normalizes after each half, and projects narrower embeddings in and out."""

from transformers import PreTrainedConfig

from shardline.checkpoint.names import TensorNames
from shardline.layers.attention import Attention
from shardline.layers.decoder_layer import LayerSpec, Norms
from shardline.layers.dense import Dense
from shardline.layers.parameters import NormSpec
from shardline.models.families import llama
from shardline.models.families.common import NotNative, activation
from shardline.models.spec import ModelSpec

NAMES = TensorNames(
    outer={
        "embed_tokens": "embed",
        "embed_positions": "positions",
        "project_in": "project_in",
        "project_out": "project_out",
        "final_layer_norm": "norm",
        "lm_head": "head",
    },
    block={
        "self_attn_layer_norm": "attn_norm",
        "self_attn.q_proj": "attn.q",
        "self_attn.k_proj": "attn.k",
        "self_attn.v_proj": "attn.v",
        "self_attn.out_proj": "attn.o",
        "final_layer_norm": "mlp_norm",
        "fc1": "mlp.up",
        "fc2": "mlp.down",
    },
)


def spec(config: PreTrainedConfig) -> ModelSpec:
    if not config.layer_norm_elementwise_affine:
        raise NotNative("norms without weights")
    heads, size = config.num_attention_heads, config.hidden_size // config.num_attention_heads
    bias, norm = config.enable_bias, NormSpec(1e-5, centered=True)
    layer = LayerSpec(
        Attention(heads=heads, kv_heads=heads, head_size=size, scale=size**-0.5, qkv_bias=bias, out_bias=bias),
        Dense(size=config.ffn_dim, activation=activation(config.activation_function), gated=False, bias=bias),
        Norms(norm, "pre" if config.do_layer_norm_before else "post"),
    )
    return llama.model(
        config,
        [layer] * config.num_hidden_layers,
        final_norm=norm if config.do_layer_norm_before and not config._remove_final_layer_norm else None,
        embed_size=config.word_embed_proj_dim if config.word_embed_proj_dim != config.hidden_size else None,
        learned_positions=config.max_position_embeddings,
        position_offset=2,
    )
