"""ModernBERT: a rotary encoder, most of whose layers see a window on either side of a token."""

from transformers import PreTrainedConfig

from shardline.checkpoint.names import TensorNames
from shardline.checkpoint.pooler import LayerNorm, Linear, Pooler
from shardline.checkpoint.task import label_count
from shardline.layers.bidirectional_attention import BidirectionalAttention
from shardline.layers.decoder_layer import LayerSpec, Norms
from shardline.layers.dense import Dense
from shardline.layers.parameters import NormSpec
from shardline.models.families import llama
from shardline.models.families.common import activation, rope
from shardline.models.spec import ModelSpec

NAMES = TensorNames(
    outer={"embeddings.tok_embeddings": "embed", "embeddings.norm": "embed_norm", "final_norm": "norm"},
    block={
        "attn_norm": "attn_norm",
        "attn.Wqkv": "attn.qkv",
        "attn.Wo": "attn.o",
        "mlp_norm": "mlp_norm",
        "mlp.Wi": "mlp.gate_up",
        "mlp.Wo": "mlp.down",
    },
)


def spec(config: PreTrainedConfig) -> ModelSpec:
    heads, size = config.num_attention_heads, config.hidden_size // config.num_attention_heads
    norm = NormSpec(config.norm_eps, centered=True, bias=config.norm_bias)
    function = activation(config.hidden_activation)
    ffn = Dense(size=config.intermediate_size, activation=function, bias=config.mlp_bias, fused=True)

    def layer(index: int, layer_type: str) -> LayerSpec:
        mixer = BidirectionalAttention(
            heads=heads,
            kv_heads=heads,
            head_size=size,
            scale=size**-0.5,
            rope=rope(config, size, layer_type),
            window=llama.window(config, layer_type),
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            fused=True,
        )
        return LayerSpec(mixer, ffn, Norms(norm, skips_first=index == 0))

    return llama.model(config, (layer(*numbered) for numbered in enumerate(config.layer_types)), embed_norm=norm)


def classifier(config: PreTrainedConfig) -> Pooler:
    size = config.hidden_size
    head = (
        Linear("head.dense", size, size, config.classifier_bias, activation(config.classifier_activation)),
        LayerNorm("head.norm", size, config.norm_eps, config.norm_bias),
        Linear("classifier", size, label_count(config)),
    )
    return Pooler((config.classifier_pooling,), head)
