"""The architectures with recurrent layers."""

from dataclasses import replace

import torch

from shardline.checkpoint.gguf import rope
from shardline.checkpoint.gguf.architectures import dense, experts
from shardline.checkpoint.gguf.model import FULL, Config, GgufModel, Unsupported

_LINEAR = "linear_attention"
_RECURRENT_NAMES = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
_DELTA_NAMES = {"attn_qkv": "in_proj_qkv", "attn_gate": "in_proj_z", "ssm_beta": "in_proj_b", "ssm_alpha": "in_proj_a"}
_PROJECTIONS = ("gate", "up", "down")


def qwen3_5(model: GgufModel) -> Config:
    _group_value_heads(model)
    return _gated_delta(model, "qwen3_5_moe_text" if model.has("ffn_down_exps") else "qwen3_5_text")


def qwen3_next(model: GgufModel) -> Config:
    """Its parts of `in_proj_qkvz` have their own types in the file, so they stay apart."""
    key_heads, heads = model.metadata.size("ssm.group_count"), model.metadata.size("ssm.time_step_rank")
    b, a = torch.arange(2 * heads).view(key_heads, 2, -1).unbind(1)
    model.split("ssm_ba", {"ssm_beta": b.flatten(), "ssm_alpha": a.flatten()})
    if model.has("ssm_in"):  # as it was converted at first
        key_size, values = model.metadata.size("ssm.state_size"), model.metadata.size("ssm.inner_size") // key_heads
        rows = torch.arange(2 * key_heads * (key_size + values)).view(key_heads, -1)
        q, k, v, z = (part.flatten() for part in rows.split([key_size, key_size, values, values], 1))
        model.split("ssm_in", {"attn_qkv": torch.cat([q, k, v]), "attn_gate": z})
    return _gated_delta(model, "qwen3_next") | {"fused_projections": False}


def _gated_delta(model: GgufModel, model_type: str) -> Config:
    metadata, layer_types = model.metadata, _layer_types(model, "ssm_out.weight", _LINEAR)
    model.split_qkv([layer for layer, layer_type in enumerate(layer_types) if layer_type == FULL])
    model.names |= {name: f"linear_attn.{ours}" for name, ours in (_RECURRENT_NAMES | _DELTA_NAMES).items()}
    model.undo_norm_offsets("ssm_norm.weight")
    _undo_recurrent(model)
    heads = metadata.size("ssm.time_step_rank")
    config = model.config(
        model_type,
        layer_types=layer_types,
        rope_parameters=rope.parameters(model, partial=True),
        linear_conv_kernel_dim=metadata.size("ssm.conv_kernel"),
        linear_key_head_dim=metadata.size("ssm.state_size"),
        linear_value_head_dim=metadata.size("ssm.inner_size") // heads,
        linear_num_key_heads=metadata.size("ssm.group_count"),
        linear_num_value_heads=heads,
    )
    if model_type == "qwen3_5_text":
        return config
    model.names |= {f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in _PROJECTIONS}
    model.names["ffn_gate_inp_shexp"] = "mlp.shared_expert_gate"
    model.edit(lambda gate: gate.reshaped(1, -1), "ffn_gate_inp_shexp")
    shared = {"shared_expert_intermediate_size": model.first("ffn_up_shexp.weight").shape[0]}
    return config | experts.qwen_experts(model) | shared


def _group_value_heads(model: GgufModel) -> None:
    """In transformers, the value heads of one key head are neighbours. The converter deals them out in rounds."""
    key_heads, heads = model.metadata.size("ssm.group_count"), model.metadata.size("ssm.time_step_rank")
    if key_heads == heads:
        return
    keys = 2 * key_heads * model.metadata.size("ssm.state_size")
    stored_heads = torch.arange(heads).view(-1, key_heads).T.flatten()
    values = torch.arange(model.metadata.size("ssm.inner_size")).view(heads, -1)[stored_heads].flatten()
    if model.first("ssm_out.weight").shape[1] != len(values):
        raise ValueError(f"ssm_out does not have {len(values)} inputs")
    model.edit(lambda tensor: tensor.take(stored_heads), "ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt")
    model.edit(lambda tensor: tensor.take(values), "attn_gate")
    model.edit(lambda tensor: replace(tensor, inputs=values.argsort()), "ssm_out.weight")
    channels = torch.cat([torch.arange(keys), keys + values])
    for conv in model.in_layers("ssm_conv1d.weight"):
        for name in (conv, conv.replace("ssm_conv1d", "attn_qkv")):
            model.tensors[name] = model.tensors[name].take(channels)


