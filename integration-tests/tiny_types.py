"""A tiny random checkpoint of any model type: its default config, with every size that is known by name made small.

Windows, chunks and sparse attention's budgets are shorter than the prompts, so that each of them takes effect.
"""

import dataclasses

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

import tiny

MOST_PARAMETERS = 30_000_000
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

_SIZES = {
    331: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
    400: """max_position_embeddings n_positions max_seq_len max_target_positions context_length
        original_max_position_embeddings""",
    64: """hidden_size d_model n_embd n_embed emb_dim embedding_size embedding_dim word_embed_proj_dim dim_model
        attention_hidden_size lru_width input_embedding_size output_embedding_size""",
    96: """intermediate_size ffn_dim n_inner d_ff dff d_inner dim_ff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size
        intermediate_size_mlp dense_intermediate_size feed_forward_size prefix_dense_intermediate_size""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank global_head_dim index_topk
        mm_embed_dim output_proj_dims output_channels mlp_dim indexer_budget
        mamba_chunk_size chunk_size""",
    24: "sliding_window window_size attention_window_size sliding_window_size attention_chunk_size keep_window_size",
    16: """head_dim d_head dim_head kv_channels attention_head_dim v_head_dim qk_nope_head_dim linear_key_head_dim
        linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim mamba_headdim index_head_dim indexer_head_dim
        index_n_heads indexer_n_heads hidden_size_per_layer_input laurel_rank hc_lowrank swa_head_dim""",
    8: """qk_rope_head_dim rotary_dim mamba_d_state state_size ssm_state_size mamba_n_heads mamba_num_heads
        n_mamba_heads""",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers num_blocks
        indexer_compress_ratio
        num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        num_decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
        linear_num_value_heads linear_num_key_heads linear_num_heads swa_num_attention_heads""",
    2: """num_key_value_heads num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts o_groups
        attn_layer_period expert_layer_period swa_num_key_value_heads depth""",
    1: """n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers attn_layer_offset
        expert_layer_offset eos_token_id pad_token_id decoder_start_token_id indexer_kv_heads
        n_shared_experts""",
    0: "bos_token_id num_kv_shared_layers",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
SIZES |= {"is_decoder": True, "causal": True}


ROPE = {"rope_type": "default", "rope_theta": 1e4}
# What the sizes alone do not settle.
SETTINGS = {
    "deepseek_v4": {
        "layer_types": [SLIDING, "compressed_sparse_attention", "heavily_compressed_attention", SLIDING],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 32},
        "mlp_layer_types": ["moe"] * 4,
        "num_key_value_heads": 1,
        "index_topk": 8,
        "partial_rotary_factor": 0.5,
    },
    "bailing_hybrid": {"layer_types": [LINEAR, FULL] * 2},
    "cohere_compass_text": {"rope_parameters": {FULL: ROPE | {"mrope_section": [3, 3, 2]}}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 96, "hidden_size": 64},
    },
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots3_note_text": {"head_dim": 24, "swa_head_dim": 24, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 4}
    | {f"swa_{name}": 16 for name in ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")},
    "kolibri1_1": {
        "layer_types": [SLIDING, "indexed_attention"] * 2,
        "index_num_heads": 2,
        "index_pool_size": 64,
        "index_compression": 4,
        "index_num_local_tokens": 8,
        "index_num_sink_tokens": 2,
    },
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    "moshi": {"audio_vocab_size": 32},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4, "local_attn_chunk_length": 16},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "zamba": {"layers_block_type": [LINEAR, "hybrid"] * 2, "attention_hidden_size": ..., "attention_head_dim": ...},
    "zamba2": {"layers_block_type": [LINEAR, "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
    "bamba": {"attn_layer_indices": [1]},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": [LINEAR, FULL] * 2},
    "kimi_linear": {"layer_types": [LINEAR, FULL] * 2, "q_lora_rank": None},
    "lfm2": {"layer_types": ["conv", FULL] * 2},
    "lfm2_moe": {"layer_types": ["conv", FULL] * 2},
    "mamba2": {"num_heads": 8},
    "nemotron_h": {"layers_block_type": [LINEAR, "moe", FULL, "mlp"]},
    "xmod": {"default_language": "en_XX"},
}


def settings_for(config_class, own=None):
    fields = {field.name: field.default for field in dataclasses.fields(config_class)}
    settings = {name: SIZES[name] for name in fields.keys() & SIZES.keys()}
    if "kv_lora_rank" in fields:  # latent attention has a key for each head, and works out its own head size
        settings = {name: size for name, size in settings.items() if name != "head_dim"} | {"num_key_value_heads": 4}
    for name in config_class.sub_configs:
        if isinstance(inner := getattr(config_class(), name), PreTrainedConfig):
            named = {"model_type": inner.model_type} if inner.model_type else {}
            settings[name] = settings_for(type(inner)) | named
    settings |= SETTINGS.get(config_class.model_type, {}) | (own or {})
    return {name: value for name, value in settings.items() if value is not ...}


@torch.no_grad()
def randomize(model):
    """Default initialization gives flat logits and states that forget at once, under which a wrong cache passes."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if not parameter.is_floating_point():
            continue
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("A_log"):
            parameter.copy_(noise - 3)
        elif parameter.dim() < 2:
            parameter.add_(0.2 * noise * (parameter.abs().max().clamp(max=1) if parameter.any() else 1))
        else:
            parameter.copy_(noise / parameter.shape[-1] ** 0.5)
    return model


@torch.no_grad()
def build(model_type, folder, loader=AutoModelForCausalLM, **settings):
    """Saves it, and gives the model that transformers reads back."""
    config_class = CONFIG_MAPPING[model_type]
    config = config_class(**settings_for(config_class, settings))
    if config.get_text_config() is not config and config_class in AutoModelForImageTextToText._model_mapping:
        loader = AutoModelForImageTextToText
    with torch.device("meta"):
        if (count := loader.from_config(config, **tiny.PLAIN).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"{count} parameters are not tiny")
    tiny.save(randomize(loader.from_config(config, dtype=torch.float32, **tiny.PLAIN)), folder)
    model = loader.from_pretrained(folder, dtype=torch.float32, use_kernels=False, **tiny.PLAIN).eval()
    if not model(input_ids=torch.arange(4, 44)[None], use_cache=False).logits.isfinite().all():
        raise ValueError("its logits are not finite")
    return model
