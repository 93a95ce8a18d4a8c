"""Mixtral, and the names that the families with experts share."""

from transformers import PreTrainedConfig

from shardline.layers.decoder_layer import LayerSpec
from shardline.layers.experts import SHARED, Experts, RoutingSpec
from shardline.models.families import llama
from shardline.models.families.common import activation
from shardline.models.spec import ModelSpec

_MOE = {
    "gate": "mlp.router",
    "gate.e_score_correction_bias": "mlp.correction_bias",
    "e_score_correction_bias": "mlp.correction_bias",
    "experts.*.gate_proj": "mlp.experts.*.gate",
    "experts.*.up_proj": "mlp.experts.*.up",
    "experts.*.gate_up_proj": "mlp.experts.*.gate_up",
    "experts.*.down_proj": "mlp.experts.*.down",
    "experts.*.w1": "mlp.experts.*.gate",
    "experts.*.w3": "mlp.experts.*.up",
    "experts.*.w2": "mlp.experts.*.down",
    "shared_experts.gate_proj": f"{SHARED}.gate",
    "shared_experts.up_proj": f"{SHARED}.up",
    "shared_experts.down_proj": f"{SHARED}.down",
}
# The releases of Mixtral and MiniMax say `block_sparse_moe`, which transformers renames as it loads them.
NAMES = llama.NAMES.extended(
    {f"{moe}.{name}": ours for moe in ("mlp", "block_sparse_moe") for name, ours in _MOE.items()}
)


def spec(config: PreTrainedConfig) -> ModelSpec:
    ffn = Experts(
        count=config.num_local_experts,
        size=config.intermediate_size,
        routing=RoutingSpec(config.num_experts_per_tok),
        activation=activation(config.hidden_act),
    )
    layer = LayerSpec(llama.attention(config, window=config.sliding_window), ffn, llama.norms(config))
    return llama.model(config, [layer] * config.num_hidden_layers)
