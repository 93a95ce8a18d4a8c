"""Every operation of `Ops` and `Backend`, on every back end, against the reference."""

import inspect
import random
from dataclasses import replace
from itertools import product
from typing import get_args

import numpy as np
import pytest
import torch
from cases import (
    ATTENTIONS,
    VOCABULARY,
    adapters,
    attention,
    experts,
    images,
    k_quant,
    mixed_heads,
    norm,
    nvfp4,
    plain,
    quantized,
    randn,
)
from conformance import FLOAT32, HALVES, KINDS, conformance
from recurrent_cases import CONV, DELTA, REAL_SIZES, SCAN, recurrent, state_steps, states
from rig import LIMITS, Rig, linear, make_batch

from shardline.backends.batch import MultimodalInputs
from shardline.backends.cpu.abi import padded
from shardline.backends.cpu.backend import CpuBackend
from shardline.backends.cuda.kernels.matmul import MANY_ROWS
from shardline.backends.interface import (
    Activation,
    AdapterWeights,
    AttentionSettings,
    Backend,
    BidirectionalSettings,
    CacheShape,
    ClampedSwiglu,
    Delta,
    Draw,
    GatedNormSettings,
    Ops,
    QueryScaling,
    Routing,
    StateShape,
)
from shardline.backends.reference import ReferenceBackend

# The cpu back end computes in float32, but its KV cache is in the weights' dtype.
CPU_ATTENTION = {torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 6e-2}
# It may round 16-bit weights to twelve bits. `test_rotated_weights.py` bounds that error more closely.
CPU_LINEAR = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 4e-3}


@pytest.fixture
def target(request, one_torch_thread):
    yield request.param
    assert request.param.operations <= request.param.called, "the test does not call all the operations that it names"


@pytest.mark.parametrize("kind", KINDS)
def test_every_operation_has_a_case(kind):
    methods = {name for protocol in (Ops, Backend) for name, _ in inspect.getmembers(protocol, inspect.isfunction)}
    targets = [
        target for test in globals().values() if inspect.isfunction(test) for target in vars(test).get("targets", ())
    ]
    covered = {name for target in targets if target.kind == kind for name in target.operations}
    covered.add("for_draft")  # it takes whole models, so test_drafts.py and test_cuda.py have its cases
    assert covered == {name for name in methods if not name.startswith("_")}


@conformance("pack compile linear", {f"{n}x{k}": (n, k) for n, k in [(1, 1), (70, 33), (131, 64), (50, 3001)]})
def test_linear_matches_at_every_tile_height(target, case):
    outputs, inputs = case
    weight = randn(outputs, inputs, device=target.device) / inputs**0.5
    bias = randn(outputs, device=target.device) if outputs % 2 else None
    comparison = target.compare(inputs, linear, list(weight.split(45)), bias)
    for count in [*range(1, 27), 200]:
        comparison.assert_close([(0, 0, count)], target.tolerance(CPU_LINEAR))


QUANTIZED = {
    "int4, zeros, two parts": [quantized("int4", outputs, 200, group=64, seed=outputs) for outputs in (60, 37)],
    "int4, act-order": [quantized("int4", 97, 200, zero=8, shuffled=True)],
    "int8 by channel": [quantized("int8", 97, 200, group=224, zero=128)],
    "nf4": [quantized("nf4", 97, 200, group=64, zero=0)],
    "fp8": [quantized("fp8", 97, 200, group=128, zero=0)],
    "mxfp4": [quantized("fp4", 97, 200, zero=0, scales=torch.bfloat16)],
    "nvfp4, two factors": [nvfp4(60, 200), nvfp4(37, 200, factor=1.7, seed=1)],
    "mixed": [quantized("int8", 30, 200, group=96), randn(20, 200) / 14, quantized("int4", 47, 200, 128, zero=8)],
    "GGUF's, cut between blocks": [
        *(k_quant(code, 25, 200) for code in ("q4_k", "q5_k", "q6_k")),
        quantized("int5", 22, 200, zero=16),
    ],
    "q4_k, two parts": [k_quant("q4_k", outputs, 512, seed=outputs) for outputs in (5, 37)],
    "q5_k, short groups": [k_quant("q5_k", 33, 96, group=32)],
    "q6_k": [k_quant("q6_k", 33, 512)],
    "int8": [quantized("int8", 70, 150, zero=128)],
    "int4, bfloat16 scales": [quantized("int4", 70, 150, zero=8, scales=torch.bfloat16)],
    "int8, zeros": [quantized("int8", 33, 150, group=160, scales=torch.float32)],
    "int4, long groups": [quantized("int4", 33, 150, group=128)],
    "int4, zeros, act-order": [quantized("int4", 45, 150, group=64, shuffled=True)] * 2,
    "nf4, float32 scales": [quantized("nf4", 33, 150, group=64, zero=0, scales=torch.float32)],
    "fp4, long groups": [quantized("fp4", 33, 150, group=96, zero=0)],
    "fp4, groups of 16, act-order": [quantized("fp4", 33, 150, group=16, zero=0, shuffled=True)],
    "fp8 by channel": [quantized("fp8", 33, 150, group=256, zero=0)],
    "mixed, two orders": [
        quantized("int4", 5, 150, shuffled=True),
        quantized("int4", 40, 150, shuffled=True, seed=1),
        randn(37, 150) / 12,
        quantized("int8", 46, 150, zero=127),
    ],
}


