"""Native hybrids, which have recurrent layers between their attention layers, against transformers and peft."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

import ranks
import tiny
from harness import Server
from in_process import InProcess, assert_logprobs, assert_matches, random_prompt
from shardline.errors import Problem
from shardline.proto.shard_pb2 import AdapterSource
from test_experts import assert_adapters_match
from test_quantization import dequantized, edit_tensors, plan_for, problem

LINEAR, FULL = "linear_attention", "full_attention"
DELTA = {
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 14,
    "linear_value_head_dim": 10,
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 22}
QWEN_MOE = DELTA | EXPERTS | {"shared_expert_intermediate_size": 26}
NEMOTRON = {
    "num_hidden_layers": ...,
    "layers_block_type": [LINEAR, "moe", FULL, LINEAR, "mlp"],
    "head_dim": 14,
    "mamba_num_heads": 8,
    "mamba_head_dim": 9,
    "ssm_state_size": 11,
    "n_groups": 4,
    "chunk_size": 32,
    "n_routed_experts": 6,
    "moe_intermediate_size": 22,
    "moe_shared_expert_intermediate_size": 26,
    "routed_scaling_factor": 1.5,
}
GRANITE = {
    "layer_types": [LINEAR, LINEAR, FULL],
    "mamba_n_heads": 12,
    "mamba_d_state": 11,
    "mamba_chunk_size": 32,
    "shared_intermediate_size": 26,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.5,
}
LFM2 = {"layer_types": ["conv", FULL, "conv"]}
HYBRIDS = {
    "qwen3.5": ("qwen3_5_text", DELTA | {"attention_bias": True}),
    "qwen3.5 moe": ("qwen3_5_moe_text", QWEN_MOE | {"intermediate_size": ...}),
    "qwen3-next": ("qwen3_next", QWEN_MOE | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "nemotron": ("nemotron_h", NEMOTRON | {"use_conv_bias": False, "time_step_limit": (0.3, 1.2)}),
    "nemotron, latent": ("nemotron_h", NEMOTRON | {"moe_latent_size": 18, "mlp_bias": True, "use_bias": True}),
    "granite 4": ("granitemoehybrid", GRANITE | {"num_local_experts": 5}),
    "granite 4, dense": (
        "granitemoehybrid",
        GRANITE | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2},
    ),
    "lfm2": ("lfm2", LFM2 | {"conv_bias": True, "block_multiple_of": 6}),
    "lfm2 moe": ("lfm2_moe", LFM2 | EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5}),
}
ONE_OF_EACH_MIXER = ["qwen3-next", "granite 4", "lfm2"]
WIDE = {"hidden_size": 96, "intermediate_size": 96}


def remembering(model):
    """As they are initialized, states forget within a token, and a lost one would not show."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.copy_(torch.linspace(-5, 0, len(parameter)))
            elif name.endswith("dt_bias"):
                parameter.copy_(torch.linspace(1, -1, len(parameter)))
            elif parameter.dim() == 3 and parameter.shape[1] == 1:
                parameter.mul_(3)
    return model


def hybrid(name, **more):
    model_type, settings = HYBRIDS[name]
    return remembering(tiny.model(model_type, **settings | more))


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_hybrid_matches_on_one_shard_and_on_two(name, tmp_path):
    model = hybrid(name)
    shard = assert_matches(tiny.save(model, tmp_path), model)
    assert shard.model.implementation == "native"
    prompts = [random_prompt(90), random_prompt(2)]
    assert_logprobs(ranks.logprobs(tmp_path, 2, prompts), prompts, model)


@pytest.mark.parametrize("name", ONE_OF_EACH_MIXER)
def test_the_reference_back_end_matches(name, tmp_path):
    model = hybrid(name)
    assert_matches(tiny.save(model, tmp_path), model, disable_custom_kernels=True)


