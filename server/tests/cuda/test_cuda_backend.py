"""The back end as a whole: FlashInfer's plans, graphs and their padding, and the self-check with its fallbacks."""

import os
import sysconfig
from dataclasses import replace
from functools import partial, reduce
from types import SimpleNamespace
from unittest.mock import MagicMock

import cases
import numpy as np
import pytest
import torch
from cases import quantized
from cuda_rig import DEVICE, GPU, HALVES, MARKS, TOLERANCES, Unchecked, runtime
from loguru import logger
from recurrent_cases import DELTA, SCAN, SLOTS, recurrent, state_steps
from rig import Comparison, linear, page_tables

from shardline.backends.batch import CrossAttentionSpan, ImageKV, Limits, MultimodalInputs
from shardline.backends.cuda import flash
from shardline.backends.cuda import graphs as graphs_module
from shardline.backends.cuda.backend import CudaBackend
from shardline.backends.cuda.graphs import Graphs, graph_sizes, prompt_graph_sizes
from shardline.backends.cuda.kernels import attention as attention_kernels
from shardline.backends.cuda.kernels import experts, lora, matmul, rowwise
from shardline.backends.cuda.kernels import recurrent as recurrent_kernels
from shardline.backends.cuda.program import Program
from shardline.backends.cuda.runtime import Runtime
from shardline.backends.cuda.self_check import SelfCheck
from shardline.backends.interface import (
    AdapterWeights,
    AttentionSettings,
    CacheShape,
    ClampedSwiglu,
    Delta,
    Draw,
    QueryScaling,
    Routing,
)
from shardline.errors import Problem

pytestmark = [*MARKS, pytest.mark.usefixtures("one_torch_thread")]
LIMITS = Limits(tokens=300, rows=300, length=256, state_slots=SLOTS)
randn, norm, attention = (partial(case, device=DEVICE) for case in (cases.randn, cases.norm, cases.attention))


class Pair(Comparison):
    """One back end beside the reference."""

    def __init__(self, backend, *args, **kwargs):
        super().__init__([backend], *args, limits=LIMITS, **kwargs)
        [self.ours] = self.rigs

    def assert_same(self, parts, *args, **kwargs):
        self.assert_close(parts, TOLERANCES[self.ours.backend.dtype], *args, **kwargs)


@pytest.fixture
def warnings():
    lines = []
    sink = logger.add(lines.append, level="WARNING", format="{message}")
    yield lines
    logger.remove(sink)


def two_groups(cap=None):
    """A sliding layer and a full one, whose scales differ."""
    sliding = AttentionSettings(3, 0.2, 37, cap, None, None, group=0, slot=0)
    full, frequencies = replace(sliding, scale=0.1, window=None, group=1), np.geomspace(1, 0.01, 32, dtype=np.float32)

    def body(ops, qkv, _):
        cos_sin = ops.cos_sin(lambda _: frequencies, 1)
        return ops.add(ops.attention(qkv, cos_sin, sliding), ops.attention(qkv, cos_sin, full))

    return {"width": 5 * 64, "body": body, "cache": CacheShape(1, 1, 64)}


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("cap", [None, 2.0])
def test_flashinfer_matches_for_prompts_images_and_decoding_past_the_window(dtype, cap):
    pair = Pair(Unchecked(dtype, flashinfer=True, flash_mask=cap is None), **two_groups(cap))
    pair.assert_same([(0, 0, 70), (1, 0, 1), (2, 0, 31)])
    # With a cap, this step is Triton's.
    pair.assert_same(
        [(2, 31, 32), (0, 70, 115), (1, 1, 2)],
        lambda _: {0: {"multimodal": MultimodalInputs(bidirectional=[range(72, 113)])}},
    )
    # The router has given these pages to others, who may have left anything in them.
    cache = pair.ours.backend.program.cache
    cache[:, :, page_tables(0)[0][:2].tolist()] = torch.nan
    pair.assert_same([(0, 115, 116), (2, 32, 33)])


