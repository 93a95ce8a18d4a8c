"""Real models' shapes, with random weights, on a real GPU. Nothing is downloaded.

With REHEARSE_GPU_TESTS=1, thin models on the cpu back end try the tests themselves out.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import pytest
import torch
import transformers

import tiny_vision
from harness import Server
from shardline.hardware.host import usable_cores

GPU = torch.cuda.is_available()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not (GPU or os.getenv("REHEARSE_GPU_TESTS")), reason="needs a GPU")]

PROMPTS = [
    " ".join(f"w{100 + (7 * i + length) % 800}" for i in range(length))
    for length in (1, 40, 700, 5000)[: 4 if GPU else 2]
]
FLASHINFER = "cuda (FlashInfer attention, graphs"
# The logits of these weights spread by about 1, and both sides round to bfloat16 in every layer.
TOLERANCE = 0.3
# The harness gives a server one thread, with which quantizing these weights takes most of a minute.
ALL_CORES = {"SHARDLINE_CPU_THREADS": str(usable_cores())}


def generated(shape, folder, kind):
    script = Path(__file__).parents[1] / "benchmarks/gpu_models.py"
    subprocess.run([sys.executable, script, shape, folder, *["--small"] * (not GPU)], check=True)
    return kind.from_pretrained(folder, dtype=torch.bfloat16, device_map="cuda" if GPU else "cpu", use_kernels=False)


def assert_backend(server, name):
    assert server.info["backend"] == name or not GPU, server.log


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, generated("llama-3.1-8b", folder, transformers.AutoModelForCausalLM)


@torch.no_grad()
def assert_near(answer, model, inputs, tolerance=TOLERANCE):
    ids = [token["id"] for token in answer["details"]["tokens"]]
    with torch.device(model.device):
        expected = tiny_vision.logprobs(model, {name: value.to(model.device) for name, value in inputs.items()}, ids)
    for top, row in zip(answer["details"]["top_tokens"], expected, strict=True):
        wanted = row[[token["id"] for token in top]].tolist()
        assert [token["logprob"] for token in top] == pytest.approx(wanted, abs=tolerance)


@pytest.mark.parametrize(
    ("flags", "backend", "tolerance"),
    [
        ((), f"{FLASHINFER})", TOLERANCE),
        ((*("--kv-cache-dtype", "fp8_e4m3fn") * GPU, "--quantize", "int8"), f"{FLASHINFER}, float8_e4m3fn cache)", 1),
        (("--deterministic",), "cuda (Triton attention, graphs, deterministic)", TOLERANCE),
    ],
    ids=["no flags", "8 bits", "deterministic"],
)
def test_llama_matches_transformers_without_any_fallback(llama, flags, backend, tolerance):
    assert_matches(*llama, flags, backend, tolerance)


# Rounding may change a token's last expert.
@pytest.mark.parametrize(("shape", "tolerance"), [("qwen3-30b-a3b", 1), ("qwen3.5-9b", TOLERANCE)])
def test_other_layer_kinds_match_transformers_without_any_fallback(shape, tolerance, tmp_path):
    model = generated(shape, tmp_path, transformers.AutoModelForCausalLM)
    assert_matches(tmp_path, model, (), f"{FLASHINFER})", tolerance)


def assert_matches(folder, model, flags, backend, tolerance):
    with Server(folder, "--cuda-memory-fraction", 0.5, *flags, env=ALL_CORES) as server, ThreadPoolExecutor(16) as pool:
        assert_backend(server, backend)

        def ask(prompt):
            return server.generate(prompt, max_new_tokens=8, top_n_tokens=5)

        alone, together = list(map(ask, PROMPTS)), list(pool.map(ask, PROMPTS * 4))
        for prompt, answer in zip(PROMPTS * 2, alone + together, strict=False):
            assert_near(answer, model, {"input_ids": torch.tensor([server.token_ids(prompt)])}, tolerance)
        if "--deterministic" in flags:
            assert together == alone * 4


def test_qwen_matches_transformers_on_a_picture_with_and_without_an_adapter(tmp_path):
    folder = tmp_path / "model"
    base = generated("qwen2.5-vl-3b", folder, transformers.AutoModelForImageTextToText)
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))
    model.save_pretrained(tmp_path / "a")
    images, words = transformers.Qwen2VLImageProcessor(), transformers.AutoTokenizer.from_pretrained(folder)
    processor = transformers.Qwen2_5_VLProcessor(images, words, transformers.Qwen2VLVideoProcessor())
    parts = [PROMPTS[1], tiny_vision.picture(640, 480), "w200 w300"]
    inputs = tiny_vision.inputs_for(processor, "qwen2_5_vl", parts)
    flags = ("--cuda-memory-fraction", 0.3, "--lora-adapters", f"a={tmp_path}/a")
    with Server(folder, *flags, env=ALL_CORES) as server, ThreadPoolExecutor() as pool:
        assert_backend(server, f"{FLASHINFER})")
        adapted, plain = pool.map(
            lambda id_: server.generate(tiny_vision.markdown(parts), adapter_id=id_, max_new_tokens=8, top_n_tokens=5),
            ["a", None],
        )
    assert_near(adapted, model, inputs)
    with model.disable_adapter():
        assert_near(plain, model, inputs)
