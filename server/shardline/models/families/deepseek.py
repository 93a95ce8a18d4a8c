"""DeepSeek V3, Kimi K2 and GLM-4.7-Flash: latent attention, and sigmoid routing beside a shared expert."""

import math

from transformers import PreTrainedConfig

from shardline.layers.decoder_layer import LayerSpec
from shardline.layers.dense import Dense
from shardline.layers.experts import SHARED, Experts, RoutingSpec
from shardline.layers.latent_attention import LatentAttention
from shardline.layers.parameters import NormSpec
from shardline.models.families import llama, mixtral
from shardline.models.families.common import activation, rope
from shardline.models.spec import ModelSpec

NAMES = mixtral.NAMES.extended(
    {
        "self_attn.q_a_proj": "attn.q_a",
        "self_attn.q_a_layernorm": "attn.q_a_norm",
        "self_attn.q_b_proj": "attn.q_b",
        "self_attn.kv_a_proj_with_mqa": "attn.kv_a",
        "self_attn.kv_a_layernorm": "attn.kv_a_norm",
        "self_attn.kv_b_proj": "attn.kv_b",
    }
)


def spec(config: PreTrainedConfig) -> ModelSpec:
    if config.model_type == "glm4_moe_lite":
        is_sparse = [layer_type == "sparse" for layer_type in config.mlp_layer_types]
    else:
        is_sparse = [index >= config.first_k_dense_replace for index in range(config.num_hidden_layers)]
    mixer, norms = attention(config), llama.norms(config)
    layers = (LayerSpec(mixer, experts(config) if sparse else llama.dense(config), norms) for sparse in is_sparse)
    return llama.model(config, layers, prediction_layers=prediction_layers(config))


def attention(config: PreTrainedConfig) -> LatentAttention:
    scale, parameters = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5, config.rope_parameters
    if parameters["rope_type"] != "default" and (weight := parameters.get("mscale_all_dim")):
        scale *= (1 + 0.1 * weight * math.log(max(parameters["factor"], 1))) ** 2  # YaRN's, on all of a head
    return LatentAttention(
        heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        latent_size=config.kv_lora_rank,
        nope_size=config.qk_nope_head_dim,
        rope_size=config.qk_rope_head_dim,
        value_size=config.v_head_dim,
        scale=scale,
        rope=rope(config, config.qk_rope_head_dim),
        interleaved=bool(config.rope_interleave),
        norm=NormSpec(1e-6),  # whatever rms_norm_eps is, as in transformers
        bias=config.attention_bias,
    )


def experts(config: PreTrainedConfig) -> Experts:
    size, function = config.moe_intermediate_size, activation(config.hidden_act)
    return Experts(
        count=config.n_routed_experts,
        size=size,
        routing=RoutingSpec(
            config.num_experts_per_tok,
            "sigmoid",
            groups=config.n_group,
            top_groups=config.topk_group,
            normalize=bool(config.norm_topk_prob),
            scale=config.routed_scaling_factor,
        ),
        activation=function,
        correction_bias=True,
        shared=Dense(size=size * shared, activation=function, name=SHARED)
        if (shared := config.n_shared_experts)
        else None,
    )


def prediction_layers(config: PreTrainedConfig) -> int:
    """Releases have one, even where a fine-tune's config has lost the setting."""
    return getattr(config, "num_nextn_predict_layers", None) or 1