@pytest.mark.parametrize("flashinfer", [True, False])
def test_graphs_match_for_padded_steps_drafts_prompts_and_adapters(flashinfer, monkeypatch, warnings):
    if not flashinfer:
        monkeypatch.setattr(flash, "missing", lambda: "it is not installed")
    case, device = two_groups(), runtime()
    attend = case["body"]
    case["body"] = lambda ops, x, weight: ops.linear(attend(ops, x, None), weight)
    pair = Pair(CudaBackend(device, torch.float16, graphs=(2, 5, 44)), weight=[randn(40, 192) / 14], **case)
    assert pair.ours.backend.name == f"cuda ({'FlashInfer' if flashinfer else 'Triton'} attention, graphs)"
    assert warnings == ["Attention runs in Triton, not FlashInfer: it is not installed\n"] * (not flashinfer)

    def adapted(rank):
        def extras(rig):
            down, up = (
                values.half().to(rig.backend.dtype) for values in (randn(rank, 192) / 14, randn(40, rank) / rank)
            )
            return {1: {"adapter": rig.backend.adapter(AdapterWeights({rig.weight: [Delta(down, up)]}))}}

        return extras

    def replays(*args, **kwargs):
        launches = []
        with monkeypatch.context() as patch:
            patch.setattr(Program, "__call__", lambda *given: launches.append(1) or eager(*given))
            pair.assert_same(*args, **kwargs)
        return not launches

    eager = Program.__call__
    assert not replays([(0, 0, 63), (1, 0, 9)])
    assert replays([(0, 63, 64), (1, 9, 10), (2, 0, 1)], adapted(4))
    assert replays([(1, 10, 11), (0, 64, 68)], wanted=[0, 2, 3, 4])
    assert replays([(0, 68, 69)])
    assert replays([(0, 69, 70), (1, 11, 45), (2, 1, 3)], adapted(4), wanted=[0, 34])
    assert replays([(0, 70, 114)], wanted=[])
    assert replays([(0, 114, 115), (1, 45, 46)])
    assert not replays([(1, 46, 47)], adapted(400))


def test_graphs_follow_each_rows_images():
    settings, shape = AttentionSettings(2, 0.3, None, None, None, None, 0, 0), CacheShape(1, 1, 16)

    def body(ops, x, _):
        return ops.add_gated(x, ops.cross_attention(x, shape, settings), 0.5, False)

    def multimodal_inputs(rig):
        states = [rig.backend.image_kv(randn(1, n, 1, 16, seed=n), randn(1, n, 1, 16)) for n in (9, 70)]
        return {
            n: {
                "multimodal": MultimodalInputs(
                    cross_attention_spans=[CrossAttentionSpan(0, [ImageKV(states[n], 9 + n)], True)]
                )
            }
            for n in range(2)
        }

    pair = Pair(CudaBackend(runtime(), torch.float32, graphs=(4,)), 32, body)
    assert pair.ours.backend.name.endswith(", graphs)")
    pair.assert_same([(2, 0, 1), (1, 0, 1), (0, 0, 1)], multimodal_inputs)
    pair.assert_same([(0, 1, 2)], multimodal_inputs)


def sparse_layer(**attending):
    """Attention, a matrix for each head, and two experts of three on the logit tokens, with an adapter's extras."""
    case = attention(2, 1, 64, rotary=16, **attending)
    routing = Routing(2, "sigmoid", torch.tensor([0.0, -2, 0.1]))
    mixture = cases.experts(
        3,
        routing,
        32,
        16,
        ClampedSwiglu(1.7, 2),
        matrix=lambda *given: [cases.nvfp4(*given[:2], seed=given[2])],
        device=DEVICE,
    )
    attend, size = case["body"], case["cache"].value_size
    case["matrices"] = mixture["matrices"] + [(cases.plain(18, size, seed), None) for seed in range(2)]
    case["body"] = lambda ops, x, own: ops.grouped_linear(attend(ops, x, None), own[6:])
    case["head"] = lambda ops, x, own: mixture["body"](ops, x, own[:6])
    inputs = {2: (32, 32), 3: (16, 32), 7: (size, 18)}
    deltas = {1: {index: [(randn(3, n) / n**0.5, randn(m, 3) / 2)] for index, (n, m) in inputs.items()}}
    return case, lambda rig: cases.adapters(rig, deltas, torch.float16)


