"""What only the cpu back end has, at every vector level of this machine. `test_conformance.py` has the rest."""

import random
from array import array
from dataclasses import replace
from itertools import accumulate, islice

import pytest
import torch
from cases import ATTENTIONS, VOCABULARY, attention, quantized, randn
from rig import PAGES, Comparison, Rig, linear

from shardline.backends.batch import PAGE_TOKENS, Batch, Row
from shardline.backends.cpu.abi import available_levels
from shardline.backends.cpu.backend import CpuBackend
from shardline.backends.cpu.bindings import ActivateAndPack, FoldAttention, WeightType
from shardline.backends.cpu.spans import SpanRule, prefix_groups
from shardline.backends.interface import AttentionSettings, CacheShape

pytestmark = pytest.mark.usefixtures("one_torch_thread")
levels = pytest.mark.parametrize("level", available_levels())


@pytest.mark.parametrize("level", sorted({"avx512", "neon"} & set(available_levels())))
@pytest.mark.parametrize("inputs", [32, 1632])
def test_packed_bfloat16_loses_no_bit(level, inputs):
    weight = (randn(160, inputs) / 9).bfloat16()
    weight[3, 5], weight[31, -1], weight[32, 0], weight[64, 7], weight[70] = 3e4, -1e-30, 1e-20, -0.0, 0
    wild = (randn(32, inputs) * 2 ** (20 * randn(32, inputs, seed=1)).clamp(max=9)).bfloat16()  # too many exponents
    packed, plain = (
        Rig(CpuBackend(torch.bfloat16, level, 2), inputs, linear, parts)
        for parts in ([*weight.split(45), wild], [wild, weight])
    )
    types = [[part.weight.weight_type for part in rig.weight.partitions] for rig in (packed, plain)]
    assert types == [[WeightType.PACKED_BF16, WeightType.DENSE], [WeightType.DENSE]]
    for count in [*range(1, 15), 130]:
        assert torch.equal(packed.step([(0, 0, count)]), plain.step([(0, 0, count)]).roll(-32, 1))
    table = Rig(packed.backend, 1, lambda ops, _, table: ops.embed_tokens(table, 2), [weight[:140]])
    rows = table.step([(0, 0, 140)], tokens=range(140))
    assert torch.equal(rows, 2 * weight[:140].float())


@levels
@pytest.mark.parametrize("code", ["int4", "int8"])
def test_the_largest_codes_and_activations_do_not_overflow_and_nan_is_not_lost(level, code):
    weight = quantized(code, 2, 64, zero=0, scales=torch.float32)
    weight.codes[0], weight.codes[1] = 15 if code == "int4" else 255, 0
    rows = torch.tensor([[1.0], [-1.0], [0.0], [1.0]]).repeat(1, 64)
    rows[3, 40] = torch.nan
    rig = Rig(CpuBackend(torch.float16, level, 1), body=linear, weight=[weight], table=[rows])
    found = rig.step([(0, 0, 4)], tokens=range(4))
    torch.testing.assert_close(found, rows @ weight.dequantize().T, equal_nan=True, atol=1e-4, rtol=1e-5)


@levels
@pytest.mark.parametrize("group", [16, 32])
def test_every_fp4_value_is_exact_beside_the_largest_activations(level, group):
    weight = replace(quantized("fp4", 16, 64, group, zero=0), factor=0.75)
    weight.codes[:] = torch.arange(16)[:, None]
    rows = torch.tensor([[127.0], [-127.0]]).repeat(1, 64)  # which 8 bits hold as they are
    rig = Rig(CpuBackend(torch.bfloat16, level, 1), body=linear, weight=[weight], table=[rows])
    found = rig.step([(0, 0, 2)], tokens=range(2))
    torch.testing.assert_close(found, rows @ weight.dequantize().T, atol=1e-4, rtol=1e-6)


@levels
def test_parts_that_do_not_fit_are_refused_before_a_kernel_reads_them(level):
    backend, part = CpuBackend(torch.float16, level, 1), quantized("int8", 4, 64)
    for parts in ([replace(part, group=64)], [replace(part, zeros=part.zeros.int())], [part, part], [randn(3, 64)]):
        with pytest.raises(ValueError, match="not fi"):
            backend.pack(parts, (4, 64), None)


