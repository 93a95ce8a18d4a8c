"""The choice of cards and of a back end, from descriptions of cards."""

from unittest.mock import Mock

import pytest
import torch
from loguru import logger

from shardline.backends.selection import DeviceOptions, choose_backend
from shardline.checkpoint.options import CheckpointOptions
from shardline.errors import Problem
from shardline.hardware import host
from shardline.hardware.gpus import Gpu, choose_gpus, find_gpus
from shardline.hardware.memory import LocalRank, free_memory
from shardline.proto import shard_pb2 as pb
from shardline.worker import service

A100, DISPLAY, T4, A10, ANCIENT = (80, (8, 0)), (2, (8, 6)), (15, (7, 5)), (23, (8, 6)), (96, (5, 2))


def choose(*kinds):
    gpus = [Gpu(i, f"GPU-{i}", "Any name", gib << 30, capability) for i, (gib, capability) in enumerate(kinds)]
    return choose_gpus(gpus, least_capability=(7, 5))


@pytest.mark.parametrize(
    ("kinds", "usable", "reason"),
    [
        ((A100, A100, A100), [0, 1, 2], ""),
        ((DISPLAY,), [0], ""),
        (
            (DISPLAY, A100),
            [1],
            "GPU-0 (Any name, 2.0 GiB) is left out because it has less than half the memory of GPU-1",
        ),
        ((T4, A10, A10), [1, 2], "7.5, calls for another dtype"),
        ((ANCIENT, T4), [1], "5.2, is below the 7.5"),
        ((ANCIENT,), [], "5.2, is below the 7.5"),
    ],
)
def test_the_best_cards_and_their_like_are_usable(kinds, usable, reason):
    gpus = choose(*kinds)
    assert [gpu.index for gpu in gpus.usable] == usable
    assert len(gpus.excluded) == len(kinds) - len(usable)
    assert reason in gpus.exclusions


def test_more_shards_than_cards_are_refused_with_the_excluded_card_and_a_count():
    gpus = choose(A100, DISPLAY, A100, A100)
    gpus.require(3)
    with pytest.raises(Problem, match=r"4 GPUs, but 3 are usable: GPU-1 .* Pass --num-shard 2,"):
        gpus.require(4, workable=2)


def test_a_gpu_that_torch_cannot_use_is_an_error_unless_the_cpu_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "nvidiactl").touch()
    assert not find_gpus(None, tmp_path).usable
    (tmp_path / "nvidia0").touch()
    with pytest.raises(Problem, match=r"has an NVIDIA GPU that torch .* cannot use.*--device cpu"):
        find_gpus(None, tmp_path)
    assert not find_gpus("cpu", tmp_path).usable
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not find_gpus(None, tmp_path).usable


def test_bfloat16_is_refused_on_a_card_without_it(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(
        "shardline.backends.selection.find_gpus", lambda _: choose_gpus([Gpu(0, "GPU-0", "", 1, T4[1])], (7, 5))
    )
    with pytest.raises(Problem, match=r"--dtype bfloat16 needs compute capability 8.0, but GPU-0 .* has 7.5"):
        choose_backend(DeviceOptions(dtype="bfloat16"), torch.bfloat16, True)


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    return lambda *more, **options: choose_backend(DeviceOptions("cpu", **options), torch.float32, True, *more)


def test_on_the_cpu_each_gpu_flag_is_refused_or_called_needless(on_cpu):
    lines = []
    sink = logger.add(lines.append, format="{message}")
    on_cpu(cuda_graphs=(), cuda_memory_fraction=0.5, deterministic=True)
    logger.remove(sink)
    assert sorted(line.split()[0] for line in lines) == ["--cuda-graphs", "--cuda-memory-fraction", "--deterministic"]
    with pytest.raises(Problem, match="--kv-cache-dtype applies to the cuda back end"):
        on_cpu(kv_cache_dtype="fp8_e5m2")
    with pytest.raises(Problem, match="--deterministic needs"):
        on_cpu(deterministic=True, disable_custom_kernels=True)


def test_threads_beyond_the_cpus_are_not_started_and_the_log_says_so(on_cpu, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 4, 5})
    lines = []
    sink = logger.add(lines.append, format="{message}")
    names = [on_cpu(cpu_threads=threads).name for threads in (3, 8)]
    logger.remove(sink)
    assert all("3 threads" in name for name in names)
    assert [line[:25] for line in lines] == ["Running 3 threads, not 8:"]


def test_ranks_on_a_cpu_divide_its_cores_and_memory(on_cpu, monkeypatch):
    monkeypatch.setattr(host, "usable_cores", lambda: 7)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(7)))
    monkeypatch.setattr(host, "free_memory", lambda: 900)
    assert "2 threads" in on_cpu(LocalRank(1, 3)).name
    assert free_memory(torch.device("cpu"), LocalRank(1, 3)) == 300


def test_each_call_to_a_shard_first_enters_its_gpu(monkeypatch, tmp_path):
    entered, server, gpu = [], Mock(), torch.device("cuda", 1)
    monkeypatch.setattr(torch.cuda, "set_device", entered.append)
    monkeypatch.setattr(service, "make_plan", lambda *_: (pb.Description(), Mock(backend=Mock(device=gpu))))
    monkeypatch.setattr(service.grpc, "server", server)
    monkeypatch.setattr(service.sys, "setswitchinterval", Mock())
    service.serve(tmp_path / "shard.socket", CheckpointOptions("any"), DeviceOptions(), Mock())
    [handlers] = server.call_args.args[1]
    describe = handlers.service(Mock(method="/shardline.Shard/Describe")).unary_unary
    describe(b"", None)
    assert entered == [], "the GPU is not yet chosen"
    describe(b"", None)
    assert entered == [gpu]