@conformance("linear", QUANTIZED, on_cuda=lambda name, dtype: dtype in HALVES and QUANTIZED[name][0].shape[1] == 200)
def test_a_quantized_linear_matches_whatever_the_batch(target, case):
    bias = randn(sum(part.shape[0] for part in case), device=target.device)
    comparison = target.compare(
        case[0].shape[1], linear, case, bias.to(target.choose(cpu=bias.dtype, cuda=target.dtype)).float()
    )
    if target.kind == "cuda":
        for count in (3, 20, MANY_ROWS + 1):
            comparison.assert_close([(0, 0, count)], target.tolerance(None))
        return
    # Activations are rounded to 8 bits at worst, but never in float32.
    rounded = target.dtype != torch.float32 and case[0].code not in ("nf4", "fp8")
    results = comparison.assert_close([(0, 0, 600)], 0.1 if rounded else 2e-5, rtol=0)
    for (rig, whole), count in product(zip(comparison.rigs, results, strict=True), range(1, 15)):
        assert torch.equal(rig.step([(0, count, 2 * count)]), whole[count : 2 * count]), rig.backend.name


@conformance("embed_tokens", QUANTIZED, dtypes=HALVES)
def test_a_quantized_embedding_gives_its_dequantized_rows(target, case):
    ids = range(sum(part.shape[0] for part in case))
    target.compare(table=case, scale=2).assert_close([(0, 0, len(ids))], target.tolerance(0, 2e-3), tokens=ids)


@conformance("embed_positions")
def test_positions_are_embedded_with_their_offset(target):
    comparison = target.compare(1, lambda ops, _, table: ops.embed_positions(table, 2), [randn(70, 45)])
    comparison.assert_close([(0, 60, 68), (1, 0, 33)], target.choose(cpu=CPU_LINEAR[target.dtype], cuda=0))


@conformance(
    "norm add",
    {"77": (77, False), "77, centered": (77, True), "2100": (2100, False)},
    large={f"{width}{', centered' * centered}": (width, centered) for width in (5, 64) for centered in (False, True)},
)
def test_norm_matches_alone_and_fused_with_a_sum(target, case):
    width, centered = case
    weights = norm(width, centered, device=target.device)

    def body(ops, x, _):
        total = ops.add(ops.norm(x, weights), x)
        return ops.add(ops.norm(total, weights), total)

    count = target.choose(cpu=300, cuda=40) if width < 100 else 3
    target.compare(width, body).assert_close([(0, 0, count)], target.tolerance(1e-5))


@conformance(
    "activate",
    {f"{name}{', gated' * gated}": (name, gated) for name in get_args(Activation) for gated in (0, 1)},
    dtypes=FLOAT32,
)
def test_activations_match_also_far_from_zero(target, case):
    function, gated = case
    for scale, tolerance in [(1, 2e-6), (60, 2e-6 * 60**2), (torch.logspace(-1, 2, 74), 2e-4)]:
        table = [randn(VOCABULARY, 74) * scale]
        comparison = target.compare(body=lambda ops, x, _: ops.activate(x, function, bool(gated)), table=table)
        comparison.assert_close([(0, 0, 150)], target.tolerance(tolerance, max(tolerance, 2e-4)))


@conformance("soft_cap", dtypes=FLOAT32)
def test_soft_cap_matches(target):
    target.compare(41, lambda ops, x, _: ops.soft_cap(x, 30), scale=50).assert_close([(0, 0, 90)], 2e-5)


@conformance("scale", dtypes=FLOAT32)
def test_scale_matches(target):
    target.compare(41, lambda ops, x, _: ops.scale(x, -0.22)).assert_close([(0, 0, 90)], 1e-6)


@conformance("columns")
def test_columns_are_taken_in_runs_singly_and_repeatedly_from_several_values(target):
    def body(ops, x, _):
        singles = [*range(0, 20, 2), *range(1, 20, 2), 76, 76, 5, 4]
        return ops.columns([(x, range(30, 77)), (ops.add(x, x), singles), (x, [*range(3, 40)] * 2)])

    target.compare(77, body).assert_close([(0, 0, 90)], 0)


