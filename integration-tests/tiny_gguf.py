"""The tiny models that converted/ holds as GGUF files, and a way to write a changed copy of such a file.

Their weights follow from their names, and Q8_0 holds them exactly. So transformers' model is the file's reference.
"""

import zlib
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, BertTokenizer

import tiny

CONVERTED = Path(__file__).with_name("converted")
LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"vocab_size": 312, "tie_word_embeddings": True}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 50}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1.5, 2], "long_factor": [2, 3, 5], "rope_theta": 1e4}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "routed_scaling_factor": 2.5}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 32, "qk_nope_head_dim": 10, "qk_rope_head_dim": 6, "v_head_dim": 8}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 21}
GEMMA_4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 21, "final_logit_softcapping": 5.0}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2, "logits_scaling": 1.5}
MAMBA = GRANITE | {"mamba_n_heads": 8, "mamba_d_state": 11, "mamba_chunk_size": 32, "shared_intermediate_size": 64}
DELTA = {"layer_types": [LINEAR, FULL], "head_dim": 16, "linear_key_head_dim": 14, "linear_value_head_dim": 32}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
NEMOTRON = {"num_hidden_layers": ..., "tie_word_embeddings": False, "head_dim": 16, "chunk_size": 32}
NEMOTRON |= {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 11, "n_groups": 2}
SHARED_EXPERT = {"shared_expert_intermediate_size": 64}
NO_GQA = {"num_key_value_heads": ..., "intermediate_size": ...}

