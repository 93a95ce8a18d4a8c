"""OPT. The 350m model normalizes after each half, and projects narrower embeddings in and out."""

from transformers import PreTrainedConfig

from shardline.checkpoint.names import TensorNames
from shardline.models.families.common import NotNative, activation
from shardline.models.spec import LayerSpec, ModelSpec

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
    head_size = config.hidden_size // config.num_attention_heads
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.ffn_dim,
        heads=config.num_attention_heads,
        kv_heads=config.num_attention_heads,
        head_size=head_size,
        layers=(LayerSpec(head_size**-0.5),) * config.num_hidden_layers,
        tied_head=config.tie_word_embeddings,
        order="pre" if config.do_layer_norm_before else "post",
        norm="layer",
        norm_eps=1e-5,
        final_norm=config.do_layer_norm_before and not config._remove_final_layer_norm,
        activation=activation(config.activation_function),
        gated=False,
        biased=("attn", "mlp") * config.enable_bias,
        embed_size=config.word_embed_proj_dim if config.word_embed_proj_dim != config.hidden_size else None,
        learned_positions=config.max_position_embeddings,
        position_offset=2,
    )
