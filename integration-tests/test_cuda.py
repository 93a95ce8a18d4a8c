"""Tiny models through the running server, on the cuda back end: on a GPU, or else on CPU tensors with doubles."""

from pathlib import Path

import pytest
import torch

import tiny
import tiny_vision
from harness import Server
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
