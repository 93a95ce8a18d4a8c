"""Qwen3-Next and Qwen3.5: gated delta layers between layers of gated attention, with or without experts."""

from msgspec.structs import replace
from transformers import PreTrainedConfig

from shardline.layers.decoder_layer import LayerSpec, Norms
from shardline.layers.dense import Dense
from shardline.layers.experts import SHARED, Experts, RoutingSpec
from shardline.layers.gated_delta import GatedDelta
from shardline.layers.parameters import NormSpec
from shardline.models.families import llama, mixtral, qwen3_moe
from shardline.models.families.common import activation, has_fused_projections, mixers, require_silu, rope
from shardline.models.spec import ModelSpec

NAMES = mixtral.NAMES.extended(
    {
        **{f"linear_attn.in_proj_{name}": f"delta.{name}" for name in ("qkv", "z", "b", "a", "qkvz", "ba")},
        "linear_attn.conv1d": "delta.conv",
        "linear_attn.dt_bias": "delta.dt_bias",
        "linear_attn.A_log": "delta.a_log",
        "linear_attn.norm": "delta.norm",
        "linear_attn.out_proj": "delta.out",
        **{f"mlp.shared_expert.{name}_proj": f"{SHARED}.{name}" for name in ("gate", "up", "down")},
        "mlp.shared_expert_gate": "mlp.shared_gate",
    }
)


def spec(config: PreTrainedConfig) -> ModelSpec:
    require_silu(config.hidden_act)
    norm, bias = NormSpec(config.rms_norm_eps, offset=1), config.attention_bias
    rotary = rope(config, llama.head_size(config), partial=True)
    attention = llama.attention(config, rope=rotary, qk_norm=norm, output_gate=True, qkv_bias=bias, out_bias=bias)
    delta = GatedDelta(
        heads=config.linear_num_value_heads,
        key_heads=config.linear_num_key_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
        norm=NormSpec(config.rms_norm_eps),
        interleaved=config.model_type == "qwen3_next" and has_fused_projections(config),
    )
    layers = enumerate(mixers(config.layer_types, {"linear_attention": delta, "full_attention": attention}))
    return llama.model(config, (LayerSpec(mixer, _ffn(config, index), Norms(norm)) for index, mixer in layers))


def _ffn(config: PreTrainedConfig, index: int) -> Dense | Experts:
    function = activation(config.hidden_act)
    if config.model_type == "qwen3_5_text":
        return llama.dense(config)
    if config.model_type == "qwen3_next":
        ffn = qwen3_moe.ffn(config, index)
    else:
        routing = RoutingSpec(config.num_experts_per_tok)
        ffn = Experts(count=config.num_experts, size=config.moe_intermediate_size, routing=routing, activation=function)
    shared = Dense(size=config.shared_expert_intermediate_size, activation=function, name=SHARED)
    return replace(ffn, shared=shared, shared_gate=True) if isinstance(ffn, Experts) else ffn
