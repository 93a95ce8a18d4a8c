"""BERT. RoBERTa and XLM-RoBERTa number their positions differently, and have another classifier."""

from transformers import PreTrainedConfig

from shardline.checkpoint.names import TensorNames
from shardline.checkpoint.pooler import Linear, Pooler
from shardline.checkpoint.task import label_count
from shardline.layers.bidirectional_attention import BidirectionalAttention
from shardline.layers.decoder_layer import LayerSpec, Norms
from shardline.layers.dense import Dense
from shardline.layers.parameters import NormSpec
from shardline.layers.typed_positions import TypedPositions
from shardline.models.families import llama
from shardline.models.families.common import NotNative, activation
from shardline.models.spec import ModelSpec

NAMES = TensorNames(
    outer={
        "embeddings.word_embeddings": "embed",
        "embeddings.position_embeddings": "positions",
        "embeddings.token_type_embeddings": "token_types",
        "embeddings.LayerNorm": "embed_norm",
    },
    block={
        "attention.self.query": "attn.q",
        "attention.self.key": "attn.k",
        "attention.self.value": "attn.v",
        "attention.output.dense": "attn.o",
        "attention.output.LayerNorm": "attn_norm",
        "intermediate.dense": "mlp.up",
        "output.dense": "mlp.down",
        "output.LayerNorm": "mlp_norm",
    },
    layers="encoder.layer",
)


def spec(config: PreTrainedConfig) -> ModelSpec:
    if config.is_decoder or not config.type_vocab_size:
        raise NotNative("causal form" if config.is_decoder else "form without token types")
    heads, size = config.num_attention_heads, config.hidden_size // config.num_attention_heads
    norm = NormSpec(config.layer_norm_eps, centered=True)
    layer = LayerSpec(
        BidirectionalAttention(
            heads=heads, kv_heads=heads, head_size=size, scale=size**-0.5, qkv_bias=True, out_bias=True
        ),
        Dense(size=config.intermediate_size, activation=activation(config.hidden_act), gated=False, bias=True),
        Norms(norm, "post"),
    )
    padding_token = None if config.model_type == "bert" else config.pad_token_id
    positions = TypedPositions(config.max_position_embeddings, config.type_vocab_size, padding_token)
    layers = [layer] * config.num_hidden_layers
    return llama.model(config, layers, final_norm=None, embed_norm=norm, typed_positions=positions)


def classifier(config: PreTrainedConfig) -> Pooler:
    is_bert, size = config.model_type == "bert", config.hidden_size
    dense, out = ("pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
    return Pooler(("cls",), (Linear(dense, size, size, activation="tanh"), Linear(out, size, label_count(config))))
