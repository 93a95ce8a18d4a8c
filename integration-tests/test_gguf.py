"""GGUF files, as llama.cpp's converter writes them, against the transformers models that they were made from."""

import re
import shutil

import gguf
import numpy as np
import openai
import pytest
import torch
from ggml_blocks import random_matrix
from gguf import GGMLQuantizationType as Type
from loguru import logger

import ranks
import tiny
import tiny_gguf
from harness import Server
from in_process import InProcess, Prompt, assert_logprobs, random_prompt
from shardline.backends.selection import DeviceOptions
from shardline.checkpoint.options import CheckpointOptions
from shardline.proto.shard_pb2 import DescribeRequest
from shardline.startup.planner import make_plan
from test_quantization import plan_for, problem
from tiny_gguf import rewrite

VOCABULARY = tiny_gguf.SIZES["vocab_size"]
PROMPTS = [random_prompt(70, vocabulary=VOCABULARY)]


def adapter_for(model, folder, **settings):
    """On every linear layer of the decoder that peft takes."""
    linear = {key.rpartition(".")[2] for key, module in model.named_modules() if hasattr(module, "in_features")}
    refused = {"lm_head", "out_proj"} if model.config.model_type in ("nemotron_h", "granitemoehybrid") else {"lm_head"}
    return tiny.adapter(model, folder, target_modules=sorted(linear - refused) or "all-linear", **settings)


@pytest.fixture
def log():
    lines = []
    sink = logger.add(lines.append)
    yield lines
    logger.remove(sink)


@pytest.mark.parametrize("name", tiny_gguf.MODELS)
def test_a_converted_family_gives_the_originals_logprobs_with_and_without_an_adapter(name, tmp_path):
    """Only the adapter shows whether rows and columns are back in transformers' order."""
    model, shard = tiny_gguf.model(name), InProcess(tiny_gguf.path(name), dtype="float32")
    assert (shard.model.implementation, shard.model.quantization) == ("native", "GGUF (Q8_0)")
    adapted = adapter_for(model, tmp_path, use_dora=name in ("llama", "qwen3.5", "granite4-attention"))
    prompts = [*PROMPTS, random_prompt(70, vocabulary=VOCABULARY, adapter=tmp_path)]
    for answer, prompt, reference in zip(shard.logprobs(prompts), prompts, (model, adapted), strict=True):
        assert_logprobs([answer], [prompt], reference)


@pytest.mark.parametrize("name", tiny_gguf.POOLED)
def test_a_converted_embedding_model_or_classifier_gives_the_originals_vector(name):
    model, shard = tiny_gguf.model(name), InProcess(tiny_gguf.path(name), dtype="float32")
    # Without RoBERTa's padding token. The converter drops its position, which in a trained model is still zeros.
    prompt = Prompt([max(token, 2) for token in PROMPTS[0].tokens])
    with torch.no_grad():
        outputs = model(torch.tensor([prompt.tokens]))[0][0]
    if name == "qwen3-reranker":
        expected = outputs[-1, [310]] - outputs[-1, 311]  # "yes" and "no"
    else:
        expected = {"mean": outputs.mean(0), "lasttoken": outputs[-1:].sum(0), None: outputs}[tiny_gguf.POOLED[name][3]]
    np.testing.assert_allclose(shard.vectors([prompt])[0], expected, atol=3e-4)
    labels = {"roberta": 3, "modernbert": 3, "qwen3-reranker": 1}.get(name, 0)
    described = shard.model.pooling
    assert (shard.model.implementation, len(described.labels), described.normalized) == ("native", labels, not labels)


def test_embedding_gemmas_dense_layers_follow_its_pooling(tmp_path, log):
    up, down = (np.random.default_rng(0).normal(0, 0.2, shape).astype(np.float32) for shape in ((48, 32), (20, 48)))
    dense = {"dense_2.weight": (up, Type.F32), "dense_3.weight": (down, Type.F32)}
    path = rewrite(tiny_gguf.path("embedding-gemma"), tmp_path / "dense.gguf", tensors=lambda own: own.update(dense))
    whole, bare = (
        InProcess(one, dtype="float32").vectors(PROMPTS) for one in (path, tiny_gguf.path("embedding-gemma"))
    )
    np.testing.assert_allclose(whole, bare @ up.T @ down.T, atol=1e-4)
    assert sum("lacks EmbeddingGemma's dense layers" in line for line in log) == 1


def with_fused_delta_input(tensors):
    qkv, z = (tensors.pop(f"blk.0.{name}.weight")[0] for name in ("attn_qkv", "attn_gate"))
    by_key_head = [part.reshape(2, -1, z.shape[1]) for part in (*np.split(qkv, [28, 56]), z)]
    tensors["blk.0.ssm_in.weight"] = np.concatenate(by_key_head, 1).reshape(-1, z.shape[1]), Type.Q8_0


