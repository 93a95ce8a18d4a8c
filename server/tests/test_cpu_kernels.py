"""The cpu back end against the reference, at every vector level that this machine has."""

import random
from array import array
from dataclasses import replace
from itertools import accumulate, islice

import pytest
import torch
from cases import attention, images, norm, randn

from shardline.backends.batch import PAGE_TOKENS, Batch, Limits, Row
from shardline.backends.cpu.abi import available_levels
from shardline.backends.cpu.backend import CpuBackend
from shardline.backends.cpu.bindings import WeightType
from shardline.backends.cpu.spans import prefix_groups
from shardline.backends.interface import AdapterWeights, AttentionSettings, CacheShape, Delta
from shardline.backends.reference import ReferenceBackend
from shardline.quantization.matrix import Quantized

pytestmark = pytest.mark.parametrize("level", available_levels())
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)

VOCABULARY, PAGES, LENGTH = 97, 96, 704
LIMITS = Limits(tokens=LENGTH, rows=LENGTH, length=LENGTH)


class Rig:
    """Feeds rows of a random table, `width` wide, to `body(ops, x, weight)`."""

    def __init__(self, backend, width, body, weight=None, bias=None, cache=CacheShape(1, 1, 1), stored=None):  # noqa: B008
        stored = stored or backend.dtype
        table = backend.pack([randn(VOCABULARY, width).to(stored)], (VOCABULARY, width), None)
        if weight is not None:
            parts = weight if isinstance(weight, list) else weight.split(45)
            parts = [part if isinstance(part, Quantized) else part.to(stored) for part in parts]
            if isinstance(backend, ReferenceBackend):
                parts = [part.dequantize() if isinstance(part, Quantized) else part for part in parts]
            weight = backend.pack(parts, (sum(part.shape[0] for part in parts), parts[0].shape[1]), bias)
        self.forward = backend.compile(
            lambda ops: ops.logit_tokens(body(ops, ops.embed_tokens(table, 1), weight)), cache, PAGES, LIMITS
        )
        self.backend, self.weight = backend, weight

    def step(self, parts, extras=None):
        """`parts` are (sequence number, start, end). A sequence's tokens and scattered pages follow from its number."""
        rows, tokens, positions = [], [], []
        for number, start, end in parts:
            pages = random.Random(0).sample(range(PAGES), PAGES)[number::4][: -(-end // PAGE_TOKENS)]
            rows.append(Row(len(tokens), end - start, start, [array("I", pages)], **(extras or {}).get(number, {})))
            tokens += random.Random(number).choices(range(VOCABULARY), k=end)[start:]
            positions += range(start, end)
        return self.forward(Batch(rows, tokens, positions, range(len(tokens)))).clone()


def rigs(level, dtype, *args, **kwargs):
    """The kernels, and the reference in float32 on the same rounded weights."""
    reference = ReferenceBackend(torch.float32, torch.device("cpu"))
    return Rig(CpuBackend(dtype, level, 2), *args, **kwargs), Rig(reference, *args, stored=dtype, **kwargs)


def assert_same(pair, parts, tolerance):
    found, expected = (rig.step(parts) for rig in pair)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


@dtypes
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (70, 33), (131, 64), (50, 3001)])
def test_linear_matches_at_every_tile_height(level, dtype, outputs, inputs):
    weight, bias = randn(outputs, inputs) / inputs**0.5, randn(outputs) if outputs % 2 else None
    pair = rigs(level, dtype, inputs, product, weight, bias)
    for count in [*range(1, 27), 200]:
        assert_same(pair, [(0, 0, count)], 1e-4)


@pytest.mark.parametrize("inputs", [32, 1632])
def test_bfloat16_weights_lose_no_bit_to_their_narrower_packing(level, inputs):
    weight = (randn(160, inputs) / 9).bfloat16()
    weight[3, 5], weight[31, -1], weight[32, 0], weight[64, 7], weight[70] = 3e4, -1e-30, 1e-20, -0.0, 0
    wild = (randn(32, inputs) * 2 ** (20 * randn(32, inputs, seed=1)).clamp(max=9)).bfloat16()  # too many exponents
    squeezed, plain = (
        Rig(CpuBackend(torch.bfloat16, level, 2), inputs, product, parts)
        for parts in ([*weight.split(45), wild], [wild, weight])
    )
    codes = [
        [WeightType(part.weight.weight_type).name.lower() for part in rig.weight.partitions]
        for rig in (squeezed, plain)
    ]
    assert codes == [["dense"] if level == "portable" else ["packed_bf16", "dense"], ["dense"]]
    for count in [*range(1, 15), 130]:
        assert torch.equal(squeezed.step([(0, 0, count)]), plain.step([(0, 0, count)]).roll(-32, 1))
    assert torch.equal(looked_up(squeezed.backend, weight[:140]), 2 * weight[:140].float())


