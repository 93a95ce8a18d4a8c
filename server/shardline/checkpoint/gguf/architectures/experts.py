"""The mixtures of experts that are neither hybrids nor variants of a dense architecture."""

import torch

from shardline.checkpoint.gguf import rope
from shardline.checkpoint.gguf.model import Config, GgufModel, Unsupported

_LATENT_NAMES = {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
}


def qwen3_moe(model: GgufModel) -> Config:
    model.split_qkv()
    return model.config("qwen3_moe", rope_parameters=rope.parameters(model), **qwen_experts(model))


def qwen_experts(model: GgufModel) -> Config:
    """The file does not say whether the chosen experts' weights are normalized. In every release they are."""
    return _sizes(model, "num_experts") | {
        "norm_topk_prob": True,
        "mlp_only_layers": [layer for layer in range(model.layers) if model.has("ffn_down.weight", layer)],
    }


def gpt_oss(model: GgufModel) -> Config:
    model.split_qkv()
    model.names |= {"attn_sinks": "self_attn.sinks", "ffn_gate_inp": "mlp.router"}
    rotary = rope.parameters(model)
    return model.config(
        "gpt_oss",
        layer_types=model.layer_types(2),
        sliding_window=model.metadata.size("attention.sliding_window"),
        # As it is released. The file has no place for that setting.
        rope_parameters=rotary | {"truncate": False} if rotary["rope_type"] == "yarn" else rotary,
        **_sizes(model, "num_local_experts", "intermediate_size"),
    )


def minimax_m2(model: GgufModel) -> Config:
    model.split_qkv()
    rotary = rope.parameters(model, partial=True)
    return model.config("minimax_m2", rope_parameters=rotary, **_sizes(model, "num_local_experts", "intermediate_size"))


def glm4_moe(model: GgufModel) -> Config:
    model.split_qkv()
    rotary, has_norm = rope.parameters(model, partial=True), model.has("attn_q_norm")
    return model.config("glm4_moe", rope_parameters=rotary, use_qk_norm=has_norm, **sigmoid_experts(model))


def deepseek(model: GgufModel) -> Config:
    """Also Kimi K2 and GLM-4.7-Flash."""
    metadata = model.metadata
    if not model.has("exp_probs_b") or "attention.temperature_scale" in metadata:
        raise Unsupported("the routing of DeepSeek-V2 or Mistral Large")
    model.names |= _LATENT_NAMES
    _join_keys_and_values(model)
    rotary, rotated = rope.parameters(model), metadata.size("rope.dimension_count")
    if rotary["rope_type"] == "yarn" and (weight := metadata.get("rope.scaling.yarn_log_multiplier", float, 0.0)):
        rotary |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * weight)
    if (key_size := metadata.size("attention.key_length_mla", model.head_size)) <= rotated:
        raise ValueError(f"it rotates {rotated} of a head's {key_size} values")
    return model.config(
        "deepseek_v3",
        head_dim=...,
        num_key_value_heads=model.heads,
        q_lora_rank=metadata.size("attention.q_lora_rank", 0) or None,
        kv_lora_rank=metadata.size("attention.kv_lora_rank"),
        qk_rope_head_dim=rotated,
        qk_nope_head_dim=key_size - rotated,
        v_head_dim=metadata.size("attention.value_length_mla", metadata.size("attention.value_length")),
        attention_bias=model.has("attn_output.bias"),
        rope_parameters=rotary,
        **sigmoid_experts(model),
    )


def sigmoid_experts(model: GgufModel) -> Config:
    metadata = model.metadata
    return _sizes(model, "n_routed_experts") | {
        "n_shared_experts": metadata.size("expert_shared_count", 0),
        "first_k_dense_replace": metadata.size("leading_dense_block_count", 0),
        "n_group": metadata.size("expert_group_count", 1) or 1,
        "topk_group": metadata.size("expert_group_used_count", 1) or 1,
        "norm_topk_prob": metadata.get("expert_weights_norm", bool, False),
        "routed_scaling_factor": metadata.get("expert_weights_scale", float, 1.0),
    }


def _sizes(model: GgufModel, count: str, width: str = "moe_intermediate_size") -> Config:
    return {
        count: model.expert_count(),
        width: model.first("ffn_down_exps.weight").shape[2],
        "num_experts_per_tok": model.metadata.size("expert_used_count"),
    }


def _join_keys_and_values(model: GgufModel) -> None:
    """The converter splits `kv_b` into each head's transposed keys, and its values."""
    for name in model.in_layers("attn_k_b.weight"):
        keys, values = model.tensors.pop(name), model.tensors.pop(name.replace("attn_k_b", "attn_v_b"))
        heads, rank, size = keys.shape
        if values.shape[::2] != (heads, rank):
            raise ValueError(f"{values.name} does not fit {keys.name}")
        model.tensors[name.replace("attn_k_b", "attn_kv_b")] = keys.computed(
            lambda own, values=values: torch.cat([own.mT, values.read().float()], 1),  # type: ignore[misc]
            (heads * (size + values.shape[1]), rank),
        )
