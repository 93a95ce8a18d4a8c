"""Each native family and rope scaling gives transformers' logprobs: in process, and a few through a running server."""

import copy

import pytest
from transformers import AutoConfig, AutoModelForImageTextToText

import in_process
import tiny
from harness import Server

NO_GQA = {"num_key_value_heads": ..., "intermediate_size": ...}
GEMMA = {"head_dim": 14, "sliding_window": 21, "query_pre_attn_scalar": 9}
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1.5, 2, 1], "long_factor": [2, 3, 5, 9]}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 50}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 10}
ROUTED = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 22, "routed_scaling_factor": 2.5}
LATENT = {"num_key_value_heads": 6, "kv_lora_rank": 14, "qk_nope_head_dim": 10, "qk_rope_head_dim": 6, "v_head_dim": 9}
GEMMA_4 = {"head_dim": 10, "global_head_dim": 24, "sliding_window": 21, "final_logit_softcapping": 5.0}
GEMMA_4 |= {
    "num_hidden_layers": 5,
    "layer_types": [f"{kind}_attention" for kind in ["sliding", *["sliding", "full"] * 2]],
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}

FAMILIES = {
    "llama 2": ("llama", {"num_key_value_heads": 6}),
    "llama with biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "head_dim": 18, "tie_word_embeddings": True},
    ),
    "mistral": ("mistral", {"sliding_window": 21, "head_dim": 10}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 14}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {"num_hidden_layers": 7, "sliding_window_pattern": 3, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma 4 small": (
        "gemma4_text",
        GEMMA_4
        | {"hidden_size_per_layer_input": 7, "vocab_size_per_layer_input": 331}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma 4 moe": (
        "gemma4_text",
        GEMMA_4
        | KEYS_AS_VALUES
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 22},
    ),
    "gemma 4 unified": ("gemma4_unified_text", GEMMA_4 | KEYS_AS_VALUES | {"attention_bias": True}),
    "phi-2": ("phi", {"partial_rotary_factor": 0.4}),
    "phi with norms": ("phi", {"partial_rotary_factor": 0.6, "qk_layernorm": True, "tie_word_embeddings": True}),
    "phi-3": ("phi3", {"sliding_window": 21}),
    "opt": ("opt", NO_GQA | {"ffn_dim": 74}),
    "opt-350m": ("opt", NO_GQA | {"ffn_dim": 74, "word_embed_proj_dim": 36, "do_layer_norm_before": False}),
    "gpt2": ("gpt2", NO_GQA | {"scale_attn_by_inverse_layer_idx": True}),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2, "logits_scaling": 1.5},
    ),
    "olmo 3": ("olmo3", {"sliding_window": 21, "num_hidden_layers": 4, "rope_scaling": YARN}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "ministral 3": ("ministral3", {"head_dim": 14, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}}),
    "mixtral": ("mixtral", EXPERTS | {"sliding_window": 21}),
    "qwen3 moe": (
        "qwen3_moe",
        {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 22, "mlp_only_layers": [1]},
    ),
    "gpt-oss": ("gpt_oss", EXPERTS | {"sliding_window": 21, "swiglu_limit": 1.5, "rope_parameters": YARN}),
    "minimax m2": ("minimax_m2", EXPERTS | {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.6}}),
    "glm-4.5": ("glm4_moe", ROUTED | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True}),
    "glm-4.7-flash": ("glm4_moe_lite", ROUTED | LATENT | {"q_lora_rank": None, "rope_interleave": False}),
    "deepseek v3": (
        "deepseek_v3",
        ROUTED
        | LATENT
        | {"q_lora_rank": 18, "first_k_dense_replace": 1, "n_group": 4, "topk_group": 2, "n_shared_experts": 2}
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.8}},
    ),
}

ROPES = {
    "linear": {"factor": 3.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 100},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64},
    "proportional": {"partial_rotary_factor": 0.6, "factor": 2.0},
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_native_family_matches(name, tmp_path):
    model_type, settings = FAMILIES[name]
    model = tiny.model(model_type, **settings)
    shard = in_process.assert_matches(tiny.save(model, tmp_path), model)
    assert (shard.model.implementation, shard.model.context.length) == ("native", 400)


