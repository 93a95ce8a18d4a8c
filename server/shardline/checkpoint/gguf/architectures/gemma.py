"""Gemma 2, 3 and 4."""

from loguru import logger

from shardline.checkpoint.gguf import rope
from shardline.checkpoint.gguf.model import FULL, SLIDING, Config, GgufModel

_GEMMA_4_NAMES = {
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale": "layer_scalar",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{name}_exps": f"experts.*.{name}_proj" for name in ("gate", "up", "gate_up", "down")},
}


def gemma2(model: GgufModel) -> Config:
    model.undo_norm_offsets()
    return _config(model, "gemma2", period=2) | {
        "query_pre_attn_scalar": _query_scalar(model, layers_of_27b=46),
        "attn_logit_softcapping": model.metadata.optional("attn_logit_softcapping", float),
        "rope_parameters": rope.parameters(model),
    }


def gemma3(model: GgufModel) -> Config:
    model.undo_norm_offsets()
    return _config(model, "gemma3_text", period=6) | {
        "query_pre_attn_scalar": _query_scalar(model, layers_of_27b=62),
        "rope_parameters": {FULL: rope.parameters(model), SLIDING: _sliding_rope(model)},
    }


def embedding_gemma(model: GgufModel) -> Config:
    if "dense_2.weight" not in model.tensors:
        logger.warning("The file lacks EmbeddingGemma's dense layers, so its vectors are not those of the original")
    return gemma3(model) | {"use_bidirectional_attention": True}


def gemma4(model: GgufModel) -> Config:
    model.names |= _GEMMA_4_NAMES
    metadata, config = model.metadata, _config(model, "gemma4_text", period=6)
    slides = [layer_type == SLIDING for layer_type in config["layer_types"]]
    kv_heads = dict(zip(slides, metadata.sizes("attention.head_count_kv", model.layers), strict=False))
    widths = metadata.sizes("feed_forward_length", model.layers)
    # The pairs that are not rotated have a huge factor.
    factors = rope.factors(model, "rope_freqs")
    rotated = {"rope_type": "proportional", "partial_rotary_factor": (factors.count(1) + 1e-6) / len(factors)}
    config |= {
        "head_dim": metadata.size("attention.key_length_swa"),
        "num_key_value_heads": kv_heads[slides[0]],
        "per_layer_config": {
            layer: {"head_dim": model.head_size, "num_key_value_heads": kv_heads[False]}
            for layer in range(model.layers)
            if not slides[layer]
        },
        "attention_k_eq_v": not model.has("attn_v.weight", slides.index(False)),
        "num_kv_shared_layers": metadata.size("attention.shared_kv_layers", 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": metadata.size("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "rope_parameters": {FULL: rope.parameters(model) | rotated, SLIDING: _sliding_rope(model)},
    }
    if not model.has("ffn_down_exps"):
        return config
    return config | {
        "enable_moe_block": True,
        "num_experts": model.expert_count(),
        "top_k_experts": metadata.size("expert_used_count"),
        "moe_intermediate_size": metadata.size("expert_feed_forward_length"),
    }


def _config(model: GgufModel, model_type: str, period: int) -> Config:
    model.split_qkv()
    model.names["ffn_norm"] = "pre_feedforward_layernorm"
    return model.config(
        model_type,
        layer_types=model.layer_types(period),
        sliding_window=model.metadata.size("attention.sliding_window", 0) or ...,
        final_logit_softcapping=model.metadata.optional("final_logit_softcapping", float) or None,
    )


def _query_scalar(model: GgufModel, layers_of_27b: int) -> int:
    """The file does not have it. llama.cpp, too, knows the one exception by its depth."""
    return model.hidden_size // model.heads if model.layers == layers_of_27b else model.head_size


def _sliding_rope(model: GgufModel) -> Config:
    return rope.plain(model.metadata.get("rope.freq_base_swa", float, 10000.0))