MODELS = {
    "llama": (
        "llama",
        {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True, "head_dim": 16}
        | {"rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 64}},
    ),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 8}),
    "mixtral": ("mixtral", EXPERTS | {"head_dim": 8}),
    "ministral3": (
        "ministral3",
        {"head_dim": 16, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "qwen2": ("qwen2", {"rope_parameters": YARN | {"beta_fast": 8.0}}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3-moe": ("qwen3_moe", QWEN_EXPERTS),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma4": (
        "gemma4_text",
        GEMMA_4
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 312, "use_double_wide_mlp": True},
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA_4
        | {"layer_types": [SLIDING, FULL], "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "phi2": ("phi", {"partial_rotary_factor": 0.5, "num_key_value_heads": 4, "tie_word_embeddings": False}),
    "phi3": (
        "phi3",
        {"sliding_window": 21, "partial_rotary_factor": 0.75, "original_max_position_embeddings": 250}
        | {"rope_parameters": LONGROPE},
    ),
    "gpt2": ("gpt2", NO_GQA | {"n_ctx": 400}),
    "granite": ("granite", GRANITE),
    "olmo3": ("olmo3", {"sliding_window": 21, "layer_types": [SLIDING, FULL], "rope_scaling": YARN}),
    "gpt-oss": (
        "gpt_oss",
        EXPERTS | {"head_dim": 8, "sliding_window": 21, "rope_parameters": YARN | {"truncate": False}},
    ),
    "minimax-m2": ("minimax_m2", EXPERTS | {"head_dim": 16, "rotary_dim": 8}),
    "glm4-moe": ("glm4_moe", ROUTED | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True}),
    "glm4-moe-lite": ("glm4_moe_lite", ROUTED | LATENT | {"q_lora_rank": None, "first_k_dense_replace": 1}),
    "deepseek-v3": (
        "deepseek_v3",
        ROUTED
        | LATENT
        | {"q_lora_rank": 32, "first_k_dense_replace": 1, "n_group": 2, "topk_group": 1, "n_shared_experts": 2}
        | {"rope_parameters": YARN | {"mscale": 0.8, "mscale_all_dim": 0.8}},
    ),
    "qwen3.5": ("qwen3_5_text", DELTA),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA | QWEN_EXPERTS | SHARED_EXPERT | {"intermediate_size": ...}),
    "qwen3-next": ("qwen3_next", DELTA | QWEN_EXPERTS | SHARED_EXPERT),
    "nemotron-h": ("nemotron_h", NEMOTRON | {"layers_block_type": [LINEAR, FULL, "mlp"]}),
    "nemotron-h-moe": (
        "nemotron_h",
        NEMOTRON
        | ROUTED
        | {
            "layers_block_type": [LINEAR, "moe", FULL],
            "moe_shared_expert_intermediate_size": 64,
            "moe_latent_size": 32,
        },
    ),
    "granite4": ("granitemoehybrid", MAMBA | EXPERTS | {"layer_types": [LINEAR, FULL]}),
    "granite4-attention": (
        "granitemoehybrid",
        MAMBA
        | {"layer_types": [FULL, FULL], "position_embedding_type": "rope"}
        | {"num_local_experts": 0, "num_experts_per_tok": 0},
    ),
    "lfm2": ("lfm2", {"layer_types": ["conv", FULL], "intermediate_size": 80, "block_multiple_of": 32}),
    "lfm2-moe": ("lfm2_moe", QWEN_EXPERTS | {"layer_types": ["conv", FULL], "num_dense_layers": 1}),
}


LABELS = {"id2label": dict(enumerate(("low", "middle", "high")))}
MODERN = {"local_attention": 20, "global_attn_every_n_layers": 2, "cls_token_id": 0, "sep_token_id": 2}
# Those that do not generate: each one's class, and the pooling that sentence-transformers' files give it.
POOLED = {
    "bert": ("bert", {}, AutoModel, "mean"),
    "roberta": ("roberta", LABELS | {"type_vocab_size": 1}, AutoModelForSequenceClassification, None),
    "modernbert": ("modernbert", MODERN | LABELS, AutoModelForSequenceClassification, None),
    "qwen3-embedding": ("qwen3", {"head_dim": 16, "tie_word_embeddings": False}, AutoModel, "lasttoken"),
    "qwen3-reranker": ("qwen3", {"head_dim": 16}, AutoModelForCausalLM, None),
    "embedding-gemma": (
        "gemma3_text",
        GEMMA | {"num_hidden_layers": 6, "use_bidirectional_attention": True, "sliding_window": 40},
        AutoModel,
        "mean",
    ),
}


@torch.no_grad()
def model(name):
    if name in POOLED:
        model_type, settings, auto, _ = POOLED[name]
        config = AutoConfig.for_model(model_type, **tiny.SIZES | SIZES | settings)
        built = auto.from_config(config, attn_implementation="eager").eval()
    else:
        built = tiny.model(MODELS[name][0], **SIZES | MODELS[name][1])
    for key, values in built.state_dict().items():
        key = "tied" if values.data_ptr() == built.get_input_embeddings().weight.data_ptr() else key
        random = np.random.RandomState(zlib.crc32(key.encode()))
        if values.dim() > 1:
            values.copy_(torch.from_numpy(random.randint(-1, 2, values.shape) * 127 / 512))
        else:
            middle = "norm" in key.lower() or "ln_" in key or key.endswith(("scale", "scalar"))
            values.copy_(torch.from_numpy(random.randint(-16, 17, values.shape) / 64 + 0.75 * middle))
    return built


def word_pieces():
    words = [*"the cat sat on mat ##s c ##a ##t naive cafe 中 12 ##3 ,".split(), *(f"w{n}" for n in range(200))]
    return BertTokenizer(
        {token: id_ for id_, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    )


def path(name):
    return CONVERTED / f"{name}.gguf"


def rewrite(source, target, metadata=None, tensors=None, **options):
    """`metadata` is laid over the file's, and `...` removes a key. `tensors` changes {name: (array, type)} in place."""
    reader = gguf.GGUFReader(source)
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    values = {key: field.contents() for key, field in fields.items()} | (metadata or {})
    writer = gguf.GGUFWriter(target, values.pop("general.architecture"), **options)
    for key, value in values.items():
        if value is not ...:
            kept = key in fields and key not in (metadata or {})
            new = gguf.GGUFValueType.ARRAY if isinstance(value, bytes) else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, fields[key].types[0] if kept else new)
    arrays = {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}
    if tensors:
        tensors(arrays)
    for name, (array, kind) in arrays.items():
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