def granite(model: GgufModel) -> Config:
    """A Granite 4 without Mamba layers is converted to the older architectures, but keeps their sizes."""
    metadata = model.metadata
    multipliers = {
        "attention_multiplier": metadata.get("attention.scale", float, 0.0) or model.head_size**-0.5,
        "embedding_multiplier": metadata.get("embedding_scale", float, 1.0),
        "residual_multiplier": metadata.get("residual_scale", float, 1.0),
        "logits_scaling": metadata.get("logit_scale", float, 1.0),
    }
    has_experts = model.has("ffn_down_exps")
    if "ssm.inner_size" not in metadata:
        if has_experts:
            raise Unsupported("the experts of Granite 3")
        return dense.like_llama(model, "granite") | multipliers
    model.names |= {name: f"mamba.{ours}" for name, ours in _RECURRENT_NAMES.items()}
    shared = {"gate": "gate_proj", "up": "up_proj", "down": "output_linear"}
    model.names |= {f"ffn_{name}{'_shexp' * has_experts}": f"shared_mlp.{ours}" for name, ours in shared.items()}
    model.names |= {f"ffn_{name}_exps": f"block_sparse_moe.experts.*.{name}_proj" for name in (*shared, "gate_up")}
    model.names["ffn_gate_inp"] = "block_sparse_moe.router.layer"
    _undo_recurrent(model)
    heads, width = metadata.size("ssm.time_step_rank"), metadata.size("ssm.inner_size")
    return (
        dense.like_llama(model, "granitemoehybrid")
        | multipliers
        | {
            "fused_projections": False,
            "layer_types": _layer_types(model, "ssm_out.weight", _LINEAR),
            "position_embedding_type": "rope" if metadata.get("rope.scaling.finetuned", bool, True) else "nope",
            "num_local_experts": model.expert_count() if has_experts else 0,
            "num_experts_per_tok": metadata.size("expert_used_count", 0),
            "shared_intermediate_size": model.first(f"ffn_up{'_shexp' * has_experts}.weight").shape[0],
            "mamba_n_heads": heads,
            "mamba_d_head": width // heads,
            "mamba_expand": width // model.hidden_size,
            "mamba_n_groups": metadata.size("ssm.group_count"),
            "mamba_d_state": metadata.size("ssm.state_size"),
            "mamba_d_conv": metadata.size("ssm.conv_kernel"),
            "mamba_conv_bias": model.has("ssm_conv1d.bias"),
            "mamba_proj_bias": model.has("ssm_out.bias"),
        }
    )


