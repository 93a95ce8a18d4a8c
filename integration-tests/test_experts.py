"""Mixtures of experts and latent attention: their layouts, formats and adapters, against transformers and peft."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import ranks
import tiny
from harness import Server
from in_process import InProcess, assert_logprobs, assert_matches, random_prompt
from test_families import FAMILIES
from test_quantization import dequantized, edit_tensors, plan_for, problem, written  # noqa: F401 (a fixture)

BOTH = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ADAPTERS = {
    "all-linear": {"target_modules": "all-linear"},
    "experts": {"target_modules": ["o_proj"], "target_parameters": BOTH, "alpha_pattern": {"experts.down_proj": 19}},
    "gate and up": {"target_modules": [], "target_parameters": BOTH[:1], "use_rslora": True},
    "saved experts": {"target_modules": ["o_proj"], "modules_to_save": ["1.mlp.experts"]},
    "one layer's down": {"target_modules": [], "target_parameters": ["2.mlp.experts.down_proj"]},
}
LATENT_ADAPTERS = {
    "router": {"target_modules": [], "target_parameters": ["mlp.gate.weight"], "alpha_pattern": {"gate.weight": 3}},
    "dora": {"target_modules": ["kv_b_proj", "q_b_proj"], "use_dora": True},
    "biases": {"target_modules": ["kv_b_proj", "kv_a_proj_with_mqa"], "lora_bias": True},
    "saved": {"target_modules": ["o_proj"], "modules_to_save": ["kv_b_proj", "kv_a_layernorm"]},
}
WIDE = {"hidden_size": 96, "intermediate_size": 64, "moe_intermediate_size": 64}


def model_of(name, **more):
    model_type, settings = FAMILIES[name]
    return tiny.model(model_type, **settings | more)


@pytest.mark.parametrize("name", ["qwen3 moe", "gpt-oss", "deepseek v3"])
def test_the_reference_back_end_matches(name, tmp_path):
    model = model_of(name)
    assert_matches(tiny.save(model, tmp_path), model, disable_custom_kernels=True)


@pytest.mark.parametrize("name", ["mixtral", "minimax m2", "deepseek v3"])
def test_experts_may_be_stored_one_by_one_or_fused(name, tmp_path):
    model = model_of(name)
    tiny.save(model, tmp_path / "fused", save_original_format=False)
    tiny.save(model, tmp_path / "single")
    fused, single = (load_file(tmp_path / layout / "model.safetensors") for layout in ("fused", "single"))
    assert "model.layers.2.mlp.experts.gate_up_proj" in fused.keys() - single.keys()
    prompts = [random_prompt(50)]
    assert np.array_equal(*(InProcess(tmp_path / layout).logprobs(prompts) for layout in ("fused", "single")))


def test_prediction_heads_are_passed_over_and_other_strays_are_not(tmp_path):
    model = model_of("deepseek v3")
    tensors = load_file(tiny.save(model, tmp_path / "model") / "model.safetensors")
    head = {name.replace(".2.", ".3.", 1): x.clone() for name, x in tensors.items() if "layers.2." in name}
    head |= {"model.layers.3.eh_proj.weight": torch.ones(60, 120), "mtp.fc.weight": torch.ones(3)}
    edit_tensors(tmp_path / "model", head)
    tiny.edit_json(tmp_path / "model/config.json", model_type="kimi_k2")
    assert assert_matches(tmp_path / "model", model).model.implementation == "native"
    stray = {"model.layers.4.enorm.weight": torch.ones(60), "model.layers.1.mlp.experts.5.up_proj.weight": ...}
    edit_tensors(tmp_path / "model", stray)
    assert "missing: layers.1.mlp.experts.5.up_proj.weight; left over: model.layers.4." in problem(tmp_path / "model")


def test_latent_attention_runs_from_fp8_and_its_unpacked_matrix_is_counted(tmp_path):
    folder, sizes = tiny.save(model_of("deepseek v3", kv_lora_rank=64), tmp_path / "model"), []
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    for module in ("kv_a_proj_with_mqa", "kv_b_proj"):
        name = f"model.layers.1.self_attn.{module}.weight"
        codes = (8 * load_file(folder / "model.safetensors")[name]).to(torch.float8_e4m3fn)
        edit_tensors(folder, {name: codes, f"{name}_scale_inv": torch.full((1, 1), 1 / 8)})
        sizes.append(plan_for(folder)[0].model.weight_bytes)
    assert sizes[0] == sizes[1]
    assert_matches(folder, dequantized(folder))


def test_routing_that_cannot_work_is_named(tmp_path):
    tiny.edit_json(tiny.save(model_of("deepseek v3"), tmp_path / "m") / "config.json", num_experts_per_tok=7)
    assert "sends each token to 7 of 12 experts, in 2 of 4 groups" in problem(tmp_path / "m")


def test_latent_attention_caches_the_latent_and_the_rotary_key_alone(tmp_path):
    tiny.save(model_of("deepseek v3", kv_lora_rank=96, qk_rope_head_dim=32), tmp_path)
    for reference in (False, True):
        assert InProcess(tmp_path, disable_custom_kernels=reference).cache.page_bytes == 3 * 32 * (96 + 32) * 4


def assert_adapters_match(base, kinds, tmp_path):
    """In shared steps, on one shard and on two. `kinds` are each adapter's settings."""
    models = {None: base} | {kind: tiny.adapter(base, tmp_path / kind, **settings) for kind, settings in kinds.items()}
    prompts = [random_prompt(40, adapter=kind and tmp_path / kind) for kind in models]
    tiny.save(base, tmp_path / "base")
    for count in (1, 2):
        found = ranks.logprobs(tmp_path / "base", count, prompts)
        for answer, prompt, model in zip(found, prompts, models.values(), strict=True):
            assert_logprobs([answer], [prompt], model)
        assert all(np.abs(answer[0] - found[0, 0]).max() > 0.01 for answer in found[1:])