@pytest.mark.parametrize(
    ("attending", "lacking"),
    [
        ({"latent": 48}, "it has no kernel for this shape of latent attention"),
        (
            {"sinks": True, "cap": 9.0, "scaling": QueryScaling(0.3, 4)},
            "it takes attention sinks only in every layer, and without a soft cap",
        ),
    ],
    ids=["latent", "sinks"],
)
def test_graphs_replay_experts_with_adapters_and_the_attention_that_flashinfer_lacks(attending, lacking, monkeypatch):
    case, extras = sparse_layer(**attending)
    lines = []
    sink = logger.add(lines.append, level="INFO", format="{message}")
    pair = Pair(CudaBackend(runtime(), torch.float16, graphs=(4,)), **case)
    logger.remove(sink)
    assert pair.ours.backend.name == "cuda (Triton attention, graphs)"
    assert lines == [f"Attention runs in Triton, not FlashInfer: {lacking}\n"]
    pair.assert_same([(0, 0, 9), (1, 0, 12)], extras, wanted=[8, 19, 20])
    monkeypatch.setattr(Program, "__call__", fail)
    pair.assert_same([(1, 12, 14), (0, 9, 10)], extras)
    pair.assert_same([(0, 10, 11)])


@pytest.mark.parametrize(
    "attending",
    [{"size": 192, "rotary": 64, "latent": 128}, {"size": 64, "sinks": True, "window": 21}],
    ids=["latent", "sinks"],
)
def test_flashinfer_takes_latent_attention_and_sinks_in_graphs(attending, monkeypatch, warnings):
    monkeypatch.setattr(SelfCheck, "failures", lambda _: {})
    pair = Pair(CudaBackend(runtime(), torch.float16, graphs=(3,)), **attention(2, 1, **attending))
    assert (pair.ours.backend.name, warnings) == ("cuda (FlashInfer attention, graphs)", [])
    pair.assert_same([(0, 0, 1), (1, 0, 35)])
    monkeypatch.setattr(attention_kernels, "attend", fail)
    pair.assert_same([(1, 35, 36), (0, 1, 2), (2, 0, 1), (3, 0, 1)])
    monkeypatch.setattr(Program, "__call__", fail)
    pair.assert_same([(1, 36, 38)])


def test_fa3_that_fails_gives_way_to_fa2(monkeypatch, warnings):
    import flashinfer

    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper
    monkeypatch.setattr(
        flashinfer,
        wrapper.__name__,
        lambda *given, backend: fail() if backend == "fa3" else wrapper(*given, backend=backend),
    )
    monkeypatch.setattr(flash, "supports_flash3", lambda *_: True)
    pair = Pair(CudaBackend(runtime(), torch.float16, graphs=()), **attention(1, 1, 64))
    assert pair.ours.backend.name == "cuda (FlashInfer attention, no graphs)"
    assert warnings == ["FlashInfer's fa3 fails its self-check, so fa2 takes its place: RuntimeError: no C compiler\n"]
    pair.assert_same([(0, 0, 20)])


def test_prompt_graphs_that_fail_leave_the_decode_graphs(monkeypatch, warnings):
    device = runtime()
    monkeypatch.setattr(device, "pause", lambda launch: None)
    monkeypatch.setattr(SelfCheck, "failures", lambda _: {})
    pair = Pair(CudaBackend(device, torch.float16, graphs=(12,)), **attention(1, 1, 64))
    assert [line.split(": ")[0] for line in warnings] == ["CUDA graphs are off for steps with prompts"]
    pair.assert_same([(0, 0, 12)])
    monkeypatch.setattr(Program, "__call__", fail)
    pair.assert_same([(0, 12, 13)])


def test_an_adapter_costs_launches_only_at_the_modules_that_it_changes(monkeypatch):
    def body(ops, x, weights):
        return reduce(ops.linear, weights, x)

    monkeypatch.setattr(SelfCheck, "failures", lambda _: {})
    monkeypatch.setattr(graphs_module, "_STEPS_BEFORE_CAPTURE", 2)
    matrices = [(cases.plain(16, 16, seed), None) for seed in range(3)]
    pair = Pair(CudaBackend(runtime(), torch.float32, graphs=(1,)), 16, body, matrices=matrices)
    launched, apply = [], lora.apply_lora
    monkeypatch.setattr(lora, "apply_lora", lambda *given: launched.append(given[3]) or apply(*given))

    def modules(parts):
        launched.clear()
        pair.assert_same(
            parts, lambda rig: cases.adapters(rig, {0: {1: [(randn(3, 16), randn(16, 3))]}}, torch.float32)
        )
        return launched

    assert modules([(0, 0, 2)]) == [2]
    modules([(0, 2, 3)])  # in the graph for all modules
    assert modules([(0, 3, 4)]) == [2]


