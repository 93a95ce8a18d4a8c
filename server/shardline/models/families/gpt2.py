"""GPT-2."""

from transformers import PreTrainedConfig

from shardline.checkpoint.names import TensorNames
from shardline.models.families.common import activation
from shardline.models.spec import LayerSpec, ModelSpec

NAMES = TensorNames(
    outer={"wte": "embed", "wpe": "positions", "ln_f": "norm", "lm_head": "head"},
    block={
        "ln_1": "attn_norm",
        "attn.c_attn": "attn.qkv",
        "attn.c_proj": "attn.o",
        "ln_2": "mlp_norm",
        "mlp.c_fc": "mlp.up",
        "mlp.c_proj": "mlp.down",
    },
    layers="h",
    transposed=True,
)


def spec(config: PreTrainedConfig) -> ModelSpec:
    head_size = config.n_embd // config.n_head
    scale = head_size**-0.5 if config.scale_attn_weights else 1
    depths = range(1, config.n_layer + 1) if config.scale_attn_by_inverse_layer_idx else [1] * config.n_layer
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.n_embd,
        mlp_size=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_size=head_size,
        layers=tuple(LayerSpec(scale / depth) for depth in depths),
        tied_head=config.tie_word_embeddings,
        norm="layer",
        norm_eps=config.layer_norm_epsilon,
        activation=activation(config.activation_function),
        gated=False,
        biased=("attn", "mlp"),
        fused=True,
        learned_positions=config.n_positions,
    )