@pytest.mark.parametrize("name", ["qwen2", "gemma 4 small"])
def test_sliding_windows_match_through_a_server_that_gives_their_pages_back(name, tmp_path):
    model_type, settings = FAMILIES[name]
    model = tiny.model(model_type, **settings)
    with Server(tiny.save(model, tmp_path), *tiny.SMALL_CHUNKS) as server:
        tiny.assert_matches(server, model)
        assert (server.info["model_implementation"], server.info["max_total_tokens"]) == ("native", 400)
        assert server.metric("shardline_cached_tokens_total") > 0
        assert f"Loading weights: {model.config.num_hidden_layers} of {model.config.num_hidden_layers} " in server.log


def test_ministral_3_is_native_inside_the_vision_checkpoint_that_it_is_released_as(tmp_path):
    text = tiny.SIZES | FAMILIES["ministral 3"][1] | {"model_type": "ministral3"}
    tower = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "head_dim": 4}
    config = AutoConfig.for_model("mistral3", text_config=copy.deepcopy(text), vision_config=tower)
    model = tiny.randomize(AutoModelForImageTextToText.from_config(config, **tiny.PLAIN))
    assert in_process.assert_matches(tiny.save(model, tmp_path), model).model.implementation == "native"


def test_the_reference_back_end_matches_while_pages_run_short(tmp_path):
    model = tiny.model("gemma2", **FAMILIES["gemma2"][1])
    flags = ("--disable-custom-kernels", "--max-batch-total-tokens", 256, *tiny.SMALL_CHUNKS)
    with Server(tiny.save(model, tmp_path), *flags) as server:
        tiny.assert_matches(server, model)
        assert server.info["backend"] == "reference"


@pytest.mark.parametrize("kind", ROPES)
def test_a_rope_scaling_matches_in_the_old_spelling(kind, folder):
    old = {"rope_parameters": ..., "rope_theta": 500.0, "rope_scaling": {"type": kind} | ROPES[kind]}
    tiny.edit_json(folder / "config.json", **old)
    in_process.assert_matches(folder, tiny.load(folder))


def test_a_theta_that_stands_only_under_rope_parameters_is_used(folder):
    tiny.edit_json(folder / "config.json", rope_parameters={"rope_type": "yarn", "rope_theta": 37.0} | ROPES["yarn"])
    in_process.assert_matches(folder, tiny.load(folder))


def test_longrope_matches_below_across_and_above_its_switch(tmp_path):
    switch = len(tiny.tokenizer().encode(tiny.text(40))) + 3
    settings = {"original_max_position_embeddings": switch, "partial_rotary_factor": 0.8, "rope_parameters": LONGROPE}
    model = tiny.model("phi3", **settings)
    with Server(tiny.save(model, tmp_path), *tiny.SMALL_CHUNKS) as server:
        tiny.assert_matches(server, model, lengths=(19, 40, 120))


@pytest.mark.parametrize("kind", ["linear", "dynamic"])
def test_the_rope_flags_scale_the_positions_and_move_the_budget(kind, folder):
    tiny.edit_json(folder / "config.json", max_position_embeddings=100)
    with Server(folder, "--rope-factor", 4, *(["--rope-scaling", kind] if kind == "dynamic" else [])) as server:
        assert (server.info["max_total_tokens"], server.info["max_input_tokens"]) == (400, 399)
        tiny.edit_json(folder / "config.json", rope_parameters={"rope_type": kind, "factor": 4.0, "rope_theta": 1e4})
        # Dynamic scaling is fixed for a request's final length, which for one new token is transformers' own.
        for words in (10, 90, 150):
            tiny.assert_matches(server, tiny.load(folder), lengths=[words], new_tokens=1)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "distilbert/distilgpt2"])
def test_the_real_gpt2_matches(name):
    model = tiny.load(name)
    with Server(name, *tiny.SMALL_CHUNKS) as server:
        tiny.assert_matches(server, model, lengths=(3, 50), new_tokens=5)
        assert (server.info["max_total_tokens"], server.info["model_dtype"]) == (1024, "float32")
        assert "n_positions in config.json" in server.log
        assert (
            "--chat-template"
            in server.post("/v1/chat/completions", 422, messages=[{"role": "user", "content": "a"}])["error"]
        )