def test_experts_that_disagree_give_way_to_torch(monkeypatch, warnings):
    combine = experts.combine
    monkeypatch.setattr(experts, "combine", lambda results, weights: combine(results, weights.flip(1)))
    monkeypatch.setattr("shardline.backends.cuda.step.Assignment", fail)
    monkeypatch.setattr(attention_kernels, "attend", fail)
    case, extras = sparse_layer(latent=48)
    pair = Pair(CudaBackend(runtime(), torch.float32), **case)
    assert pair.ours.backend.name == "cuda (torch attention, no graphs, torch experts, torch grouped-linear)"
    assert warnings[1].startswith("The experts kernel fails its self-check, so plain torch takes its place: it differs")
    pair.assert_same([(0, 0, 9), (1, 0, 12)], extras, wanted=[7, 8, 19, 20])


def recurrent_pair(case, dtype=torch.float32, **options):
    arguments = recurrent(**case, device=DEVICE)
    return Pair(CudaBackend(runtime(), dtype, **options), **{k: v for k, v in arguments.items() if k != "limits"})


@pytest.mark.parametrize(("longest", "size"), [(7, 9), (10, 14)], ids=["decode", "prompts"])
def test_graphs_follow_each_rows_state_slots(longest, size, monkeypatch):
    monkeypatch.setattr(
        "shardline.backends.cuda.backend._replay_failure", lambda *_: None
    )  # slow, and tested elsewhere
    pair = recurrent_pair(DELTA, graphs=(size,))
    assert pair.ours.backend.name.endswith(", graphs)")
    monkeypatch.setattr(Program, "__call__", fail)
    for parts, extras in state_steps(longest):
        pair.assert_same(parts, lambda _, extras=extras: extras)


def test_the_self_check_reaches_the_chunked_scan(monkeypatch):
    scan = recurrent_kernels.scan
    monkeypatch.setattr(recurrent_kernels, "scan", lambda *given: fail() if given[-1] else scan(*given))
    assert recurrent_pair(SCAN, torch.float16, graphs=()).ours.backend.name.endswith("torch recurrent)")


def test_graphs_take_each_rows_own_angles(monkeypatch):
    def body(ops, x, _):
        first = ops.cos_sin(lambda length: np.geomspace(1, 0.01, 3, dtype=np.float32) / (1 + length), 1.5)
        return ops.add(first, ops.cos_sin(lambda _: np.float32([0.5, 0.25, 2]), 1))

    monkeypatch.setattr(SelfCheck, "failures", lambda _: {})
    pair = Pair(CudaBackend(runtime(), torch.float32, graphs=(3, 40)), 6, body)
    monkeypatch.setattr(Program, "__call__", fail)
    placed = {"multimodal": MultimodalInputs(rope_positions=np.float32([[9, 2, 70000]]))}
    for extras in ({}, {0: {"rope_length": 4}}, {1: placed}):
        for end in (6, 44):
            pair.assert_same([(0, 5, end), (1, 9, 10)], lambda _, extras=extras: extras)


def test_a_recurrent_kernel_that_loses_states_gives_way_to_torch(monkeypatch, warnings):
    scan = recurrent_kernels.scan
    monkeypatch.setattr(
        recurrent_kernels, "scan", lambda x, gates, states, *rest: scan(x, gates, states.zero_(), *rest)
    )
    pair = recurrent_pair(SCAN)
    assert pair.ours.backend.name.endswith("no graphs, torch recurrent)")
    assert any(line.startswith("The recurrent kernel fails its self-check") for line in warnings)
    for parts, extras in state_steps(7):
        pair.assert_same(parts, lambda _, extras=extras: extras)