def with_whole_kv_b(tensors):
    for layer, own in enumerate(tiny_gguf.model("deepseek-v3").model.layers):
        del tensors[f"blk.{layer}.attn_k_b.weight"], tensors[f"blk.{layer}.attn_v_b.weight"]
        tensors[f"blk.{layer}.attn_kv_b.weight"] = (
            gguf.quantize(own.self_attn.kv_b_proj.weight.detach().numpy(), Type.Q8_0),
            Type.Q8_0,
        )


def with_prediction_layer(tensors):
    tensors.update({key.replace("blk.1.", "blk.2."): value for key, value in tensors.items()})
    tensors["blk.2.nextn.enorm.weight"] = tensors["output_norm.weight"]


WITHOUT_MLA = {"key_length": 16, "value_length": 8, "key_length_mla": ..., "value_length_mla": ...}


@pytest.mark.parametrize(
    ("name", "metadata", "change"),
    [
        ("qwen3-next", {}, with_fused_delta_input),
        ("deepseek-v3", {f"deepseek2.attention.{key}": size for key, size in WITHOUT_MLA.items()}, with_whole_kv_b),
        ("glm4-moe", {"glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1}, with_prediction_layer),
    ],
)
def test_older_layouts_and_layers_for_multi_token_prediction_change_nothing(name, metadata, change, tmp_path):
    shard = InProcess(rewrite(tiny_gguf.path(name), tmp_path / "model.gguf", metadata, change), dtype="float32")
    assert_logprobs(shard.logprobs(PROMPTS), PROMPTS, tiny_gguf.model(name))


def test_longrope_keeps_its_switch(tmp_path):
    found = plan_for(shutil.copy(tiny_gguf.path("phi3"), tmp_path / "phi3.gguf"))[0].model
    assert (found.rope_switch.length, found.context.length) == (250, 400)
    assert found.context.source == "context_length in the GGUF metadata"


def wide_shape(key, shape):
    """With a hidden size of 256, and value heads of 128 in Gated DeltaNet."""
    shape = [{192: 768, 248: 824}.get(size, size) for size in shape]
    if "ssm_norm" in key:
        return [128]
    if not re.search(r"_[qk]_norm|ssm_(conv1d|dt|a$)", key):
        shape[-2 if re.search("attn_output|ssm_out|ffn_down", key) else -1] = 256
    return shape


def widened(name, kinds, folder):
    """That model made wide, of random blocks of those types in turn; and a file of the same values in float32."""
    architecture = gguf.GGUFReader(tiny_gguf.path(name)).fields["general.architecture"].contents()
    sizes = {"embedding_length": 256, "ssm.inner_size": 768, "attention.key_length": 16}
    metadata, values = {f"{architecture}.{key}": size for key, size in sizes.items()}, {}

    def quantized(tensors):
        for seed, (key, (array, kind)) in enumerate(tensors.items()):
            shape = wide_shape(key, gguf.quant_shape_from_byte_shape(array.view(np.uint8).shape, kind))
            values[key] = np.resize(array, shape) if kind == Type.F32 else None
            if kind == Type.F32:
                tensors[key] = values[key], kind
                continue
            own = kinds[seed % len(kinds)] if shape[-1] % 256 == 0 else Type.Q8_0
            tensors[key] = random_matrix(own, shape, seed), own
            values[key] = gguf.dequantize(*tensors[key])
        for key in [key for key, (_, kind) in tensors.items() if kind == Type.NVFP4]:
            factors = np.linspace(0.05, 0.1, values[key].shape[0] if values[key].ndim == 3 else 1, dtype=np.float32)
            tensors[key.replace("weight", "scale")] = tensors[key.replace("weight", "input_scale")] = factors, Type.F32
            values[key] = (values[key].T * factors).T.copy()

    def plain(tensors):
        tensors.update({key: (array, Type.F32) for key, array in values.items()})

    packed = rewrite(tiny_gguf.path(name), folder / "packed.gguf", metadata, quantized)
    return packed, rewrite(tiny_gguf.path(name), folder / "plain.gguf", metadata, plain)


K_QUANTS = [Type.Q4_K, Type.Q6_K, Type.Q5_K, Type.Q4_0, Type.MXFP4, Type.NVFP4, Type.Q5_0]


@pytest.mark.parametrize(("name", "shards"), [("qwen3.5", (1, 2)), ("qwen3-next", (1,))])
def test_a_file_of_mixed_types_is_the_model_of_their_values_in_their_own_size(name, shards, tmp_path):
    packed, plain = widened(name, K_QUANTS, tmp_path)
    expected = InProcess(plain).logprobs(PROMPTS)
    for count in shards:
        np.testing.assert_allclose(ranks.logprobs(packed, count, PROMPTS, dtype="float32"), expected, atol=2e-3)
    found = plan_for(packed, dtype=None)[0].model
    assert (found.dtype, found.weight_bytes < 1.05 * packed.stat().st_size) == ("bfloat16", True)


def test_other_types_are_widened_and_the_log_says_by_how_much(tmp_path, log):
    packed, plain = widened("qwen3.5-moe", [Type.Q2_K, Type.Q3_K, Type.IQ4_XS, Type.IQ2_S], tmp_path)
    expected = InProcess(plain).logprobs(PROMPTS)
    assert not any("widened" in line for line in log)
    np.testing.assert_allclose(InProcess(packed, dtype="float32").logprobs(PROMPTS), expected, atol=2e-3)
    (line,) = (line for line in log if "widened" in line)
    found = re.search(
        f"no IQ2_S, IQ4_XS, Q2_K, Q3_K, so those weights of {packed} are widened from (.+) MiB to (.+) MiB", line
    )
    assert 2 < float(found[2]) / float(found[1]) < 6


def test_a_16_bit_file_keeps_its_dtype_and_can_be_quantized_but_a_quantized_one_cannot(tmp_path):
    def halves(tensors):
        for key, (array, kind) in tensors.items():
            tensors[key] = (
                (gguf.dequantize(array, kind).astype(np.float16), Type.F16) if array.ndim > 1 else (array, kind)
            )

    path = rewrite(tiny_gguf.path("llama"), tmp_path / "f16.gguf", tensors=halves)
    plain, rounded = InProcess(path), InProcess(path, quantize="int8", dtype="float32")
    assert (plain.model.dtype, plain.model.quantization, rounded.model.quantization) == ("float16", "", "int8 at load")
    assert_logprobs(rounded.logprobs(PROMPTS), PROMPTS, tiny_gguf.model("llama"))
    quantized = shutil.copy(tiny_gguf.path("llama"), tmp_path / "q8.gguf")
    assert f"{quantized} is quantized with GGUF (Q8_0). Remove the flag" in problem(quantized, "int4")


def test_a_second_start_takes_the_file_as_it_is_now(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    for name in ("granite", "granite4", "granite4"):
        shard = InProcess(shutil.copy(tiny_gguf.path(name), tmp_path / "model.gguf"), dtype="float32")
        assert_logprobs(shard.logprobs(PROMPTS), PROMPTS, tiny_gguf.model(name))
    assert len(list((tmp_path / "shardline").iterdir())) == 2


def test_a_server_chats_with_a_split_file_and_an_adapter(tmp_path):
    model, parts = tiny_gguf.model("llama"), tmp_path / "parts"
    parts.mkdir()
    rewrite(tiny_gguf.path("llama"), parts / "tiny.gguf", {"general.sampling.temp": 0.0}, split_max_tensors=15)
    adapted = adapter_for(model, tmp_path / "lora")
    flags = ("--dtype", "float32", "--lora-adapters", f"mine={tmp_path / 'lora'}", "--served-model-name", "base")
    with Server(parts / "tiny-00002-of-00003.gguf", *flags) as server:
        tiny.assert_matches(server, model, lengths=(19,), new_tokens=4)
        tiny.assert_matches(server, adapted, lengths=(19,), new_tokens=4, adapter_id="mine")
        messages = [{"role": "user", "content": "naïve 中文 🦀"}]
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        answer = client.chat.completions.create(model="base", messages=messages, max_tokens=6)
        ids = tiny.tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")[
            "input_ids"
        ]
        expected = model.generate(ids, max_new_tokens=6, do_sample=False, eos_token_id=[1, 3])[0, ids.shape[1] :]
        assert answer.usage.prompt_tokens == ids.shape[1]
        assert answer.choices[0].message.content == tiny.tokenizer().decode(expected, skip_special_tokens=True)
        assert "in 3 .gguf files, Q8_0" in server.log
        assert " config.json" not in server.log


def test_an_adapter_is_served_on_a_gguf_base(tmp_path):
    adapter_for(tiny_gguf.model("qwen3"), tmp_path / "lora")
    options = CheckpointOptions(str(tmp_path / "lora"), base_model=str(tiny_gguf.path("qwen3")))
    found, _ = make_plan(options, DeviceOptions(cpu_threads=1), tmp_path / "scratch", DescribeRequest())
    assert (list(found.problems), found.base_model) == ([], str(tiny_gguf.path("qwen3")))
    assert found.default_adapter.held_bytes > 0
