"""Several shards under the real launcher: on one host, on two, and when one of them fails."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

import tiny
import tiny_vision
from harness import Server, last_line, refusal, wait_for
from shardline import LLM, SamplingParams
from test_process import LONG, is_gone
from test_vision import PROMPTS, A

TWO = ("--num-shard", 2)


def shards(server):
    return [child for child in psutil.Process(server.process.pid).children() if "--socket" in child.cmdline()]


def listening(processes):
    found = (connection for process in processes for connection in process.net_connections("inet"))
    return {connection.laddr.ip for connection in found if connection.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_qwen_vl_with_an_adapter_matches_on_two_shards_that_stay_private_and_leave_nothing(tmp_path):
    model, processor = tiny_vision.build("qwen2_5_vl", tmp_path / "model")
    models = {None: model, "a": tiny.adapter(model, tmp_path / "a", target_modules="all-linear")}
    (scratch := tmp_path.parent / "two").mkdir()
    flags = (*TWO, "--lora-adapters", f"a={tmp_path}/a", "--shard-uds-path", scratch / "s", *tiny.SMALL_CHUNKS)
    with Server(tmp_path / "model", *flags) as server:
        cold = tiny_vision.assert_matches(server, processor, "qwen2_5_vl", PROMPTS, models)
        assert tiny_vision.assert_matches(server, processor, "qwen2_5_vl", PROMPTS, models) == cold

        ranks = shards(server)
        assert len(ranks) == 2
        assert listening([*ranks, psutil.Process(server.process.pid)]) == {"127.0.0.1"}
        shared = [Path(m.path) for rank in ranks for m in rank.memory_maps() if m.path.startswith("/dev/shm")]
        assert list(scratch.iterdir())

        server.process.terminate()
        assert server.process.wait() == 0
        assert all(map(is_gone, ranks))
        assert [*scratch.iterdir(), *filter(Path.exists, shared)] == []
        assert not any(word in server.log.lower() for word in ("error", "traceback", "gloo", "warn")), server.log


def test_a_gemma_3_from_a_trainer_matches_on_two_shards_from_python(tmp_path):
    model, processor = tiny_vision.build("gemma3", tmp_path)
    for name in ("model.safetensors", "processor_config.json", "preprocessor_config.json"):
        (tmp_path / name).unlink(missing_ok=True)
    assert "model.language_model.embed_tokens.weight" in model.state_dict()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")

    prompts = [{"prompt": "<s>the <start_of_image> a cat", "multi_modal_data": {"image": A}}, "<s>the cat"]
    with LLM(model=tmp_path, tensor_parallel_size=2) as llm:
        children = psutil.Process().children(recursive=True)
        assert sum(str(tmp_path) in " ".join(c.cmdline()) and "--socket" in c.cmdline() for c in children) == 2
        results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=6, logprobs=5), use_tqdm=False)
    for parts, result in zip((["<s>the ", A, " a cat"], ["<s>the cat"]), results, strict=True):
        inputs, output = tiny_vision.inputs_for(processor, "gemma3", parts), result.outputs[0]
        assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
        expected = tiny_vision.logprobs(model, inputs, list(output.token_ids))
        assert list(output.token_ids) == expected.argmax(-1).tolist()
        for top, row in zip(output.logprobs, expected, strict=True):
            assert [entry.logprob for entry in top.values()] == pytest.approx(row[list(top)].tolist(), abs=1e-3)


def test_two_launchers_serve_one_model_as_two_hosts(llama_folder):
    flags = (*TWO, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port(), *tiny.SMALL_CHUNKS)
    with (
        Server(llama_folder, *flags, "--node-rank", 1, wait=False) as second,
        Server(llama_folder, *flags, "--node-rank", 0) as first,
    ):
        tiny.assert_matches(first, tiny.load(llama_folder))
        ranks = [*shards(first), *shards(second)]
        assert (len(shards(first)), len(ranks), listening(ranks)) == (1, 2, {"127.0.0.1"})
        first.process.terminate()
        assert (first.process.wait(), second.process.wait()) == (0, 0), second.log
        assert all(map(is_gone, ranks))


def test_a_count_that_cannot_divide_the_model_is_refused_before_the_weights_are_looked_at(folder):
    (folder / "model.safetensors").write_bytes(b"")
    tiny.edit_json(folder / "config.json", num_key_value_heads=3)
    line = refusal(folder, *TWO)
    assert "2 shards cannot divide the model's 6 attention heads over 3 key-value heads" in line
    assert "--num-shard 1, 3 or 6" in line


@pytest.mark.parametrize(("sent", "cause"), [(signal.SIGSEGV, "(SIGSEGV)"), (signal.SIGSTOP, "hangs")])
def test_a_rank_that_dies_or_hangs_stops_all_and_is_the_cause_shown(sent, cause, tmp_path):
    tiny.save(tiny.model("mistral", max_position_embeddings=10**7, sliding_window=40), tmp_path)
    flags = (*TWO, "--max-shard-restarts", 0, *(("--step-timeout", 8) if sent == signal.SIGSTOP else ()))
    with Server(tmp_path, *flags) as server, ThreadPoolExecutor() as pool:
        answer = pool.submit(server.post, "/v1/completions", 424, **LONG)
        wait_for(lambda: server.metric("tgi_batch_current_size") == 1, "the request to run")
        ranks = sorted(shards(server), key=psutil.Process.cmdline)
        ranks[1].send_signal(sent)
        assert answer.result()["error_type"] == "generation"
        assert server.process.wait() == 1
        line = last_line(server.log)
        assert cause in line
        assert sent == signal.SIGSTOP or "(rank 1)" in line
        assert "gloo" not in server.log.lower()
        assert all(map(is_gone, ranks))


@pytest.mark.gpu
def test_the_cuda_back_end_sums_inside_its_graphs(tmp_path):
    """Without two GPUs, on CPU tensors over gloo."""
    doubles = {"PYTHONPATH": str(Path(__file__).parents[1] / "server/tests/cuda/doubles"), "CUDA_VISIBLE_DEVICES": ""}
    doubles["TRITON_INTERPRET"] = "0"  # as on a machine with one GPU
    model = tiny.model(num_hidden_layers=1, num_attention_heads=2)
    flags = (*TWO, "--dtype", "float32", "--cuda-graphs", 2)
    with Server(tiny.save(model, tmp_path), *flags, env=doubles if torch.cuda.device_count() < 2 else None) as server:
        assert server.info["backend"] == "cuda (Triton attention, graphs)", server.log
        tiny.assert_matches(server, model, lengths=[9], new_tokens=3)
