"""Llama, its descendants, and the other architectures that have only attention and dense layers."""

from shardline.checkpoint.gguf import rope
from shardline.checkpoint.gguf.model import FULL, SLIDING, Config, GgufModel


def llama(model: GgufModel) -> Config:
    """Also Mistral and Mixtral. The converter drops their sliding windows."""
    if not model.metadata.size("expert_count", 0):
        return like_llama(model, "llama")
    top_k = model.metadata.size("expert_used_count")
    return like_llama(model, "mixtral") | {"num_local_experts": model.expert_count(), "num_experts_per_tok": top_k}


def like_llama(model: GgufModel, model_type: str) -> Config:
    model.split_qkv()
    model.undo_rotary_pairs()
    return model.config(model_type, rope_parameters=rope.parameters(model), mlp_bias=model.has("ffn_down.bias"))


def mistral3(model: GgufModel) -> Config:
    if not (beta := model.metadata.get("attention.temperature_scale", float, 0.0)):
        return llama(model)
    config = like_llama(model, "ministral3")
    weight = model.metadata.get("rope.scaling.yarn_log_multiplier", float, 0.0)
    config["rope_parameters"] |= {"llama_4_scaling_beta": beta, "mscale": 1.0, "mscale_all_dim": weight}
    return config


def smollm3(model: GgufModel) -> Config:
    return like_llama(model, "smollm3") | {"no_rope_layer_interval": 4}


def qwen2(model: GgufModel) -> Config:
    """Also the language model of Qwen2-VL, whose M-RoPE is the plain one for text."""
    model.split_qkv()
    return model.config("qwen2", rope_parameters=rope.parameters(model))


def qwen3(model: GgufModel) -> Config:
    return qwen2(model) | {"model_type": "qwen3"}


def olmo(model: GgufModel) -> Config:
    """OLMo 2 is OLMo 3 without sliding windows."""
    model.split_qkv()
    scaled = rope.parameters(model)
    return model.config(
        "olmo3",
        layer_types=model.layer_types(4),
        sliding_window=model.metadata.size("attention.sliding_window", 0) or ...,
        rope_parameters={
            FULL: scaled,
            SLIDING: rope.plain(model.metadata.get("rope.freq_base_swa", float, scaled["rope_theta"])),
        },
    )


def phi2(model: GgufModel) -> Config:
    model.split_qkv()
    model.names |= {"output_norm": "final_layernorm", "attn_output": "self_attn.dense"}
    model.names |= {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
    return model.config(
        "phi",
        intermediate_size=model.first("ffn_up.weight").shape[0],
        layer_norm_eps=model.eps,
        rope_parameters=rope.parameters(model, partial=True),
    )


def phi3(model: GgufModel) -> Config:
    model.names |= {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
    context = model.metadata.get("context_length", int)
    return model.config(
        "phi3",
        sliding_window=model.metadata.size("attention.sliding_window", 0) or None,
        original_max_position_embeddings=model.metadata.get("rope.scaling.original_context_length", int, context),
        rope_parameters=rope.parameters(model, partial=True),
    )


def gpt2(model: GgufModel) -> Config:
    model.names |= {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f"}
    model.names |= {"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"}
    model.names |= {"ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"}
    return model.config(
        "gpt2",
        n_inner=model.first("ffn_up.weight").shape[0],
        layer_norm_epsilon=model.eps,
        max_position_embeddings=model.tensors["position_embd.weight"].shape[0],
    )