@pytest.mark.parametrize(
    ("name", "kinds"), [("mixtral", ADAPTERS), ("gpt-oss", ADAPTERS), ("deepseek v3", ADAPTERS | LATENT_ADAPTERS)]
)
def test_adapters_give_pefts_logprobs_in_shared_steps_and_on_two_shards(name, kinds, tmp_path):
    assert_adapters_match(model_of(name), kinds, tmp_path)


def test_an_adapter_of_single_experts_is_the_same_as_merging_it(tmp_path):
    """As peft saved them before transformers fused experts."""
    tensors = load_file(tiny.save(model_of("mixtral"), tmp_path / "base") / "model.safetensors")
    generator, lora, merged = torch.Generator().manual_seed(0), {}, {}
    for name in [name for name in tensors if ".experts." in name]:
        outputs, inputs = tensors[name].shape
        a, b = (0.1 * torch.randn(shape, generator=generator) for shape in ((4, inputs), (outputs, 4)))
        lora |= {f"base_model.model.{name[:-7]}.lora_{half}.weight": x for half, x in (("A", a), ("B", b))}
        merged[name] = tensors[name] + 2 * b @ a
    (tmp_path / "lora").mkdir()
    save_file(lora, tmp_path / "lora/adapter_model.safetensors")
    (tmp_path / "lora/adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 8}))
    prompts = [random_prompt(40, adapter=tmp_path / "lora")]
    found = InProcess(tmp_path / "base").logprobs(prompts)
    edit_tensors(tmp_path / "base", merged)
    assert_logprobs(found, prompts, tiny.load(tmp_path / "base"))


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("name", ["qwen3 moe", "gpt-oss", "deepseek v3"])
def test_an_answer_has_the_same_bytes_alone_and_under_load(name, quantize, tmp_path):
    tiny.save(model_of(name, **WIDE).to(torch.bfloat16), tmp_path)
    own, others = random_prompt(150), [random_prompt(3 + 9 * seed, seed + 1) for seed in range(20)]
    alone = InProcess(tmp_path, quantize=quantize).logprobs([own], chunk=150)
    loaded = InProcess(tmp_path, quantize=quantize, cpu_threads=2)
    assert np.array_equal(loaded.logprobs([own, *others])[:1], alone)
    assert np.array_equal(loaded.logprobs([own, *others], warm=True)[:1], alone)


def test_quantizing_covers_the_experts_and_leaves_the_router(tmp_path):
    model = model_of("mixtral", **WIDE, num_local_experts=24)
    folder, prompts = tiny.save(model, tmp_path / "model"), [random_prompt(1, seed) for seed in range(9)]
    plain, packed = (plan_for(folder, quantize)[0].model.weight_bytes for quantize in (None, "int8"))
    routers = 3 * 24 * 96 * 4
    assert (packed - routers) / (plain - routers) == pytest.approx(34 / 128, abs=0.002)
    exact, rounded = (InProcess(folder, quantize=quantize).logprobs(prompts)[:, 0] for quantize in (None, "int8"))
    assert 0 < np.median(np.abs(rounded - exact)) < 0.05


def as_experts(folder):
    """Turns a one-layer Llama into a Mixtral whose three experts are made of the tensors that the tool wrote."""
    tensors, moe = load_file(folder / "model.safetensors"), "model.layers.0.block_sparse_moe"
    dense = {name: tensors.pop(name) for name in [*tensors] if ".mlp." in name}
    for expert, sources in enumerate([("gate", "down", "up"), ("up", "down", "gate"), ("up", "down", "up")]):
        for number, source in enumerate(sources, 1):
            prefix = f"model.layers.0.mlp.{source}_proj"
            own = {name.removeprefix(prefix): x for name, x in dense.items() if name.startswith(prefix)}
            tensors |= {f"{moe}.experts.{expert}.w{number}{part}": x.clone() for part, x in own.items()}
    tensors = {name: x for name, x in tensors.items() if not name.endswith("_proj.bias")}
    tensors[f"{moe}.gate.weight"] = torch.randn(3, 64, generator=torch.Generator().manual_seed(0)) / 4
    save_file(tensors, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", model_type="mixtral", num_local_experts=3, layer_types=..., head_dim=16)
    return folder


@pytest.mark.parametrize("name", ["awq", "gptq-4-act-order", "gptq-8-v2", "ct-w4a16", "ct-fp8-blocks", "fp8"])
def test_quantized_experts_stay_packed_and_match_their_unpacked_weights(name, written):  # noqa: F811
    folder = as_experts(written(name))
    model, prompts = dequantized(folder), [random_prompt(length, vocabulary=320) for length in (1, 70)]
    shard = InProcess(folder, dtype="float32")
    assert_logprobs(shard.logprobs(prompts), prompts, model)
    assert shard.model.weight_bytes < 0.5 * 4 * model.num_parameters()


def test_fused_experts_may_be_quantized_too(written):  # noqa: F811
    single, prompts = as_experts(written("fp8")), [random_prompt(30, vocabulary=320)]
    fused = shutil.copytree(single, single.with_name("fused"))
    tensors, moe = load_file(fused / "model.safetensors"), "model.layers.0.block_sparse_moe.experts"
    for name, numbers in {"gate_up_proj": (1, 3), "down_proj": (2,)}.items():
        for part, suffix in {"weight": "", "weight_scale_inv": "_scale_inv"}.items():
            experts = [torch.cat([tensors.pop(f"{moe}.{e}.w{n}.{part}") for n in numbers]) for e in range(3)]
            tensors[f"model.layers.0.mlp.experts.{name}{suffix}"] = torch.stack(experts)
    save_file(tensors, fused / "model.safetensors")
    assert np.array_equal(InProcess(single).logprobs(prompts), InProcess(fused).logprobs(prompts))


def test_modelopts_settings_may_stand_in_a_file_of_their_own(written):  # noqa: F811
    folder = written("modelopt-nvfp4")
    tiny.edit_json(folder / "config.json", quantization_config=...)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert InProcess(folder).model.quantization == "ModelOpt, NVFP4"
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}}))
    assert "ModelOpt's W4A8_AWQ, which is not supported" in problem(folder)


