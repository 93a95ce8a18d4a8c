"""What Gemma 4 has beyond other families: pages of two shapes, shared KV, and per-layer embeddings."""

import numpy as np
import pytest
import torch

import ranks
import tiny
from in_process import InProcess, assert_logprobs, assert_matches, random_prompt
from shardline.layers.cache import CacheGroups, PagedKV, SharedKV
from shardline.quantization.rounding import in_six_bits, rounded
from shardline.quantization.stored import StoredTensor
from test_experts import assert_adapters_match, model_of
from test_quantization import edit_tensors

FORMS = ["gemma 4 small", "gemma 4 moe"]


@pytest.mark.parametrize("name", FORMS)
def test_the_reference_back_end_matches(name, tmp_path):
    model = model_of(name)
    assert_matches(tiny.save(model, tmp_path), model, disable_custom_kernels=True)


@pytest.mark.parametrize(
    ("name", "own"),
    [
        (
            FORMS[0],
            {
                "target_modules": ["embed_tokens_per_layer"],
                "modules_to_save": ["per_layer_projection_norm", "4.self_attn.q_norm"],
            },
        ),
        (FORMS[1], {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_adapters_give_pefts_logprobs_in_shared_steps_and_on_two_shards(name, own, tmp_path):
    assert_adapters_match(model_of(name), {"all-linear": {"target_modules": "all-linear"}, "own": own}, tmp_path)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.usefixtures("spare_cpus")
def test_chunks_company_drafts_and_threads_change_no_bit(name, quantize, tmp_path):
    folder, prompt = tiny.save(model_of(name).bfloat16(), tmp_path), random_prompt(150)
    alone = InProcess(folder, quantize=quantize).logprobs([prompt], chunk=200)[0]
    crowded, prompts = InProcess(folder, quantize=quantize, cpu_threads=3), [random_prompt(70, 1), prompt]
    assert np.array_equal(crowded.logprobs(prompts)[1], alone)
    drafts = [[], [alone[0].argmax(), alone[1].argmin()]]
    assert np.array_equal(crowded.logprobs(prompts, warm=True, drafts=drafts)[1], alone)


@pytest.mark.parametrize(("name", "code"), [(FORMS[0], "int4"), (FORMS[1], "int8"), ("gemma 4 unified", "int4")])
def test_a_quantized_model_gives_the_logprobs_of_its_rounded_weights_on_two_shards_too(name, code, tmp_path):
    model, prompts = model_of(name), [random_prompt(70)]
    folder, tensors = tiny.save(model, tmp_path), dict(model.named_parameters())
    for key, weight in tensors.items():
        sensitive = any(part in key for part in ("k_proj", "v_proj", "embed", "per_layer"))
        for matrix in weight.detach().view(-1, *weight.shape[-2:]) if weight.dim() > 1 and "router" not in key else ():
            stored = StoredTensor(key, tuple(matrix.shape), matrix.dtype, matrix.clone)
            is_six = code == "int4" and key.endswith("embed_tokens.weight") and matrix.shape[1] % 32 == 0
            quantized = in_six_bits(stored) if is_six else rounded(stored, code, sensitive)
            matrix.copy_(quantized.unpack(range(len(matrix))).dequantize())
    for count in (1, 2):
        assert_logprobs(ranks.logprobs(folder, count, prompts, quantize=code), prompts, model)


def test_the_releases_keys_and_values_of_layers_with_shared_kv_are_passed_over(tmp_path):
    model, stray = model_of(FORMS[0]), "model.layers.3.self_attn"
    adapted = tiny.adapter(model, tmp_path / "adapter", target_modules=["k_proj"])
    lora = {f"base_model.model.{stray}.k_proj.lora_A.weight": torch.ones(5, 60)}
    edit_tensors(tmp_path / "adapter", lora, "adapter_model.safetensors")
    unused = {f"{stray}.v_proj.weight": torch.ones(20, 60), f"{stray}.k_norm.weight": torch.ones(10)}
    edit_tensors(tiny.save(model, tmp_path / "model"), unused)
    prompts = [random_prompt(40, adapter=tmp_path / "adapter")]
    assert_logprobs(InProcess(tmp_path / "model").logprobs(prompts), prompts, adapted)


@pytest.mark.parametrize(
    ("sliding", "full", "periods", "shared", "sizes"),
    [(16, 4, 10, 0, [5] * 10 + [10]), (8, 2, 5, 0, [2] * 13 + [5]), (2, 2, 4, 3, [4, 8, 8, 8])],
    ids=["31B", "26B-A4B", "E4B"],
)
def test_the_releases_global_layers_fill_one_page(sliding, full, periods, shared, sizes):
    period = [PagedKV(sliding, 256, 1024)] * 5 + [PagedKV(full, 512, None)]
    groups = CacheGroups.of(period * periods + [SharedKV(spec) for spec in period] * shared)
    assert sorted(shape.slots for shape in groups.shape.by_group) == sizes
    assert max(shape.slots * shape.kv_heads * shape.head_size for shape in groups.shape.shapes) == periods * full * 512
    assert len(set(groups.slots)) == 6 * periods