@pytest.mark.parametrize(
    ("name", "released"),
    [
        ("nemotron", "backbone.layers.1.mixer.experts.0.up_proj.weight"),
        ("granite 4", "model.layers.0.block_sparse_moe.input_linear.weight"),
        ("lfm2 moe", "model.layers.1.feed_forward.experts.0.w1.weight"),
        ("qwen3-next", "model.layers.0.mlp.experts.0.up_proj.weight"),
    ],
)
def test_tensors_may_have_the_releases_names_or_transformers_own(name, released, tmp_path):
    model, layouts = hybrid(name), {"release": True, "own": False}
    folders = [tiny.save(model, tmp_path / layout, save_original_format=kept) for layout, kept in layouts.items()]
    assert [released in load_file(folder / "model.safetensors") for folder in folders] == [True, False]
    assert np.array_equal(*(InProcess(folder).logprobs([random_prompt(20)]) for folder in folders))


@pytest.mark.parametrize(
    ("name", "released"),
    [
        ("nemotron", {"layers_block_type": ..., "hybrid_override_pattern": "ME*M-", "num_hidden_layers": 5}),
        ("granite 4", {"layer_types": ["mamba", "mamba", "attention"]}),
        ("lfm2", {"layer_types": ..., "full_attn_idxs": [1], "intermediate_size": ..., "block_ff_dim": 74}),
    ],
)
def test_a_config_may_be_spelled_as_in_the_release(name, released, tmp_path):
    model, prompts = hybrid(name), [random_prompt(20)]
    tiny.edit_json(tiny.save(model, tmp_path) / "config.json", **released)
    shard = InProcess(tmp_path)
    assert shard.model.implementation == "native"
    assert_logprobs(shard.logprobs(prompts), prompts, model)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("qwen3.5", "all-linear"),
        ("qwen3-next", ["in_proj_qkvz", "in_proj_ba", "out_proj"]),
        ("nemotron, latent", ["in_proj", "fc1_latent_proj", "fc2_latent_proj"]),
        ("granite 4", ["in_proj", "out_proj"]),
        ("lfm2", "all-linear"),
    ],
)
def test_adapters_on_the_mixers_give_pefts_logprobs_in_shared_steps_and_on_two_shards(name, targets, tmp_path):
    lora = {"target_modules": targets}
    kinds = {"lora": lora, "dora": lora | {"use_dora": True, "modules_to_save": ["norm"]}}
    assert_adapters_match(hybrid(name), kinds, tmp_path)


def test_an_adapter_that_changes_a_convolution_is_refused(tmp_path):
    model = hybrid("qwen3.5")
    tiny.adapter(model, tmp_path / "adapter", target_modules=["in_proj_z"], modules_to_save=["conv1d"])
    _, plan = plan_for(tiny.save(model, tmp_path / "base"))
    with pytest.raises(Problem, match=r"changes .*linear_attn\.conv1d\.weight, which is not supported"):
        plan.read_adapter(AdapterSource(path=str(tmp_path / "adapter")), None)


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("name", ONE_OF_EACH_MIXER)
def test_an_answer_has_the_same_bytes_alone_under_load_warm_and_with_drafts(name, quantize, tmp_path):
    tiny.save(hybrid(name, **WIDE).to(torch.bfloat16), tmp_path)
    prompts = [random_prompt(150), *(random_prompt(3 + 19 * seed, seed + 1) for seed in range(7))]
    alone = InProcess(tmp_path, quantize=quantize).logprobs(prompts[:1], chunk=150)
    loaded = InProcess(tmp_path, quantize=quantize, cpu_threads=2)
    found = loaded.logprobs(prompts)
    assert np.array_equal(found[:1], alone)
    drafts = [[answer[0].argmax(), answer[1].argmin()] for answer in found]
    assert np.array_equal(loaded.logprobs(prompts, warm=True, drafts=drafts), found)


