"""Granite 4: Mamba-2 layers and attention layers, each with a shared MLP and perhaps experts beside it."""

import math

from transformers import PreTrainedConfig

from shardline.layers.decoder_layer import LayerSpec
from shardline.layers.dense import Dense
from shardline.layers.experts import SHARED, Experts, RoutingSpec
from shardline.layers.parameters import NormSpec
from shardline.layers.state_space import StateSpace
from shardline.models.families import llama, nemotron_h
from shardline.models.families.common import activation, has_fused_projections, mixers, require_silu, rope
from shardline.models.spec import ModelSpec

NAMES = llama.NAMES.extended(
    {
        **{f"mamba.{stored}": ours for stored, ours in nemotron_h.MAMBA_NAMES.items()},
        "shared_mlp.input_linear": f"{SHARED}.gate_up",
        "shared_mlp.gate_proj": f"{SHARED}.gate",
        "shared_mlp.up_proj": f"{SHARED}.up",
        "shared_mlp.output_linear": f"{SHARED}.down",
        "block_sparse_moe.router.layer": "mlp.router",
        "block_sparse_moe.router": "mlp.router",
        "block_sparse_moe.experts.*.gate_proj": "mlp.experts.*.gate",
        "block_sparse_moe.experts.*.up_proj": "mlp.experts.*.up",
        "block_sparse_moe.experts.*.gate_up_proj": "mlp.experts.*.gate_up",
        "block_sparse_moe.experts.*.down_proj": "mlp.experts.*.down",
    }
)


def spec(config: PreTrainedConfig) -> ModelSpec:
    norms, bias, ffn = llama.norms(config), config.attention_bias, _ffn(config)
    rotary = rope(config, llama.head_size(config)) if config.position_embedding_type == "rope" else None
    attention = llama.attention(config, rope=rotary, scale=config.attention_multiplier, qkv_bias=bias, out_bias=bias)
    each = mixers(config.layer_types, {"linear_attention": _mamba(config, norms.spec), "full_attention": attention})
    layers = (LayerSpec(mixer, ffn, norms, config.residual_multiplier) for mixer in each)
    return llama.model(config, layers, embed_scale=config.embedding_multiplier, logit_scale=1 / config.logits_scaling)


def _mamba(config: PreTrainedConfig, norm: NormSpec) -> StateSpace:
    require_silu(config.hidden_act)
    return StateSpace(
        heads=config.mamba_n_heads,
        head_size=config.mamba_d_head,
        groups=config.mamba_n_groups,
        state_size=config.mamba_d_state,
        taps=config.mamba_d_conv,
        norm=norm,
        step_limits=config.time_step_limit or (0, math.inf),
        bias=bool(config.mamba_proj_bias),
        conv_bias=bool(config.mamba_conv_bias),
    )


def _ffn(config: PreTrainedConfig) -> Dense | Experts:
    function = activation(config.hidden_act)
    shared = Dense(
        size=config.shared_intermediate_size, activation=function, fused=has_fused_projections(config), name=SHARED
    )
    if not (count := config.num_local_experts):
        return shared
    routing = RoutingSpec(config.num_experts_per_tok)
    return Experts(count=count, size=config.intermediate_size, routing=routing, activation=function, shared=shared)