def looked_up(backend, part):
    table, ids = backend.pack([part], part.shape, None), range(part.shape[0])
    forward = backend.compile(lambda ops: ops.embed_tokens(table, 2), CacheShape(1, 1, 1), 1, LIMITS)
    return forward(Batch([Row(0, len(ids), 0, [array("I", [0])])], ids, ids, [])).clone()


def quantized(code, outputs, inputs, group=32, zero=None, scales=torch.float16, shuffled=False, seed=0):
    """Random codes, whose products with normal values are about normal. Without a `zero`, each group has its own."""
    generator, top = torch.Generator().manual_seed(seed), 16 if code.endswith("4") else 256
    order = None
    if shuffled:
        order = torch.randperm(inputs + 19, generator=generator).int().sub(19).clamp(min=-1)
    columns = inputs if order is None else len(order)
    codes = torch.randint(top, (outputs, columns), generator=generator, dtype=torch.uint8)
    if code == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
    groups = (outputs, -(-columns // group))
    zeros = torch.randint(top, groups, generator=generator, dtype=torch.uint8) if zero is None else zero
    spread = {"int4": 6, "int8": 100, "nf4": 0.5, "fp8": 100}[code] * inputs**0.5
    return Quantized(code, codes, (randn(*groups, seed=seed) / spread).to(scales), zeros, group, inputs, order)


FORMS = {
    "int8": [quantized("int8", 70, 150, zero=128)],
    "int4": [quantized("int4", 70, 150, zero=8, scales=torch.bfloat16)],
    "int8, zeros": [quantized("int8", 33, 150, group=160, scales=torch.float32)],
    "int4, long groups": [quantized("int4", 33, 150, group=128)],
    "int4, zeros, act-order": [quantized("int4", 45, 150, group=64, shuffled=True)] * 2,
    "nf4": [quantized("nf4", 33, 150, group=64, zero=0, scales=torch.float32)],
    "fp8": [quantized("fp8", 33, 150, group=256, zero=0)],
    "mixed": [
        quantized("int4", 5, 150, shuffled=True),
        quantized("int4", 40, 150, shuffled=True, seed=1),
        randn(37, 150) / 12,
        quantized("int8", 46, 150, zero=127),
    ],
}


def product(ops, x, weight):
    return ops.linear(x, weight)


@dtypes
@pytest.mark.parametrize("form", FORMS)
def test_a_quantized_product_matches_its_dequantized_weights_whatever_the_batch(level, dtype, form):
    parts = FORMS[form]
    ours, reference = rigs(level, dtype, 150, product, parts, randn(sum(part.shape[0] for part in parts)))
    found, expected = ours.step([(0, 0, 600)]), reference.step([(0, 0, 600)])
    # Activations are rounded to 8 bits at worst, but never in float32.
    rounded = dtype != torch.float32 and form not in ("nf4", "fp8")
    torch.testing.assert_close(found, expected, atol=0.1 if rounded else 2e-5, rtol=0)
    for count in range(1, 15):
        assert torch.equal(ours.step([(0, count, 2 * count)]), found[count : 2 * count])


@pytest.mark.parametrize("code", ["int4", "int8"])
def test_the_largest_codes_and_activations_do_not_overflow_and_nan_is_not_lost(level, code):
    backend, weight = CpuBackend(torch.float16, level, 1), quantized(code, 2, 64, zero=0, scales=torch.float32)
    weight.codes[0], weight.codes[1] = 15 if code == "int4" else 255, 0
    rows = torch.tensor([[1.0], [-1.0], [0.0], [1.0]]).repeat(1, 64)
    rows[3, 40] = torch.nan
    table, packed = backend.pack([rows], (4, 64), None), backend.pack([weight], (2, 64), None)
    forward = backend.compile(
        lambda ops: ops.linear(ops.embed_tokens(table, 1), packed), CacheShape(1, 1, 1), 1, LIMITS
    )
    found = forward(Batch([Row(0, 4, 0, [array("I", [0])])], range(4), range(4), []))
    torch.testing.assert_close(found, rows @ weight.dequantize().T, equal_nan=True, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("form", [name for name in FORMS if name != "mixed"])
def test_a_quantized_table_gives_its_dequantized_rows(level, form):
    part = FORMS[form][0]
    assert torch.equal(looked_up(CpuBackend(torch.bfloat16, level, 2), part), 2 * part.dequantize())


def test_parts_that_do_not_fit_are_refused_before_a_kernel_reads_them(level):
    backend, part = CpuBackend(torch.float16, level, 1), quantized("int8", 4, 64)
    for parts in ([replace(part, group=64)], [replace(part, zeros=part.zeros.int())], [part, part], [randn(3, 64)]):
        with pytest.raises(ValueError, match="not fi"):
            backend.pack(parts, (4, 64), None)


@pytest.mark.parametrize("width", [5, 64, 77])
@pytest.mark.parametrize("centered", [False, True])
def test_norm_matches_alone_and_fused_with_a_sum(level, width, centered):
    def body(ops, x, _):
        total = ops.add(ops.norm(x, norm(width, centered)), x)
        return ops.add(ops.norm(total, norm(width, centered)), total)

    assert_same(rigs(level, torch.float32, width, body), [(0, 0, 300)], 1e-5)


@pytest.mark.parametrize("function", ["silu", "gelu", "gelu_tanh", "relu"])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("scale", [1, 60])
def test_activations_match_also_far_from_zero(level, function, gated, scale):
    def body(ops, x, weight):
        return ops.activate(ops.linear(x, weight), function, gated)

    assert_same(rigs(level, torch.float32, 74, body, torch.eye(74) * scale), [(0, 0, 150)], 2e-6 * scale**2)


def test_soft_cap_matches(level):
    def body(ops, x, weight):
        return ops.soft_cap(ops.linear(x, weight), 30)

    assert_same(rigs(level, torch.float32, 41, body, torch.eye(41) * 50), [(0, 0, 90)], 2e-5)


def test_an_exchange_sees_each_steps_tokens_between_native_calls(level):
    def body(ops, x, weight):
        doubled = ops.collective(ops.linear(x, weight), 90, lambda x, out: out.copy_(torch.cat([x, x.cumsum(0)], 1)))
        return ops.norm(doubled, norm(90))

    pair = rigs(level, torch.float32, 41, body, randn(45, 41))
    for count in (9, 1, 30):
        assert_same(pair, [(0, 0, count)], 1e-4)


ATTENTIONS = {
    "grouped": {"heads": 9, "kv_heads": 3, "size": 64, "rotary": 64},
    "odd sizes, partial rope": {"heads": 2, "kv_heads": 2, "size": 22, "rotary": 10},
    "one key head, no rope": {"heads": 14, "kv_heads": 1, "size": 80},
    "window": {"heads": 4, "kv_heads": 2, "size": 16, "rotary": 16, "window": 37},
    "cap and norms": {"heads": 4, "kv_heads": 2, "size": 40, "rotary": 40, "window": 300, "cap": 2.0, "normed": True},
}


@dtypes
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_matches_for_chunks_and_decoding_in_one_step(level, dtype, name):
    pair = rigs(level, dtype, **attention(**ATTENTIONS[name]))
    tolerance = {torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 6e-2}[dtype]
    assert_same(pair, [(0, 0, 1), (1, 0, 255), (2, 0, 33)], tolerance)
    assert_same(pair, [(1, 255, 256), (0, 1, 600), (2, 33, 34)], tolerance)
    assert_same(pair, [(0, 600, 601), (1, 256, 257)], tolerance)


@dtypes
@pytest.mark.parametrize("name", ["grouped", "cap and norms", "window"])
def test_a_row_has_the_same_bits_in_any_chunk_batch_and_thread_count(level, dtype, name):
    case = attention(**ATTENTIONS[name])
    width, attend = case["width"], case["body"]
    case["body"] = lambda ops, x, weight: attend(ops, ops.linear(ops.norm(x, norm(width)), weight), None)
    alone, crowded = (Rig(CpuBackend(dtype, level, n), weight=randn(width, width) / width**0.5, **case) for n in (1, 3))
    expected = alone.step([(0, 0, 560)])

    generator, start, other = random.Random(0), 0, 0
    while start < 560:
        end, company = min(560, start + generator.choice([1, 1, 2, 7, 31, 90])), generator.randrange(1, 14)
        found = crowded.step([(1, other, other + company), (0, start, end)])[company:]
        assert torch.equal(found, expected[start:end]), f"tokens {start} to {end}"
        start, other = end, other + company


@dtypes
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
    assert [len(team) for team in prefix_groups([Row(0, 1, at, [pages]) for pages, at, _ in rows], 1)] == [5, 1]
    assert torch.equal(run(*rows), alone)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_attention_does_not_overflow_where_all_keys_and_values_line_up(level, dtype, scale):
    backend, row = CpuBackend(dtype, level, 1), torch.full((1, 3 * 128), scale).to(dtype)
    table, settings = backend.pack([row], row.shape, None), AttentionSettings(1, 1, None, None, None, None, 0, 0)
    forward = backend.compile(
        lambda ops: ops.attention(ops.embed_tokens(table, 1), None, settings), CacheShape(1, 1, 128), 10, LIMITS
    )
    found = forward(Batch([Row(0, 300, 0, [array("I", range(10))])], [0] * 300, range(300), []))
    torch.testing.assert_close(found, row[:, :128].float().expand(300, 128), atol=0, rtol=1e-3)


@pytest.mark.parametrize("outlier", [1, 50])
def test_a_cache_of_integers_is_closer_than_one_of_bfloat16(level, outlier):
    if level != "avx2":
        pytest.skip("only that level has one")
    case = attention(**ATTENTIONS["grouped"])
    attend, weight = case["body"], randn(case["width"], case["width"]) / case["width"] ** 0.5
    weight[9 * 64 + 5 :: 64] *= outlier  # one channel of each key and value
    case["body"] = lambda ops, x, weight: attend(ops, ops.linear(x, weight), None)
    fixed, reference = rigs(level, torch.bfloat16, weight=weight, **case)
    floating, expected = (
        Rig(CpuBackend(torch.bfloat16, "portable", 2), weight=weight, **case),
        reference.step([(0, 0, 600)]),
    )
    errors = [(rig.step([(0, 0, 600)]) - expected).norm() for rig in (fixed, floating)]
    assert errors[0] < errors[1] / 4


def test_attention_for_the_logit_tokens_alone_gives_them_the_same_bits(level):
    def logits(logits_only):
        backend, settings = (
            CpuBackend(torch.bfloat16, level, 2),
            AttentionSettings(6, 0.3, *[None] * 4, 0, 0, logits_only),
        )
        table = backend.pack([randn(97, 64)], (97, 64), None)
        forward = backend.compile(
            lambda ops: ops.logit_tokens(ops.attention(ops.embed_tokens(table, 1), None, settings)),
            *(CacheShape(1, 1, 8), 4, LIMITS),
        )
        return forward(Batch([Row(0, 97, 0, [array("I", range(4))])], range(97), range(97), [15, 32, 96])).clone()

    assert torch.equal(logits(True), logits(False))


@dtypes
def test_what_an_overflowing_request_left_in_a_page_harms_no_later_one(level, dtype):
    backend, shape = CpuBackend(dtype, level, 2), CacheShape(1, 1, 8)
    table = backend.pack([torch.tensor([[1.0], [torch.inf], [torch.nan]]).expand(3, 24)], (3, 24), None)
    settings = AttentionSettings(1, 1, None, None, None, None, 0, 0)
    forward = backend.compile(lambda ops: ops.attention(ops.embed_tokens(table, 1), None, settings), shape, 1, LIMITS)
    page = [array("I", [0])]
    forward(Batch([Row(0, 3, 0, page)], [0, 1, 2], range(3), []))
    assert forward(Batch([Row(0, 1, 0, page)], [0], [0], []))[0].tolist() == pytest.approx([1.0] * 8, abs=1e-6)


@dtypes
@pytest.mark.parametrize(
    "base", [randn(1300, 45) / 7, [quantized("nf4", 1300, 45, zero=0)]], ids=["dense", "quantized"]
)
def test_each_row_gets_its_own_adapter_and_the_same_bits_as_alone(level, dtype, base):
    pair = rigs(level, dtype, 45, product, base)
    deltas = {
        0: [Delta(randn(5, 45), randn(70, 5) / 9), Delta(randn(16, 45), randn(33, 16) / 9, randn(33), randn(33), 101)],
        2: [Delta(randn(1200, 45) / 7, None, torch.zeros(1200), None, 50)],
        3: [Delta(torch.zeros(0, 45), torch.zeros(9, 0), None, randn(9))],
    }

    def adapters(rig):
        def rounded(values):
            return None if values is None else values.to(dtype).to(rig.backend.dtype)

        def prepared(changes):
            changes = [Delta(rounded(d.down), rounded(d.up), d.keep, d.shift, d.column) for d in changes]
            return {"adapter": rig.backend.adapter(AdapterWeights({rig.weight: changes}))}

        return {number: prepared(changes) for number, changes in deltas.items()}

    parts = [(0, 0, 39), (1, 0, 2), (2, 0, 5), (3, 0, 1)]
    found, expected = (rig.step(parts, adapters(rig)) for rig in pair)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)
    assert torch.equal(pair[0].step([(0, 2, 3)], adapters(pair[0])), found[2:3])


@dtypes
def test_attention_to_and_within_images_matches(level, dtype):
    case, parts, multimodal_inputs = images(kv_heads=2, keys=300)
    found, expected = (rig.step(parts, multimodal_inputs(rig)) for rig in rigs(level, dtype, **case))
    tolerance = {torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 6e-2}[dtype]
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