@conformance(
    "grouped_linear",
    {"3 of 22x45": (3, 22, 45), "4 of 64x32": (4, 64, 32)},
    large={"1 of 1x1": (1, 1, 1), "16 of 128x512": (16, 128, 512)},
)
def test_each_part_of_a_row_goes_through_its_own_matrix_and_adapter(target, case):
    groups, outputs, inputs = case
    biases = [randn(outputs, seed=seed, device=target.device) if outputs == 22 else None for seed in range(groups)]
    matrices = [(plain(outputs, inputs, seed), bias) for seed, bias in enumerate(biases)]
    comparison = target.compare(groups * inputs, lambda ops, x, own: ops.grouped_linear(x, own), matrices=matrices)
    deltas = {1: {groups - 1: [(randn(3, inputs) / inputs**0.5, randn(outputs, 3))]}}
    for count in (1, 13, target.choose(cpu=150, cuda=40)):
        comparison.assert_close([(0, 0, count)], target.tolerance(CPU_LINEAR))
    parts = [(0, 0, 3), (1, 0, 6)]
    comparison.assert_close(parts, target.tolerance(CPU_LINEAR), lambda rig: adapters(rig, deltas, target.dtype))


ROUTINGS = {
    "softmax": (8, Routing(2)),
    "softmax, not normalized": (5, Routing(3, normalize=False, scale=2.5)),
    "sigmoid, bias, groups": (12, Routing(4, "sigmoid", randn(12) / 4, groups=4, top_groups=2, scale=2.5)),
    "a scale for each expert": (6, Routing(2, expert_scales=1 + randn(6) / 4)),
    "all experts": (3, Routing(3, "sigmoid", eps=0.5)),
}
LARGE_ROUTINGS = {
    "one expert": (1, Routing(1)),
    "384 experts": (384, Routing(8, "sigmoid", randn(384) / 4 - 1, groups=8, top_groups=4)),
}


@conformance("experts", ROUTINGS, large=LARGE_ROUTINGS, dtypes=FLOAT32)
def test_routing_matches_and_of_equal_scores_the_lower_index_wins(target, case):
    arguments = experts(*case, hidden=24, width=8, device=target.device)
    table = randn(VOCABULARY, arguments.pop("width"))
    table[::3, 24:] = table[::3, 24:].round()
    table[1, 24:] = 0
    comparison = target.compare(table=[table], **arguments)
    for count in (1, target.choose(cpu=VOCABULARY, cuda=20)):
        comparison.assert_close([(0, 0, count)], 1e-4, tokens=range(count))


def in_format(code, **options):
    return lambda outputs, inputs, seed: [quantized(code, outputs, inputs, seed=seed, **options)]


def in_bands(outputs, inputs, seed):
    """Each expert has other bands than the next, which end off the grid of 32."""
    cut = 5 + 7 * seed % 40
    bands = [
        [quantized("int4", cut, inputs, shuffled=True, seed=seed), quantized("int8", outputs - cut, inputs, zero=128)],
        [*plain(cut, inputs, seed), quantized("int4", outputs - cut, inputs, shuffled=True, seed=seed)],
        plain(outputs, inputs, seed),
    ]
    return bands[seed % 3]


