"""LFM2 and its mixtures of experts: short convolutions between layers of attention."""

from transformers import PreTrainedConfig

from shardline.checkpoint.names import TensorNames
from shardline.layers.decoder_layer import LayerSpec, Norms
from shardline.layers.dense import Dense
from shardline.layers.experts import Experts, RoutingSpec
from shardline.layers.parameters import NormSpec
from shardline.layers.short_conv import ShortConv
from shardline.models.families import llama
from shardline.models.families.common import mixers
from shardline.models.spec import ModelSpec

_MLP = {"w1": "gate", "w3": "up", "w2": "down"}
_EXPERT = _MLP | {"gate_up_proj": "gate_up", "down_proj": "down"}
NAMES = TensorNames(
    outer={"embed_tokens": "embed", "embedding_norm": "norm", "lm_head": "head"},
    block={
        "operator_norm": "attn_norm",
        **{f"self_attn.{name}_proj": f"attn.{name}" for name in "qkv"},
        **{f"self_attn.{name}_layernorm": f"attn.{name}_norm" for name in "qk"},
        "self_attn.out_proj": "attn.o",
        "conv.in_proj": "conv.in",
        "conv.conv": "conv.conv",
        "conv.out_proj": "conv.out",
        "ffn_norm": "mlp_norm",
        **{f"feed_forward.{stored}": f"mlp.{ours}" for stored, ours in _MLP.items()},
        **{f"feed_forward.experts.*.{stored}": f"mlp.experts.*.{ours}" for stored, ours in _EXPERT.items()},
        "feed_forward.gate": "mlp.router",
        "feed_forward.expert_bias": "mlp.correction_bias",
    },
)


def spec(config: PreTrainedConfig) -> ModelSpec:
    norms = Norms(NormSpec(config.norm_eps))
    attention = llama.attention(config, qk_norm=norms.spec)
    conv = ShortConv(channels=config.hidden_size, taps=config.conv_L_cache, bias=config.conv_bias)
    layers = enumerate(mixers(config.layer_types, {"conv": conv, "full_attention": attention}))
    return llama.model(config, (LayerSpec(mixer, _ffn(config, index), norms) for index, mixer in layers))


def _ffn(config: PreTrainedConfig, index: int) -> Dense | Experts:
    size = config.intermediate_size
    if config.model_type == "lfm2" and config.block_auto_adjust_ff_dim:
        size = 2 * size // 3
        if (multiplier := config.block_ffn_dim_multiplier) is not None:
            size = -(-int(multiplier * size) // config.block_multiple_of) * config.block_multiple_of
    if config.model_type == "lfm2" or index < config.num_dense_layers:
        return Dense(size=size, activation="silu")
    routing = RoutingSpec(
        config.num_experts_per_tok,
        "sigmoid",
        normalize=config.norm_topk_prob,
        eps=1e-6,
        scale=config.routed_scaling_factor,
    )
    return Experts(
        count=config.num_experts,
        size=config.moe_intermediate_size,
        routing=routing,
        activation="silu",
        correction_bias=config.use_expert_bias,
    )