def test_no_prompt_graph_is_the_first_to_launch_a_matmul_kernel(monkeypatch):
    class Spy:
        def __getitem__(self, grid):
            return lambda x, bias, out, count, *rest, **_: kernels.add((out.dtype, *rest[-2:]))

    def kernels_of(shapes):
        kernels.clear()
        for shape in shapes:
            matmul.matmul(weight.new_empty(shape.tokens, 4096), weight, None, matmul.Tiling(multiprocessors=132))
        return set(kernels)

    kernels, weight = set(), torch.empty(1280, 4096, dtype=torch.float16, device="meta")
    monkeypatch.setattr(matmul, "_matmul", Spy())
    monkeypatch.setattr(matmul, "_sum_splits", MagicMock())
    sizes = prompt_graph_sizes(None, Limits(4096, 256, 4096))
    runs = list(Graphs.runs(SimpleNamespace(_sizes={True: sizes}), True))
    assert {shape.tokens for _, captured in runs for shape in captured} == set(sizes)
    assert all(kernels_of(rehearsed) == kernels_of(captured) for rehearsed, captured in runs)
    assert any(len(kernels_of(captured)) > 1 for _, captured in runs)


def test_graph_sizes_end_at_the_largest_step():
    assert graph_sizes(None, Limits(100, 20, 9)) == [1, 2, 4, 8, 16, 20]
    assert graph_sizes((32, 1, 2), Limits(100, 20, 9)) == [1, 2, 20]
    assert graph_sizes((), LIMITS) == prompt_graph_sizes((1, 8), LIMITS) == []
    assert prompt_graph_sizes(None, Limits(100, 20, 9)) == [32, 64, 96, 100]
    assert prompt_graph_sizes(None, Limits(1200, 20, 9))[-4:] == [960, 1024, 1152, 1200]


def test_a_flashinfer_that_disagrees_gives_way_to_triton(monkeypatch, warnings):
    monkeypatch.setattr(flash, "_window_left", lambda settings: settings.window or -1)  # one key too many
    pair = Pair(CudaBackend(runtime(), torch.float16, graphs=()), **attention(1, 1, 64, window=37))
    assert pair.ours.backend.name == "cuda (Triton attention, no graphs)"
    [line] = warnings
    assert line.startswith(
        "FlashInfer fails its self-check, so Triton takes its place: it differs from the reference by"
    )
    pair.assert_same([(0, 0, 50)])


def test_flashinfer_is_not_tried_without_its_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(flash.importlib.util, "find_spec", lambda name: name == "flashinfer" or None)
    assert "needs nvcc" in flash.missing()
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch()
    assert flash.missing() is None


