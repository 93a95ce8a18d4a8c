"""Gemma 2 caps its attention scores. Gemma 3 normalizes queries and keys, and has a rope for each kind of layer."""

from dataclasses import replace

from transformers import PreTrainedConfig

from shardline.checkpoint import rope
from shardline.models.families import llama
from shardline.models.families.common import NotNative
from shardline.models.spec import LayerSpec, ModelSpec

NAMES = replace(
    llama.NAMES,
    block={
        **llama.NAMES.block,
        "post_attention_layernorm": "attn_out_norm",
        "pre_feedforward_layernorm": "mlp_norm",
        "post_feedforward_layernorm": "mlp_out_norm",
    },
)


def spec(config: PreTrainedConfig) -> ModelSpec:
    if config.use_bidirectional_attention:
        raise NotNative("bidirectional attention")
    third = config.model_type != "gemma2"
    ropes = {kind: rope.build(config, kind if third else None, config.head_dim, False) for kind in config.layer_types}
    layers = tuple(
        LayerSpec(config.query_pre_attn_scalar**-0.5, ropes[kind], window)
        for kind, window in zip(config.layer_types, llama.windows_by_type(config), strict=True)
    )
    return replace(
        llama.base(config, layers, config.rms_norm_eps, config.hidden_activation),
        order="sandwich",
        norm_offset=1,
        qk_norm=third,
        biased=("attn",) * config.attention_bias,
        embed_scale=config.hidden_size**0.5,
        attention_cap=None if third else config.attn_logit_softcapping,
        logit_cap=config.final_logit_softcapping,
    )