def test_a_server_gives_the_same_bytes_warm_with_drafts_and_across_a_kill(tmp_path):
    tiny.save(model_of("deepseek v3", **WIDE, tie_word_embeddings=True).to(torch.bfloat16), tmp_path)
    prompts = [tiny.text(9 + seed, seed) * 4 for seed in range(4)]

    def stream(server, prompt, kill=False):
        parameters = {"max_new_tokens": 150, "temperature": 0.05, "seed": 1}
        for index, event in enumerate(server.events("/generate_stream", inputs=prompt, parameters=parameters)):
            if kill and index == 0:
                server.shard.kill()
            yield event["token"]

    def repeat(server):
        """A random model may never repeat itself. With a bias it must, so drafts are accepted."""
        body = {"max_tokens": 200, "temperature": 0, "logit_bias": {"50": 100}, "logprobs": 2}
        return server.post("/v1/completions", prompt=prompts[0], **body)["choices"]

    with Server(tmp_path, "--speculate", 0) as server:
        alone, repeated = [list(stream(server, prompt)) for prompt in prompts], repeat(server)
        assert (server.info["model_implementation"], server.info["backend"][:3]) == ("native", "cpu")
    with Server(tmp_path, "--speculate", 3, *tiny.SMALL_CHUNKS) as server, ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda prompt: list(stream(server, prompt, prompt == prompts[0])), prompts)) == alone
        assert repeat(server) == repeated
        assert [list(stream(server, prompt)) for prompt in prompts] == alone
        for counter in (
            "shardline_cached_tokens_total",
            "shardline_shard_restarts_total",
            "tgi_request_skipped_tokens_sum",
        ):
            assert server.metric(counter) > 0
