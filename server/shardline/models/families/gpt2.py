"""GPT-2."""

from transformers import PreTrainedConfig

from shardline.checkpoint.names import TensorNames
from shardline.layers.attention import Attention
from shardline.layers.decoder_layer import LayerSpec, Norms
from shardline.layers.dense import Dense
from shardline.layers.parameters import NormSpec
from shardline.models.families import llama
from shardline.models.families.common import activation
from shardline.models.spec import ModelSpec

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
    heads, head_size = config.n_head, config.n_embd // config.n_head
    scale = head_size**-0.5 if config.scale_attn_weights else 1
    function = activation(config.activation_function)
    ffn = Dense(size=config.n_inner or 4 * config.n_embd, activation=function, gated=False, bias=True)

    def layer(index: int) -> LayerSpec:
        mixer = Attention(
            heads=heads,
            kv_heads=heads,
            head_size=head_size,
            scale=scale / (index + 1 if config.scale_attn_by_inverse_layer_idx else 1),
            qkv_bias=True,
            out_bias=True,
            fused=True,
        )
        return LayerSpec(mixer, ffn, Norms(NormSpec(config.layer_norm_epsilon, centered=True)))

    return llama.model(config, map(layer, range(config.n_layer)), learned_positions=config.n_positions)
