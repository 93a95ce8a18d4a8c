"""Tiny models on the cuda back end, most through the running server: on a GPU, or else on CPU tensors with doubles."""

from pathlib import Path

import pytest
import torch
from cuda_rig import runtime

import in_process
import tiny
import tiny_vision
from drafting import generate
from harness import Server
from shardline.backends.cuda.backend import CudaBackend
from shardline.backends.cuda.program import Program
from shardline.multimodal import encoder
from shardline.startup import planner
from test_drafts import add_head, build, head_draft, needs_mtp
from test_families import FAMILIES, KEYS_AS_VALUES
from test_hybrids import hybrid
from tiny_vision import picture

pytestmark = pytest.mark.gpu
DOUBLES = (
    None if torch.cuda.is_available() else {"PYTHONPATH": str(Path(__file__).parents[1] / "server/tests/cuda/doubles")}
)


@torch.no_grad()
def test_flashinfer_serves_a_sliding_capped_model(tmp_path):
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    model = tiny.model("gemma2", sliding_window=21, attn_logit_softcapping=2.0, **sizes).half().float()
    flags = ("--dtype", "float16", "--cuda-graphs", 2, "--num-shard", 1, *tiny.SMALL_CHUNKS)
    with Server(tiny.save(model, tmp_path), *flags, env=DOUBLES) as server:
        assert server.info["backend"] == "cuda (FlashInfer attention, graphs)", server.log
        for prompt in (tiny.text(50), tiny.text(55)):
            tokens = server.generate(prompt, max_new_tokens=3, do_sample=True, seed=1)["details"]["tokens"]
            ids = server.token_ids(prompt) + [token["id"] for token in tokens]
            expected = model(torch.tensor([ids[:-1]])).logits[0, -len(tokens) :].log_softmax(-1)
            wanted = [float(row[token["id"]]) for row, token in zip(expected, tokens, strict=True)]
            assert [token["logprob"] for token in tokens] == pytest.approx(wanted, abs=0.03)
        assert server.metric("shardline_cached_tokens_total") > 0


@pytest.mark.parametrize("family", ["qwen2_5_vl", *["gemma3", "mllama"] * (DOUBLES is None)])
def test_a_vision_model_matches_with_and_without_an_adapter_in_graphs(family, tmp_path):
    model, processor = tiny_vision.build(family, tmp_path / "model")
    models = {None: model, "a": tiny.adapter(model, tmp_path / "a", target_modules=["q_proj", "v_proj"])}
    flags = ("--dtype", "float32", "--cuda-graphs", 2, "--num-shard", 1, "--lora-adapters", f"a={tmp_path}/a")
    with Server(tmp_path / "model", *flags, env=DOUBLES) as server:
        assert server.info["backend"] == "cuda (Triton attention, graphs)", server.log
        tiny_vision.assert_matches(server, processor, family, [["<s>the", picture(30, 21), "a cat"]], models)


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
@pytest.mark.parametrize(("name", "modules"), [("gpt-oss", ["o_proj"]), ("deepseek v3", ["kv_b_proj"])])
def test_experts_match_with_and_without_an_adapter_in_graphs(name, modules, tmp_path, monkeypatch, one_torch_thread):
    model_type, settings = FAMILIES[name]
    small = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 22}
    if "swiglu_limit" in settings:
        small["swiglu_limit"] = 7.0  # transformers 5.17 obeys no other
    model = tiny.model(model_type, **settings | small)
    parameters = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    adapted = tiny.adapter(model, tmp_path / "adapter", target_modules=modules, target_parameters=parameters)
    backend = CudaBackend(runtime(), torch.float32, graphs=(2,))
    monkeypatch.setattr(planner, "choose_backend", lambda *_, **__: backend)
    shard = in_process.InProcess(tiny.save(model, tmp_path / "model"))
    assert backend.name == "cuda (Triton attention, graphs)"

    eager, run = [], Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda self, batch: eager.append(len(batch.tokens)) or run(self, batch))
    prompts = [in_process.random_prompt(23), in_process.random_prompt(4, adapter=tmp_path / "adapter")]
    found = shard.logprobs(prompts)
    assert eager == [27], "decoding did not replay a graph"
    in_process.assert_logprobs(found[:1], prompts[:1], model)
    in_process.assert_logprobs(found[1:], prompts[1:], adapted)


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
def test_gemma_4s_pages_of_two_shapes_and_shared_kv_match_in_graphs(tmp_path, monkeypatch, one_torch_thread):
    model_type, settings = FAMILIES["gemma 4 small"]
    small = {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", *["full_attention"] * 2],
        "num_kv_shared_layers": 1,
    }
    model = tiny.model(model_type, **settings | small | KEYS_AS_VALUES | {"num_attention_heads": 2})
    backend = CudaBackend(runtime(), torch.float32, graphs=(2,))
    monkeypatch.setattr(planner, "choose_backend", lambda *_, **__: backend)
    shard, prompts = in_process.InProcess(tiny.save(model, tmp_path)), [in_process.random_prompt(40)]
    assert backend.name == "cuda (Triton attention, graphs)"
    in_process.assert_logprobs(shard.logprobs(prompts), prompts, model)


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
@pytest.mark.parametrize("draft_model", ["self", pytest.param(None, marks=needs_mtp)])
@torch.no_grad()
def test_a_draft_model_drafts_in_graphs(draft_model, tmp_path, monkeypatch, one_torch_thread):
    small = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "hidden_size": 32}
    model, prompt = build("llama", tmp_path, **small), in_process.random_prompt(5)
    head = None if draft_model else add_head(model, tmp_path)
    backend = CudaBackend(runtime(), torch.float32, graphs=(3,))
    monkeypatch.setattr(planner, "choose_backend", lambda *_, **__: backend)
    shard = in_process.InProcess(tmp_path, draft_model=draft_model)
    (answer,) = generate(shard, [prompt], room=2, cost=-1, new_tokens=3)
    tokens = prompt.tokens + answer.tokens
    assert model(torch.tensor([tokens[:-1]])).logits[0, 4:].argmax(-1).tolist() == answer.tokens
    assert answer.drafts[0] == (1, head_draft(model, head, tokens[:6], 2) if head else answer.tokens[1:3])


@pytest.mark.skipif(DOUBLES is not None, reason="a recurrence is slow under Triton's interpreter")
@pytest.mark.parametrize("name", ["qwen3.5", "nemotron, latent", "lfm2"])
def test_a_hybrid_matches_in_graphs(name, tmp_path):
    model = hybrid(name)
    with Server(
        tiny.save(model, tmp_path), "--dtype", "float32", "--cuda-graphs", 2, "--num-shard", 1, env=DOUBLES
    ) as server:
        assert server.info["backend"] == "cuda (Triton attention, graphs)", server.log
        tiny.assert_matches(server, model, lengths=[3], new_tokens=2)


def test_memory_is_measured_on_the_largest_image_that_fits_a_prompt(tmp_path, monkeypatch):
    tiny_vision.build("qwen2_5_vl", tmp_path)
    assets, tokens, encode = in_process.InProcess(tmp_path).shard.assets, [], encoder.ImageEncoder._encode
    monkeypatch.setattr(encoder.ImageEncoder, "_encode", lambda *given: tokens.append(len(encode(*given).embeddings)))
    monkeypatch.setattr(encoder, "_LARGEST_SIDE", 512)
    monkeypatch.setattr(encoder, "_LEAST_SIDE", 4)
    for most in (10**6, 10):
        assets.encode_largest_image(most)
    assert tokens[0] > 10
    assert tokens[1:] == [9]