def test_flashinfer_builds_for_its_own_card_with_the_installed_ninja(monkeypatch):
    gpu = SimpleNamespace(major=8, minor=6, multi_processor_count=1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(os, "environ", {"PATH": "/usr/bin"})
    Runtime(torch.device("cuda", 1))
    assert os.environ["FLASHINFER_CUDA_ARCH_LIST"] == "8.6"
    assert os.get_exec_path() == ["/usr/bin", sysconfig.get_path("scripts")]


def fail(*_):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize("window", [37, None])
def test_an_image_mask_that_does_not_compile_costs_flashinfer_nothing_else(window, monkeypatch, warnings):
    monkeypatch.setattr("flashinfer.BatchPrefillWithCausalBidirectionalRangesWrapper", lambda *_, **__: fail())
    case = attention(1, 1, 64, window=window)
    attend = case["body"]
    case["body"] = lambda ops, x, _: attend(ops, ops.embed_images(x), None)
    pair = Pair(CudaBackend(runtime(), torch.float16, graphs=()), **case)
    assert pair.ours.backend.name == "cuda (FlashInfer attention, no graphs)"
    assert [line.split(" fails")[0] for line in warnings] == ["FlashInfer's image mask"] * bool(window)
    pair.assert_same([(0, 0, 20)], lambda _: {0: {"multimodal": MultimodalInputs(bidirectional=[range(2, 18)])}})


def test_kernels_that_fail_give_way_to_torch_and_are_named(monkeypatch, warnings):
    activate = rowwise.activate
    monkeypatch.setattr(rowwise, "activate", lambda x, _, gated: activate(x, "relu", gated))
    for module, name in (
        (rowwise, "normalize"),
        (lora, "replace_embeddings"),
        (matmul, "matmul"),
        (attention_kernels, "attend"),
    ):
        monkeypatch.setattr(module, name, fail)
    monkeypatch.setattr("shardline.backends.cuda.self_check.sample", fail)
    case, first = attention(2, 1, 16, rotary=16, normed=True), norm(64)
    attend = case["body"]
    case["body"] = lambda ops, x, weight: ops.activate(
        attend(ops, ops.linear(ops.norm(x, first), weight), None), "silu", True
    )
    pair = Pair(CudaBackend(runtime(), torch.float32), weight=[quantized("int4", 64, 64, shuffled=True)], **case)
    backend = pair.ours.backend
    fallen = ", ".join(f"torch {kernel}" for kernel in ("activation", "adapter", "linear", "norm", "sampling"))
    assert backend.name == f"cuda (torch attention, no graphs, {fallen})"
    assert (
        "The norm kernel fails its self-check, so plain torch takes its place: RuntimeError: no C compiler\n"
        in warnings
    )
    assert warnings[-1].startswith("CUDA graphs are off")

    def extras(rig):
        change = AdapterWeights(
            {rig.weight: [Delta(randn(3, 64) / 8, randn(64, 3))]}, {rig.table: randn(97, 64, seed=4)}
        )
        return {1: {"adapter": rig.backend.adapter(change)}}

    pair.assert_same([(0, 0, 40), (1, 0, 5)], extras)
    assert backend.sample(randn(1, 9), [Draw(0, 0, 0, 0, 0)])[0] == [int(randn(1, 9).argmax())]
    with pytest.raises(Problem, match="--deterministic needs the activation kernel"):
        Pair(CudaBackend(runtime(), torch.float32, deterministic=True), weight=[randn(64, 64)], **case)


@pytest.mark.parametrize(("capture", "reason"), [(fail, "no C compiler"), (lambda run: lambda: None, "differs")])
def test_graphs_that_fail_are_switched_off(capture, reason, warnings):
    device = runtime()
    device.capturer = lambda: capture
    pair = Pair(CudaBackend(device, torch.float32, graphs=(4,)), 9, lambda ops, x, _: x)
    assert pair.ours.backend.name.endswith("no graphs)")
    assert reason in warnings[-1]
    pair.assert_same([(0, 0, 2)])


def replays_once(run):
    """As a graph that has its first step's inputs frozen in it."""
    runs = iter([run])
    return lambda: next(runs, lambda: None)()


@pytest.mark.parametrize(
    ("owner", "name", "fault", "reason"),
    [
        (Graphs, "_send", fail, "no C compiler"),
        (None, "capturer", lambda: lambda run: fail, "no C compiler"),
        (None, "capturer", lambda: replays_once, "differs"),
        (graphs_module, "adapted_modules", lambda batch: 0, "differs"),
    ],
    ids=["rehearsal", "first replay", "second replay", "adapter"],
)
def test_a_fault_around_a_graph_switches_graphs_off(owner, name, fault, reason, monkeypatch, warnings):
    device = runtime()
    monkeypatch.setattr(owner or device, name, fault)
    monkeypatch.setattr(SelfCheck, "failures", lambda _: {})
    pair = Pair(CudaBackend(device, torch.float32, graphs=(4,)), 9, linear, [randn(20, 9) / 3])
    assert pair.ours.backend.name.endswith("no graphs)")
    assert reason in warnings[-1]
    pair.assert_same([(0, 0, 2)])


@pytest.mark.parametrize("window", [None, 4096])
def test_a_flashinfer_that_is_wrong_only_where_it_splits_keys_gives_way(window, monkeypatch, warnings):
    paging = flash.FlashInfer._paging

    def without_the_first_part(self, layout, rows, settings):
        found = paging(self, layout, rows, settings)
        if layout.sizes.max() == 1 and found.starts[1] > 5:
            return found._replace(starts=(found.starts - 4).clip(0), pages=found.pages[4:])
        return found

    monkeypatch.setattr(flash.FlashInfer, "_paging", without_the_first_part)
    pair = Pair(CudaBackend(runtime(), torch.float16, graphs=()), **attention(1, 1, 64, window=window))
    assert pair.ours.backend.name == "cuda (Triton attention, no graphs)"
    assert "differs from the reference" in warnings[0]


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_a_step_never_waits_for_the_device():
    rig = Pair(CudaBackend(runtime(), torch.float16, graphs=(2,)), **two_groups()).ours
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [rig.step([(0, 0, 70), (1, 0, 3)]), rig.step([(0, 70, 71), (1, 3, 4)])]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.isfinite().all() for result in results)
