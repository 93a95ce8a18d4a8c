"""Gemma 4. Its global layers have wider heads, and may use their keys as values.

The small models add per-layer embeddings and end in layers with shared KV. One larger model has experts.
"""

from dataclasses import replace

from transformers import PreTrainedConfig

from shardline.layers.attention import Attention
from shardline.layers.decoder_layer import LayerSpec, Norms
from shardline.layers.dense import Dense
from shardline.layers.dense_and_experts import DenseAndExperts
from shardline.layers.experts import Experts, RoutingSpec
from shardline.layers.parameters import NormSpec
from shardline.layers.per_layer_embedding import PerLayerEmbeddingSpec
from shardline.layers.shared_attention import SharedAttention
from shardline.models.families import gemma, llama
from shardline.models.families.common import NotNative, activation, rope
from shardline.models.spec import ModelSpec

_OUTER = {
    "embed_tokens_per_layer": "per_layer.embed",
    "per_layer_model_projection": "per_layer.project",
    "per_layer_projection_norm": "per_layer.norm",
}
NAMES = replace(gemma.NAMES, outer={**gemma.NAMES.outer, **_OUTER}).extended(
    {
        "layer_scalar": "scale",
        "per_layer_input_gate": "per_layer.gate",
        "per_layer_projection": "per_layer.out",
        "post_per_layer_input_norm": "per_layer.out_norm",
        "post_feedforward_layernorm_1": "mlp.dense_out_norm",
        "pre_feedforward_layernorm_2": "mlp.routed_norm",
        "post_feedforward_layernorm_2": "mlp.routed_out_norm",
        "router.proj": "mlp.router",
        "router.scale": "mlp.router_norm",
        "router.per_expert_scale": "mlp.expert_scales",
    }
    | {f"experts.*.{name}_proj": f"mlp.experts.*.{name}" for name in ("gate", "up", "gate_up", "down")}
)


def spec(config: PreTrainedConfig) -> ModelSpec:
    if config.use_bidirectional_attention == "all":
        raise NotNative("bidirectional attention")
    first_shared = config.num_hidden_layers - config.num_kv_shared_layers
    if set(config.layer_types[:first_shared]) != set(config.layer_types):
        raise NotNative("shared KV without a layer that writes it")
    norm, function = NormSpec(config.rms_norm_eps), activation(config.hidden_activation)

    def layer(index: int, layer_type: str) -> LayerSpec:
        own, shares, window = config.per_layer_config[index], index >= first_shared, llama.window(config, layer_type)
        mixer = llama.attention(
            own,
            SharedAttention if shares else Attention,
            scale=1.0,
            rope=rope(own, own.head_dim, layer_type),
            window=window,
            qk_norm=norm,
            value_norm_eps=norm.eps,
            keys_as_values=config.attention_k_eq_v and window is None,
            always_causal=window is None and config.model_type == "gemma4_text",
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
        )
        dense = Dense(
            size=config.intermediate_size * (1 + (shares and config.use_double_wide_mlp)), activation=function
        )
        if not getattr(config, "enable_moe_block", False):
            return LayerSpec(mixer, dense, Norms(norm, "sandwich"))
        experts = Experts(
            count=config.num_experts,
            size=config.moe_intermediate_size,
            routing=RoutingSpec(config.top_k_experts),
            activation=function,
            expert_scales=True,
        )
        return LayerSpec(mixer, DenseAndExperts(dense=dense, experts=experts, norm=norm), Norms(norm, "sandwich"))

    size = getattr(config, "hidden_size_per_layer_input", 0)
    if size and config.vocab_size_per_layer_input != config.vocab_size:
        raise NotNative("per-layer embeddings of another vocabulary")
    return llama.model(
        config,
        (layer(*pair) for pair in enumerate(config.layer_types)),
        embed_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
        per_layer_embedding=PerLayerEmbeddingSpec(size, function, norm) if size else None,
        layer_scales=True,
    )


def read_as(whole: PreTrainedConfig) -> tuple[tuple[int, int], ...]:
    """A model with towers embeds the tokens that stand for their outputs as padding."""
    tokens, padding = (whole.image_token_id, whole.video_token_id, whole.audio_token_id), whole.text_config.pad_token_id
    return () if padding is None else tuple((token, padding) for token in tokens if token is not None)