def in_nvfp4(outputs, inputs, seed):
    return [nvfp4(outputs // 2, inputs, factor, seed + half) for half, factor in enumerate((0.7, 1 + seed / 9))]


def in_k_quants(outputs, inputs, seed):
    return [k_quant("q4_k" if inputs > 32 else "q6_k", outputs, inputs, seed=seed)]


EXPERTS = {
    "plain": {},
    "odd sizes, biases, clamped": {"hidden": 45, "width": 27, "biased": True, "activation": ClampedSwiglu(1.702, 1.5)},
    "not gated": {"activation": "relu", "gated": False, "width": 40},
    "int8": {"matrix": in_format("int8", zero=128)},
    "int4, zeros, act-order": {"matrix": in_format("int4", shuffled=True)},
    "mxfp4, biases": {"matrix": in_format("fp4", zero=0, scales=torch.bfloat16), "biased": True},
    "nvfp4": {"matrix": in_nvfp4},
    "K-quants": {"matrix": in_k_quants},
    "fp8": {"matrix": in_format("fp8", group=128, zero=0)},
    "bands": {"matrix": in_bands, "biased": True},
}


def expert_tolerance(target, case):
    """The cpu back end may round the inputs of both matmuls: to 16 bits, or to 8 if the weights are quantized."""
    halves = (0.2, 0.2) if "matrix" in case else (8e-3, 8e-3)
    return target.tolerance(dict(zip(FLOAT32 + HALVES, (1e-4, *halves), strict=True)))


@conformance(
    "experts",
    EXPERTS,
    large={"nf4": {"matrix": in_format("nf4", group=64, zero=0)}, "wide": {"hidden": 1600, "width": 96}},
    on_cuda=lambda name, dtype: dtype in HALVES or "matrix" not in EXPERTS[name],
)
def test_experts_match_in_every_format(target, case):
    comparison = target.compare(**experts(5, Routing(2), **case, device=target.device))
    for count in target.choose(cpu=(1, 7, 200), cuda=(1, 45)):
        comparison.assert_close([(0, 0, count)], expert_tolerance(target, case))


# For each sequence, by the index of the matrix: the up projections of four experts, then their down projections.
EXPERT_DELTAS = {
    0: {
        1: [(randn(5, 64) / 8, randn(32, 5) / 3), (randn(2, 64) / 8, randn(32, 2), randn(32), randn(32), 32)],
        6: [(randn(3, 32) / 6, randn(64, 3) / 2)],
    },
    2: {
        index: [(randn(4, inputs, seed=index) / 8, randn(64, 4, seed=index) / 3)]
        for index, inputs in enumerate([64] * 4 + [32] * 4)
    },
}


@conformance("experts adapter", {name: EXPERTS[name] for name in ("plain", "mxfp4, biases")})
def test_each_row_gets_its_own_adapter_in_each_expert(target, case):
    comparison = target.compare(**experts(4, Routing(2), **case, device=target.device))
    parts = [(0, 0, 19), (1, 0, 2), (2, 0, 9)]
    comparison.assert_close(
        parts, expert_tolerance(target, case), lambda rig: adapters(rig, EXPERT_DELTAS, target.dtype)
    )


@conformance(
    "experts",
    {name: EXPERTS[name] for name in ("plain", "int8")},
    large={name: EXPERTS[name] for name in ("nvfp4", "bands")},
    on_cuda=lambda _, dtype: dtype in HALVES,
)
def test_experts_give_a_row_the_same_bits_in_any_chunk_batch_and_thread_count(target, case):
    arguments = experts(4, Routing(3), **case, device=target.device)
    chunks = target.choose(cpu=random_chunks(300), cuda=[(0, 1, 2), (1, 20, 9)])
    for backends in zip(*(target.backends(threads, deterministic=True) for threads in (1, 3)), strict=True):
        alone, crowded = (Rig(backend, **arguments) for backend in backends)
        own, both = (adapters(rig, EXPERT_DELTAS, target.dtype) for rig in (alone, crowded))
        expected = alone.step([(0, 0, chunks[-1][1])], own)
        for index, (start, end, company) in enumerate(chunks):
            found = crowded.step([(1 + index % 2, 0, company), (0, start, end)], both)
            assert torch.equal(found[company:], expected[start:end]), f"{alone.backend.name}: tokens {start} to {end}"


@conformance("experts", dtypes=[torch.float16])
def test_a_row_whose_router_logits_are_not_finite_fails_alone(target):
    arguments = experts(6, Routing(2), device=target.device)
    table = randn(4, arguments.pop("width"))
    table[0], table[1, -1], table[2, -3] = torch.nan, torch.nan, torch.inf
    for backend in target.backends():
        found = Rig(backend, table=[table], **arguments).step([(0, 0, 4)], tokens=range(4))
        assert found.isfinite().all(1).tolist() == [False] * 3 + [True], backend.name


@conformance("collective", dtypes=FLOAT32)
def test_a_collective_sees_each_steps_tokens(target):
    weights = norm(90, device=target.device)

    def body(ops, x, weight):
        doubled = ops.collective(ops.linear(x, weight), 90, lambda x, out: out.copy_(torch.cat([x, x.cumsum(0)], 1)))
        return ops.norm(doubled, weights)

    comparison = target.compare(41, body, [randn(45, 41)])
    for count in (9, 1, 30):
        comparison.assert_close([(0, 0, count)], 1e-4)


# Prompts; a chunk beside a decoded token; decoding alone. The long ones pass two of the cpu back end's blocks of keys.
SHORT_STEPS = [[(0, 0, 1), (1, 0, 63)], [(1, 63, 64), (0, 1, 135)], [(0, 135, 136), (1, 64, 65)]]
LONG_STEPS = [
    [(0, 0, 1), (1, 0, 255), (2, 0, 33)],
    [(1, 255, 256), (0, 1, 600), (2, 33, 34)],
    [(0, 600, 601), (1, 256, 257)],
]
SMALL_ATTENTIONS = {
    "grouped": {"heads": 6, "kv_heads": 2, "size": 32, "rotary": 32},
    "phi-2's size, partial rope": {"heads": 1, "kv_heads": 1, "size": 80, "rotary": 32},
    "one key head, no rope, window": {"heads": 7, "kv_heads": 1, "size": 22, "window": 37},
    "cap and norms": {"heads": 2, "kv_heads": 1, "size": 40, "rotary": 40, "window": 100, "cap": 2.0, "normed": True},
    "latent": {"heads": 4, "kv_heads": 1, "size": 40, "rotary": 8, "latent": 32},
    "latent, odd sizes": {"heads": 3, "kv_heads": 1, "size": 27, "rotary": 6, "latent": 21},
    "sinks, window": {"heads": 4, "kv_heads": 2, "size": 16, "rotary": 16, "window": 37, "sinks": True},
    "scaled queries": {"heads": 2, "kv_heads": 1, "size": 16, "rotary": 16, "scaling": QueryScaling(0.1, 20)},
}
DEEPSEEK = {"heads": 128, "kv_heads": 1, "size": 576, "rotary": 64, "latent": 512}


@conformance(
    "attention",
    {name: (shape, SHORT_STEPS) for name, shape in SMALL_ATTENTIONS.items()},
    large={f"long, {name}": (shape, LONG_STEPS) for name, shape in ATTENTIONS.items()}
    | {"DeepSeek's sizes": (DEEPSEEK, [[(0, 0, 33), (1, 0, 2)], [(0, 33, 34), (1, 2, 3)]])},
    on_cuda=lambda name, dtype: dtype == torch.float32 or name == "cap and norms",
)
def test_attention_matches_for_chunks_and_decoding_in_one_step(target, case):
    shape, steps = case
    comparison = target.compare(**attention(**shape, device=target.device))
    for parts in steps:
        comparison.assert_close(parts, target.tolerance(CPU_ATTENTION))


@conformance(
    "attention shared_attention",
    {"short": SHORT_STEPS},
    large={"long": LONG_STEPS},
    on_cuda=lambda _, dtype: dtype == torch.float32,
)
def test_layers_of_different_heads_share_a_pool_and_later_layers_read_their_keys(target, case):
    comparison = target.compare(**mixed_heads(target.device))
    image = {1: {"multimodal": MultimodalInputs(bidirectional=[range(4, 54)], beyond_windows=True)}}
    for index, parts in enumerate(case):
        count = sum(end - start for _, start, end in parts)
        wanted = sorted({0, 9 % count, 10 % count, count // 2, count - 1})
        comparison.assert_close(
            parts, target.tolerance(CPU_ATTENTION), lambda _, index=index: None if index else image, wanted=wanted
        )


@conformance("attention shared_attention", on_cuda=lambda _, dtype: dtype in HALVES)
def test_a_page_that_held_heads_of_another_shape_gives_the_same_bits(target):
    for pair in zip(target.backends(), target.backends(), strict=True):
        fresh, used = (Rig(backend, **mixed_heads(target.device)) for backend in pair)
        batch = make_batch([(0, 0, 64)], wanted=[])
        used.forward(replace(batch, rows=[row._replace(tables=row.tables[::-1]) for row in batch.rows]))
        assert torch.equal(used.step([(0, 0, 3)]), fresh.step([(0, 0, 3)])), used.backend.name


@conformance("norm", dtypes=FLOAT32)
def test_a_wider_row_is_normalized_in_groups(target):
    weights = norm(22, device=target.device)
    target.compare(66, lambda ops, x, _: ops.norm(x, weights)).assert_close([(0, 0, 5)], 1e-4)


@conformance("cos_sin", dtypes=FLOAT32)
def test_cos_sin_matches_for_each_rows_own_frequencies(target):
    def frequencies(length):
        return torch.logspace(0, -3, 11).numpy() / (1 + length)

    comparison = target.compare(1, lambda ops, *_: ops.cos_sin(frequencies, 1.1))
    comparison.assert_close([(0, 690, 700), (1, 0, 40)], 1e-6, lambda _: {1: {"rope_length": 2}})


@conformance("attention", {"keys and values": (24, CacheShape(1, 1, 8)), "latent": (24, CacheShape(1, 1, 12, 8))})
def test_what_an_overflowing_request_left_in_a_page_harms_no_later_one(target, case):
    width, cache = case
    table = [torch.tensor([[1.0], [torch.inf], [torch.nan]]).expand(3, width)]
    settings = AttentionSettings(1, 1, None, None, None, None, 0, 0)
    for backend in target.backends():
        rig = Rig(backend, body=lambda ops, x, _: ops.attention(x, None, settings), table=table, cache=cache)
        rig.step([(0, 0, 3)], tokens=[0, 1, 2])
        assert rig.step([(0, 0, 1)], tokens=[0])[0].tolist() == pytest.approx([1.0] * 8, abs=1e-6), backend.name


@conformance("page_bytes")
def test_a_page_is_as_large_as_the_references_but_for_scales(target):
    shape = CacheShape(slots=3, kv_heads=2, head_size=64)
    expected = ReferenceBackend(target.dtype, target.device).page_bytes(shape)
    for backend in target.backends():
        int16_levels = ["avx2", "avx512-vnni", *["avx512-bf16"] * (target.dtype == torch.float16)]
        scales = backend.cpu_level in int16_levels and target.dtype != torch.float32  # a float32 for each 64 values
        assert backend.page_bytes(shape) == expected + scales * expected // 32, backend.name


@conformance("page_bytes")
def test_a_page_holds_a_latent_once(target):
    shape = CacheShape(slots=3, kv_heads=1, head_size=576, latent_size=512)
    expected = ReferenceBackend(target.dtype, target.device).page_bytes(shape)
    for backend in target.backends():
        assert expected <= backend.page_bytes(shape) < 1.01 * expected, backend.name


@conformance("embed_images image_kv cross_attention add_gated", {"100 keys": (1, 100)}, large={"300 keys": (2, 300)})
def test_attention_to_and_within_images_matches(target, case):
    arguments, parts, multimodal_inputs = images(*case, device=target.device)
    target.compare(**arguments).assert_close(parts, target.tolerance(CPU_ATTENTION), multimodal_inputs)


def random_chunks(length):
    """The start and end of each, and the tokens of another sequence that share its step."""
    generator, start, chunks = random.Random(0), 0, []
    while start < length:
        end = min(length, start + generator.choice([1, 1, 2, 7, 31, 90]))
        chunks.append((start, end, generator.randrange(1, 14)))
        start = end
    return chunks


SMALL_WINDOW = {"heads": 2, "kv_heads": 1, "size": 16, "rotary": 16, "window": 70}
FEW_CHUNKS = [(0, 61, 1), (61, 62, 1), (62, 139, 1), (139, 140, 1)]


@conformance(
    "norm linear attention",
    {"dense": (SMALL_WINDOW, None, FEW_CHUNKS), "int4": (SMALL_WINDOW, quantized("int4", 64, 64, zero=8), FEW_CHUNKS)},
    large={
        name: (ATTENTIONS[name], None, random_chunks(560))
        for name in ("grouped", "cap and norms", "window", "sinks, scaled")
    }
    | {"latent": ({"heads": 32, "kv_heads": 1, "size": 12, "rotary": 4, "latent": 8}, None, random_chunks(560))},
    on_cuda=lambda _, dtype: dtype in HALVES,
)
def test_a_row_has_the_same_bits_in_any_chunk_batch_and_thread_count(target, case):
    shape, weight, chunks = case
    arguments = attention(**shape, device=target.device)
    width, attend, first = arguments["width"], arguments["body"], norm(arguments["width"], device=target.device)
    arguments["body"] = lambda ops, x, weight: attend(ops, ops.linear(ops.norm(x, first), weight), None)
    arguments["weight"] = [weight or randn(width, width) / width**0.5]
    for backends in zip(*(target.backends(threads, deterministic=True) for threads in (1, 3)), strict=True):
        alone, crowded = (Rig(backend, **arguments) for backend in backends)
        expected, other = alone.step([(0, 0, chunks[-1][1])]), 0
        adapted = adapters(crowded, {1: [(randn(3, width), randn(width, 3))]}, target.dtype)
        for index, (start, end, company) in enumerate(chunks):
            found = crowded.step([(1, other, other + company), (0, start, end)], adapted if index % 2 else None)
            assert torch.equal(found[company:], expected[start:end]), f"{alone.backend.name}: tokens {start} to {end}"
            other += company


# The arguments of each sequence's deltas: two of low rank, one that replaces outputs, and a bias alone.
WIDE_INPUT_DELTAS = {
    0: [(randn(5, 300) / 17, randn(70, 5)), (randn(300, 21).T / 17, randn(60, 21) / 4, randn(60), randn(60), 101)],
    2: [(randn(130, 300) / 17, None, torch.zeros(130), None, 50)],
    3: [(torch.zeros(0, 300), torch.zeros(9, 0), None, randn(9))],
}
WIDE_OUTPUT_DELTAS = {
    0: [(randn(5, 45), randn(70, 5) / 9), (randn(16, 45), randn(33, 16) / 9, randn(33), randn(33), 101)],
    2: [(randn(1200, 45) / 7, None, torch.zeros(1200), None, 50)],
    3: [(torch.zeros(0, 45), torch.zeros(9, 0), None, randn(9))],
}


@conformance(
    "adapter",
    {"wide input": (randn(200, 300) / 17, WIDE_INPUT_DELTAS)},
    large={
        "wide output": (randn(1300, 45) / 7, WIDE_OUTPUT_DELTAS),
        "wide output, quantized": (quantized("nf4", 1300, 45, zero=0), WIDE_OUTPUT_DELTAS),
    },
)
def test_each_row_gets_its_own_adapter(target, case):
    base, deltas = case
    comparison = target.compare(base.shape[1], linear, [base])
    parts = [(0, 0, target.choose(cpu=39, cuda=19)), (1, 0, 2), (2, 0, 5), (3, 0, 1)]

    def extras(rig):
        return adapters(rig, deltas, target.dtype)

    results = comparison.assert_close(parts, target.tolerance(CPU_LINEAR | {torch.float32: 2e-4}), extras)
    if target.kind == "cpu":
        for rig, found in zip(comparison.rigs, results, strict=True):
            assert torch.equal(rig.step([(0, 2, 3)], extras(rig)), found[2:3]), rig.backend.name


@conformance("adapter logit_tokens", dtypes=FLOAT32)
def test_an_adapter_may_replace_embeddings_and_norms_also_among_the_logit_tokens(target):
    device = target.device
    early, late = norm(150, True, device=device), norm(150, seed=3, device=device)
    norms = {early: norm(150, True, 7, device), late: norm(150, seed=9, device=device)}
    delta = Delta(randn(2, 150, device=device), randn(9, 2, device=device))

    def extras(rig):
        weights = {
            0: AdapterWeights(embeddings={rig.table: randn(VOCABULARY, 150, seed=5, device=device)}),
            2: AdapterWeights({rig.weight: [delta]}, norms=norms),
        }
        return {sequence: {"adapter": rig.backend.adapter(own)} for sequence, own in weights.items()}

    def head(ops, x, weight):
        return ops.linear(ops.norm(x, late), weight)

    comparison = target.compare(150, lambda ops, x, _: ops.norm(x, early), [randn(9, 150)], scale=2, head=head)
    for wanted in ([3, 18, 20, 21, 22], []):
        comparison.assert_close([(0, 0, 19), (1, 0, 2), (2, 0, 5)], 1e-4, extras, wanted=wanted)


def uploaded(backend, logits):
    """A copy with the padding that the cpu back end's own logits have."""
    width = logits.shape[1]
    return backend.upload(torch.nn.functional.pad(logits, (0, padded(width) - width), value=99.0))[:, :width]


@conformance("upload sample", dtypes=[torch.float16])
def test_sampling_matches_for_every_filter_in_one_batch(target):
    settings = [(0, 0, 0, 0), (1, 0, 0, 0), (0.7, 20, 0, 0), (1.3, 0, 0.8, 0), (1, 0, 0, 0.6), (2, 200, 0.9, 0.7)]
    settings += [(1, 9000, 1e-9, 0), (1.2e-38, 0, 0.5, 0), (3e38, 0, 0, 0)]
    points = [0, 0.3, 0, 1 - 2**-53, 0.77, 0.5, 0.9, 0.2, 0.5]
    draws = [Draw(*one, point) for one, point in zip(settings, points, strict=True)]
    logits = (3 * randn(len(draws), 4200))[:, :4107]
    logits[0, [500, 4100]], logits[1, ::2] = 20, -torch.inf
    expected = logits.to(target.device, copy=True)
    tokens, logprobs = ReferenceBackend(torch.float32, target.device).sample(expected, draws)
    for backend in target.backends():
        found = uploaded(backend, logits)
        assert backend.sample(found, draws) == (tokens, pytest.approx(logprobs, abs=1e-4)), backend.name
        torch.testing.assert_close(found.log_softmax(-1), expected.log_softmax(-1), atol=1e-4, rtol=0)


@conformance("sample", {"greedy": Draw(0, 0, 0, 0, 0), "top-k": Draw(1, 5, 0, 0, 0.5)}, dtypes=[torch.float16])
def test_a_row_of_logits_that_is_not_finite_fails_alone(target, case):
    logits = randn(5, 100)
    logits[0], logits[1, 7], logits[2, 7], logits[3] = torch.nan, torch.nan, torch.inf, -torch.inf
    for backend in target.backends():
        tokens, logprobs = backend.sample(uploaded(backend, logits), [case] * 5)
        assert torch.tensor(logprobs).isfinite().tolist() == [False] * 4 + [True], backend.name
        assert all(0 <= token < 100 for token in tokens)


@conformance("batch_sampler", dtypes=[torch.float16])
def test_only_the_cuda_back_end_keeps_its_sampled_tokens_on_the_device(target):
    """`cuda/test_run_ahead.py` compares its sampling with the host's."""
    for backend in target.backends():
        sampler = Rig(backend, 9).backend.batch_sampler(LIMITS)
        assert (sampler and sampler.fill_in([5, -1]).tolist()) == target.choose(cpu=None, cuda=[5, 0])


BIDIRECTIONAL = {
    "plain": {"heads": 2, "kv_heads": 2, "head_size": 32},
    "window, rope, norms": {"heads": 2, "kv_heads": 1, "head_size": 21, "window": 20},
}


@conformance(
    "bidirectional_attention", BIDIRECTIONAL, large={"72": {"heads": 3, "kv_heads": 3, "head_size": 72, "window": 111}}
)
def test_bidirectional_attention_matches_and_a_sequence_has_the_same_bits_alone(target, case):
    size, windowed = case["head_size"], "window" in case
    own = norm(size, device=target.device) if windowed else None
    settings = BidirectionalSettings(**case, scale=2 / size**0.5, query_norm=own, key_norm=own)
    frequencies = np.geomspace(1, 0.01, 10, dtype=np.float32)

    def body(ops, qkv, _):
        return ops.bidirectional_attention(qkv, ops.cos_sin(lambda _: frequencies, 1) if windowed else None, settings)

    comparison = target.compare((case["heads"] + 2 * case["kv_heads"]) * size, body)
    length = target.choose(cpu=333, cuda=70)
    parts = [(0, 0, 17), (1, 0, 1), (2, 0, 40), (3, 0, length)]
    results = comparison.assert_close(parts, target.tolerance(CPU_ATTENTION))
    for rig, crowded in zip(comparison.rigs, results, strict=True):
        assert torch.equal(rig.step(parts[3:]), crowded[-length:]), rig.backend.name


@pytest.mark.parametrize("window", [None, 0, 50])
def test_eager_attention_matches_on_heads_in_any_layout(window):
    q, k, v = randn(300, 3, 4, 80)[:, 1], randn(2, 300, 80, seed=1).transpose(0, 1), randn(300, 2, 80, seed=2)
    expected = ReferenceBackend(torch.float32, q.device).attend(q, k, v, [280, 20], 0.2, window)
    found = CpuBackend(torch.float32, None, 2).attend(q, k, v, [280, 20], 0.2, window)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=2e-5)


def matches_from_every_state(target, case):
    comparison = target.compare(**recurrent(**case, device=target.device))
    for parts, extras in state_steps(target.choose(cpu=150, cuda=9)):
        comparison.assert_close(parts, 2e-4, lambda _, extras=extras: extras)


@conformance("causal_conv", {"3 taps": CONV}, large={"1 tap": CONV | {"channels": 5, "taps": 1}}, dtypes=FLOAT32)
def test_a_convolution_matches_for_prompts_drafts_and_checkpoints(target, case):
    matches_from_every_state(target, case)


@conformance("gated_delta", {"odd sizes": DELTA}, large={"real sizes": DELTA | REAL_SIZES}, dtypes=FLOAT32)
def test_the_gated_delta_rule_matches_for_prompts_drafts_and_checkpoints(target, case):
    matches_from_every_state(target, case)


@conformance("selective_scan", {"odd sizes": SCAN}, large={"real sizes": SCAN | REAL_SIZES}, dtypes=FLOAT32)
def test_the_selective_scan_matches_for_prompts_drafts_and_checkpoints(target, case):
    matches_from_every_state(target, case)


@conformance("causal_conv", {"delta": DELTA, "scan": SCAN}, dtypes=[torch.float16])
def test_a_state_has_the_same_bits_in_any_chunk_batch_and_thread_count(target, case):
    arguments = recurrent(**case, device=target.device)
    chunks = target.choose(cpu=random_chunks(300), cuda=[(0, 2, 1), (2, 3, 2), (3, 7, 1)])
    for backends in zip(*(target.backends(threads, deterministic=True) for threads in (1, 3)), strict=True):
        alone, crowded = (Rig(backend, **arguments) for backend in backends)
        expected = alone.step(*states((0, chunks[-1][1], None, {})))
        for start, end, company in chunks:
            found = crowded.step(*states((start, end, 0 if start else None, {end: 0}), (0, company, None, {1: 1})))
            assert torch.equal(found[:-company], expected[start:end]), f"{alone.backend.name}: tokens {start} to {end}"


@conformance("gated_norm", {"each head": (14, False), "gate first": (42, True)}, dtypes=FLOAT32)
def test_a_gated_norm_matches_with_and_without_an_adapter(target, case):
    weights, gate_first = case
    own, adapted = (norm(weights, seed=seed, device=target.device) for seed in (1, 5))

    def body(ops, x, weight):
        return ops.gated_norm(ops.linear(x, weight), x, GatedNormSettings(own, 14, 5, gate_first))

    def extras(rig):
        return {1: {"adapter": rig.backend.adapter(AdapterWeights(norms={own: adapted}))}}

    target.compare(50, body, [randn(42, 50)]).assert_close([(0, 0, 60), (1, 0, 3)], 1e-4, extras)


@conformance("state_bytes", dtypes=[torch.float16])
def test_a_state_slot_holds_float32_whatever_the_dtype(target):
    shape = StateShape(layers=3, channels=192, taps=4, heads=2, key_size=32, value_size=64)
    assert {backend.state_bytes(shape) for backend in target.backends()} == {3 * (3 * 192 + 2 * 32 * 64) * 4}