def test_quantizing_covers_the_mixers(tmp_path):
    folder = tiny.save(hybrid("qwen3.5", **WIDE, head_dim=32, linear_value_head_dim=32), tmp_path / "model")
    plain, packed = (plan_for(folder, quantize)[0].model.weight_bytes for quantize in (None, "int8"))
    assert packed / plain == pytest.approx(34 / 128, abs=0.01)
    prompts = [random_prompt(20, seed) for seed in range(5)]
    exact, rounded = (InProcess(folder, quantize=quantize).logprobs(prompts)[:, 0] for quantize in (None, "int8"))
    assert 0 < np.median(np.abs(rounded - exact)) < 0.1


def test_an_fp8_checkpoint_that_leaves_its_small_projections_alone_matches_on_two_shards(tmp_path):
    folder = tiny.save(hybrid("qwen3.5", **WIDE, head_dim=32, linear_value_head_dim=32), tmp_path / "model")
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith(("_proj.weight", "_qkv.weight", "_z.weight")):
            scales = torch.rand(-(-len(weight) // 32), weight.shape[1] // 32) / 400 + 1 / 400
            codes = weight / scales.repeat_interleave(32, 0)[: len(weight)].repeat_interleave(32, 1)
            edit_tensors(folder, {name: codes.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales})
    settings = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    model, prompts = dequantized(folder), [random_prompt(50)]
    for count in (1, 2):
        assert_logprobs(ranks.logprobs(folder, count, prompts, dtype="float32"), prompts, model)


def test_a_state_slot_holds_each_recurrent_layers_history_and_matrices(tmp_path):
    tiny.save(hybrid("qwen3.5", linear_key_head_dim=16, linear_value_head_dim=32), tmp_path)
    history, matrices = 3 * (2 * 2 * 16 + 6 * 32), 6 * 16 * 32
    assert InProcess(tmp_path).cache.state_bytes == 2 * (history + matrices) * 4


def test_heads_that_cannot_share_their_keys_are_named(tmp_path):
    tiny.edit_json(tiny.save(hybrid("qwen3.5"), tmp_path / "m") / "config.json", linear_num_key_heads=4)
    assert "6 linear-attention value heads over 4 key heads" in problem(tmp_path / "m")


def with_tower(model_type, name, tower):
    text_type, settings = HYBRIDS[name]
    text = {key: value for key, value in (tiny.SIZES | settings).items() if value is not ...} | {
        "model_type": text_type
    }
    config = AutoConfig.for_model(model_type, text_config=copy.deepcopy(text), vision_config=dict(tower))
    return remembering(tiny.randomize(AutoModelForImageTextToText.from_config(config, **tiny.PLAIN)))


QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 60}
SIGLIP_TOWER = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}


@pytest.mark.parametrize("case", [("qwen3_5_moe", "qwen3.5 moe", QWEN_TOWER), ("lfm2_vl", "lfm2", SIGLIP_TOWER)])
def test_a_vision_checkpoint_serves_text_with_an_adapter_that_also_changes_its_tower(case, tmp_path):
    model = with_tower(*case)
    adapted = tiny.adapter(model, tmp_path / "adapter", target_modules=["q_proj", "out_proj", "qkv"])
    assert any("vis" in name for name in load_file(tmp_path / "adapter/adapter_model.safetensors"))
    shard, prompts = InProcess(tiny.save(model, tmp_path / "base")), [random_prompt(50, adapter=tmp_path / "adapter")]
    assert shard.model.implementation == "native"
    assert_logprobs(shard.logprobs(prompts), prompts, adapted)


def test_a_server_passes_over_the_tower_and_the_prediction_head_and_refuses_images_without_their_token(tmp_path):
    model = with_tower("qwen3_5", "qwen3.5", QWEN_TOWER)
    edit_tensors(tiny.save(model, tmp_path), {"mtp.layers.0.input_layernorm.weight": torch.ones(60)})
    with Server(tmp_path, *tiny.SMALL_CHUNKS) as server:
        tiny.assert_matches(server, model, new_tokens=3)
        assert server.info["model_implementation"] == "native"
        content = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
        refusal = server.post("/v1/chat/completions", 422, messages=[{"role": "user", "content": content}])
        assert "the tokenizer lacks the image token" in str(refusal["error"])