def nemotron_h(model: GgufModel) -> Config:
    metadata = model.metadata
    mixer = _RECURRENT_NAMES | {
        **{f"attn_{name}": f"{name}_proj" for name in "qkv"},
        "attn_output": "o_proj",
        **{f"ffn_{name}": f"{name}_proj" for name in ("up", "down")},
        **{f"ffn_{name}_exps": f"experts.*.{name}_proj" for name in ("up", "down")},
        **{f"ffn_{name}_shexp": f"shared_experts.{name}_proj" for name in ("up", "down")},
        "ffn_gate_inp": "gate",
        "exp_probs_b.bias": "gate.e_score_correction_bias",
        "ffn_latent_down": "fc1_latent_proj",
        "ffn_latent_up": "fc2_latent_proj",
    }
    model.names |= {name: f"mixer.{ours}" for name, ours in mixer.items()}
    model.names |= {"token_embd": "embeddings", "output_norm": "norm_f", "attn_norm": "norm"}
    model.split_qkv()
    model.undo_rotary_pairs()  # though it rotates nothing
    _undo_recurrent(model)
    marks = {"ssm_out.weight": _LINEAR, "attn_output.weight": FULL, "ffn_gate_inp.weight": "moe"}
    heads = metadata.size("ssm.time_step_rank")
    config = model.config(
        "nemotron_h",
        num_hidden_layers=...,
        layers_block_type=[
            next((kind for mark, kind in marks.items() if model.has(mark, layer)), "mlp")
            for layer in range(model.layers)
        ],
        intermediate_size=model.first("ffn_up.weight").shape[0] if model.has("ffn_up") else ...,
        layer_norm_epsilon=model.eps,
        mamba_num_heads=heads,
        mamba_head_dim=metadata.size("ssm.inner_size") // heads,
        n_groups=metadata.size("ssm.group_count"),
        ssm_state_size=metadata.size("ssm.state_size"),
        conv_kernel=metadata.size("ssm.conv_kernel"),
        use_conv_bias=model.has("ssm_conv1d.bias"),
        use_bias=model.has("ssm_out.bias"),
        mlp_bias=model.has("ffn_down.bias") or model.has("ffn_down_shexp.bias"),
    )
    if not model.has("ffn_down_exps"):
        return config
    return (config | experts.sigmoid_experts(model)) | {
        "moe_shared_expert_intermediate_size": model.first("ffn_up_shexp.weight").shape[0],
        "moe_latent_size": metadata.size("moe_latent_size", 0) or None,
    }


def lfm2(model: GgufModel) -> Config:
    metadata, numbers = model.metadata, {"gate": 1, "down": 2, "up": 3}
    model.names |= {
        **dict.fromkeys(("token_embd_norm", "output_norm"), "embedding_norm"),
        "attn_norm": "operator_norm",
        "attn_output": "self_attn.out_proj",
        **{f"attn_{name}_norm": f"self_attn.{name}_layernorm" for name in "qk"},
        **{f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")},
        "ffn_norm": "ffn_norm",
        **{f"ffn_{name}": f"feed_forward.w{number}" for name, number in numbers.items()},
        **{f"ffn_{name}_exps": f"feed_forward.experts.*.w{number}" for name, number in numbers.items()},
        "ffn_gate_up_exps": "feed_forward.experts.*.gate_up_proj",
        "ffn_gate_inp": "feed_forward.gate",
        "exp_probs_b.bias": "feed_forward.expert_bias",
    }
    model.split_qkv()
    model.edit(lambda conv: conv.reshaped(conv.shape[0], 1, -1), "shortconv.conv.weight")
    config = model.config(
        "lfm2",
        layer_types=_layer_types(model, "shortconv.conv.weight", "conv"),
        rope_parameters=rope.parameters(model),
        norm_eps=model.eps,
        conv_L_cache=metadata.size("shortconv.l_cache"),
        conv_bias=model.has("shortconv.conv.bias"),
        block_auto_adjust_ff_dim=False,
    )
    if not model.has("ffn_down_exps"):
        return config
    return config | {
        "model_type": "lfm2_moe",
        "num_dense_layers": metadata.size("leading_dense_block_count", 0),
        "num_experts": model.expert_count(),
        "num_experts_per_tok": metadata.size("expert_used_count"),
        "moe_intermediate_size": metadata.size("expert_feed_forward_length"),
        "use_expert_bias": model.has("exp_probs_b"),
        "routed_scaling_factor": metadata.get("expert_weights_scale", float, 1.0),
    }


def _layer_types(model: GgufModel, mark: str, recurrent: str) -> list[str]:
    return [recurrent if model.has(mark, layer) else FULL for layer in range(model.layers)]


def _undo_recurrent(model: GgufModel) -> None:
    model.edit(lambda conv: conv.reshaped(conv.shape[0], 1, -1), "ssm_conv1d.weight")
    model.edit(lambda rates: rates.computed(lambda values: values.neg().log(), (rates.count,)), "ssm_a")
    model.edit(lambda vector: vector.reshaped(-1), "ssm_d", "ssm_norm")