@levels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["grouped", "one key head, no rope", "cap and norms"])
def test_rows_that_share_a_prefix_attend_together_with_the_same_bits_as_alone(level, dtype, name):
    rig, generator = Rig(CpuBackend(dtype, level, 1), **attention(**ATTENTIONS[name])), random.Random(0)
    prefix, unused = generator.choices(range(VOCABULARY), k=600), iter(range(20, PAGES))

    def run(*rows):
        """Each is its pages, its first position and its tokens."""
        firsts = accumulate((len(tokens) for _, _, tokens in rows), initial=0)
        placed = [
            Row(first, len(new), at, [array("I", pages)]) for first, (pages, at, new) in zip(firsts, rows, strict=False)
        ]
        tokens = [token for _, _, new in rows for token in new]
        positions = [at + offset for _, at, new in rows for offset in range(len(new))]
        return rig.forward(Batch(placed, tokens, positions, range(len(tokens)))).clone()

    run((range(19), 0, prefix))
    rows = []
    for shared, length, size in [(18, 590, 1), (18, 577, 3), (9, 560, 1), (16, 512, 1), (3, 300, 1), (17, 600, 40)]:
        pages = [*range(shared), *islice(unused, 20 - shared)]
        if own := generator.choices(range(VOCABULARY), k=length - shared * PAGE_TOKENS):
            run((pages, shared * PAGE_TOKENS, own))
        rows.append((pages, length, generator.choices(range(VOCABULARY), k=size)))
    alone = torch.cat([run(row) for row in rows])
    batch = Batch([Row(0, 1, at, [pages]) for pages, at, _ in rows], [], [], [])
    assert [len(group) for group in prefix_groups(batch, SpanRule(1, 1, False, False))] == [5, 1]
    assert torch.equal(run(*rows), alone)


@levels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["odd sizes, partial rope", "cap and norms", "latent", "sinks, scaled"])
def test_keys_that_are_split_over_threads_give_the_same_bits_as_in_one_task(level, dtype, name):
    whole, split = (Rig(CpuBackend(dtype, level, threads), **attention(**ATTENTIONS[name])) for threads in (1, 9))

    def folds(rig):
        (program,) = rig.forward.segments
        return program.tasks()[[type(op) for op in program.operations].index(FoldAttention)]

    for rig in (whole, split):
        rig.step([(0, 0, 510), (1, 0, 9)])
    # Tokens on both sides of a block's edge; a lone token; a long sequence beside a short one.
    for parts in ([(0, 510, 513)], [(0, 513, 514)], [(1, 9, 11), (0, 514, 515)]):
        assert torch.equal(split.step(parts), whole.step(parts))
        assert (folds(whole), folds(split)) == (0, len(parts) * ATTENTIONS[name]["heads"])


@levels
@pytest.mark.parametrize("code", [None, "int4"])
def test_a_wide_activation_that_is_cut_into_tasks_gives_the_same_bits_as_in_one(level, code):
    def body(ops, x, weight):
        return ops.linear(ops.activate(ops.collective(x, 8400, lambda x, out: out.copy_(x)), "silu", True), weight)

    weight = quantized(code, 5, 4200) if code else randn(5, 4200) / 65
    backends = [CpuBackend(torch.float16, level, threads) for threads in (1, 9)]
    comparison = Comparison(backends, body=body, weight=[weight], table=[randn(3, 8400)])
    for count in (1, 3):
        assert torch.equal(*comparison.assert_close([(0, 0, count)], 0.1 if code else 1e-3, tokens=range(count)))
        programs = [rig.forward.segments[-1] for rig in comparison.rigs]
        assert [(type(program.operations[0]), program.tasks()[0]) for program in programs] == [
            (ActivateAndPack, count),
            (ActivateAndPack, 3 * count),
        ]


def attend(settings):
    return lambda ops, qkv, _: ops.attention(qkv, None, settings)


@levels
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_attention_does_not_overflow_where_all_keys_and_values_line_up(level, dtype, scale):
    row, body = torch.full((1, 3 * 128), scale).to(dtype), attend(AttentionSettings(1, 1, *[None] * 4, 0, 0))
    rig = Rig(CpuBackend(dtype, level, 1), body=body, table=[row], cache=CacheShape(1, 1, 128))
    found = rig.step([(0, 0, 300)], tokens=[0] * 300)
    torch.testing.assert_close(found, row[:, :128].float().expand(300, 128), atol=0, rtol=1e-3)


@pytest.mark.parametrize("level", sorted({"avx2", "avx512-vnni"} & set(available_levels())))
@pytest.mark.parametrize("outlier", [1, 50])
def test_an_int16_cache_is_closer_than_one_of_bfloat16(level, outlier):
    case = attention(**ATTENTIONS["grouped"])
    body, weight = case["body"], randn(case["width"], case["width"]) / case["width"] ** 0.5
    weight[9 * 64 + 5 :: 64] *= outlier  # one channel of each key and value
    inputs = randn(600, case["width"], seed=1) @ weight.T
    # Through a collective, because a table would round them to bfloat16.
    case["body"] = lambda ops, x, _: body(ops, ops.collective(x, len(weight), lambda _, out: out.copy_(inputs)), None)
    comparison = Comparison([CpuBackend(torch.bfloat16, own, 2) for own in (level, "portable")], **case)
    expected = comparison.reference.step([(0, 0, 600)])
    int16, bfloat16 = ((rig.step([(0, 0, 600)]) - expected).norm() for rig in comparison.rigs)
    assert int16 < bfloat16 / 4


@levels
def test_attention_for_the_logit_tokens_alone_gives_them_the_same_bits(level):
    def logits(logits_only):
        body = attend(AttentionSettings(6, 0.3, *[None] * 4, 0, 0, logits_only))
        rig = Rig(CpuBackend(torch.bfloat16, level, 2), 64, body, cache=CacheShape(1, 1, 8))
        return rig.step([(0, 0, 97)], wanted=[15, 32, 96])

    assert torch.equal(logits(True), logits(False))
