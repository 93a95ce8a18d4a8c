"""BERT, which llama.cpp also converts RoBERTa and XLM-RoBERTa to, and ModernBERT."""

from gguf import PoolingType
from torch.nn import functional

from shardline.checkpoint.gguf import rope
from shardline.checkpoint.gguf.model import FULL, SLIDING, Config, GgufModel, Unsupported

_BERT_NAMES = {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    **{f"attn_{name[0]}": f"attention.self.{name}" for name in ("query", "key", "value")},
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
_MODERN_NAMES = {
    "token_embd": "embeddings.tok_embeddings",
    "token_embd_norm": "embeddings.norm",
    "output_norm": "final_norm",
    "attn_norm": "attn_norm",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.Wo",
    "ffn_norm": "mlp_norm",
    "ffn_up": "mlp.Wi",
    "ffn_down": "mlp.Wo",
    "cls": "head.dense",
    "cls.norm": "head.norm",
    "cls.output": "classifier",
}


def bert(model: GgufModel) -> Config:
    if ("cls.weight" in model.tensors) != ("cls.output.weight" in model.tensors):
        raise Unsupported("a classifier of which the converter has dropped a layer")
    model.split_qkv()
    model.names |= _BERT_NAMES
    model.tensors["token_types.weight"] = model.tensors["token_types.weight"].reshaped(-1, model.hidden_size)
    config = model.config(
        "bert",
        layer_norm_eps=model.eps,
        type_vocab_size=model.tensors["token_types.weight"].shape[0],
    )
    tokenizer = model.metadata.within("tokenizer.ggml")
    if tokenizer.get("model", str, "bert") == "bert":
        model.names |= {"cls": "pooler.dense", "cls.output": "classifier"}
        return config
    # RoBERTa's positions start after its padding token's number. The converter cuts off the rows before that.
    model.names |= {"cls": "classifier.dense", "cls.output": "classifier.out_proj"}
    unused, rows = tokenizer.size("padding_token_id", 1) + 1, model.tensors["position_embd.weight"]
    shape = (unused + rows.shape[0], rows.shape[1])
    model.tensors[rows.name] = rows.computed(lambda own: functional.pad(own, (0, 0, unused, 0)), shape)
    return config | {"model_type": "roberta", "pad_token_id": unused - 1, "max_position_embeddings": shape[0]}


def modern_bert(model: GgufModel) -> Config:
    metadata, scaled = model.metadata, rope.parameters(model)
    model.names |= _MODERN_NAMES
    pooling = metadata.get("classifier.pooling_type", int, PoolingType.MEAN)
    return model.config(
        "modernbert",
        norm_eps=model.eps,
        norm_bias="output_norm.bias" in model.tensors,
        mlp_bias=model.has("ffn_up.bias"),
        hidden_activation=metadata.get("hidden_activation", str, "gelu"),
        local_attention=metadata.size("attention.sliding_window"),
        global_attn_every_n_layers=metadata.size("attention.sliding_window_pattern", 3),
        rope_parameters={FULL: scaled, SLIDING: rope.plain(metadata.get("rope.freq_base_swa", float, 10000.0))},
        classifier_pooling="cls" if pooling == PoolingType.CLS else "mean",
        classifier_bias="cls.bias" in model.tensors,
        cls_token_id=None,
        sep_token_id=None,
    )
