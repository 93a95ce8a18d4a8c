"""Each Triton kernel against the reference."""

import pytest
import torch
from cases import images
from rig import DEVICE, HALVES, MARKS, VOCABULARY, Pair, Rig, Unchecked, attention, norm, quantized, randn

from shardline.backends.cuda.weights import DEQUANTIZE_ROWS
from shardline.backends.interface import AdapterWeights, CacheShape, Delta, Draw
from shardline.backends.reference import ReferenceBackend

pytestmark = MARKS
dtypes = pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
halves = pytest.mark.parametrize("dtype", HALVES, ids=str)


def linear(ops, x, weight):
    return ops.linear(x, weight)


@dtypes
@pytest.mark.parametrize(("width", "centered"), [(77, False), (77, True), (2100, False)])
def test_norm_matches_alone_and_fused_with_a_sum(dtype, width, centered):
    one = norm(width, centered)

    def body(ops, x, _):
        total = ops.add(ops.norm(x, one), x)
        return ops.add(ops.norm(total, one), total)

    Pair(Unchecked(dtype), width, body).assert_same([(0, 0, 3 if width > 100 else 40)])


@pytest.mark.parametrize("function", ["silu", "gelu", "gelu_tanh", "relu"])
@pytest.mark.parametrize("gated", [False, True])
def test_activations_match_also_far_from_zero(function, gated):
    table = [randn(VOCABULARY, 74) * torch.logspace(-1, 2, 74, device=DEVICE)]
    pair = Pair(Unchecked(torch.float32), 74, lambda ops, x, _: ops.activate(x, function, gated), table=table)
    pair.assert_same([(0, 0, 60)], tolerance=2e-4)


FORMS = {
    "int4 with zeros, joined": lambda: [quantized("int4", n, 200, 64, None) for n in (60, 37)],
    "int4 in act-order": lambda: [quantized("int4", 97, 200, 32, 8, shuffled=True)],
    "int8 by channel": lambda: [quantized("int8", 97, 200, 224, 128)],
    "nf4": lambda: [quantized("nf4", 97, 200, 64)],
    "fp8": lambda: [quantized("fp8", 97, 200, 128)],
    "mixed": lambda: [quantized("int8", 30, 200, 96, None), randn(20, 200) / 14, quantized("int4", 47, 200, 128, 8)],
}


@halves
@pytest.mark.parametrize("form", FORMS)
def test_packed_weights_match_as_a_product_and_as_a_table(dtype, form):
    parts = FORMS[form]()
    pair = Pair(Unchecked(dtype), 200, linear, parts, randn(97).to(dtype).float())
    for count in (3, 20, DEQUANTIZE_ROWS):
        pair.assert_same([(0, 0, count)])
    Pair(Unchecked(dtype), 200, lambda ops, x, _: x, table=parts).assert_same([(0, 0, 40)], tolerance=2e-3)


def test_weights_stay_packed_and_parts_of_one_form_are_joined():
    [part] = Unchecked(torch.float16).pack([quantized("int4", 64, 256, 128, 8)] * 3, (192, 256), None).parts
    assert part.codes.nbytes + part.scales.nbytes == 192 * (256 // 2 + 2 * 2)


ATTENTIONS = {
    "grouped": {"heads": 6, "kv_heads": 2, "size": 32, "rotary": 32},
    "phi-2's size, partial rope": {"heads": 1, "kv_heads": 1, "size": 80, "rotary": 32},
    "one key head, no rope, window": {"heads": 7, "kv_heads": 1, "size": 22, "window": 37},
    "cap and norms": {"heads": 2, "kv_heads": 1, "size": 40, "rotary": 40, "window": 100, "cap": 2.0, "normed": True},
}


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.float32) for name in ATTENTIONS), *(("cap and norms", h) for h in HALVES)]
)
def test_attention_matches_for_chunks_and_split_decoding(name, dtype):
    pair = Pair(Unchecked(dtype), **attention(**ATTENTIONS[name]))
    pair.assert_same([(0, 0, 1), (1, 0, 63)])
    pair.assert_same([(1, 63, 64), (0, 1, 135)])
    pair.assert_same([(0, 135, 136), (1, 64, 65)])


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_an_fp8_cache_rounds_as_torch_does_and_saturates(fp8):
    case, largest = attention(heads=1, kv_heads=1, size=32), torch.finfo(fp8).max
    table = randn(VOCABULARY, 3, 32).half().float()
    table[:, 2] = (table[:, 2] * torch.logspace(-5, 5, 32, device=DEVICE)).clamp(-65000, 65000).half()
    rounded = torch.cat([table[:, :1], table[:, 1:].clamp(-largest, largest).to(fp8).float()], 1)
    found = Rig(Unchecked(torch.float32, fp8), table=[table.flatten(1)], **case).step([(0, 0, 70)])
    expected = Rig(ReferenceBackend(torch.float32, DEVICE), table=[rounded.flatten(1)], **case).step([(0, 0, 70)])
    assert ((found - expected).abs() <= 1e-4 * expected.abs().amax(0)).all()


def adapters_for(rig, changes):
    """By sequence, from the arguments of each one's `Delta`s."""

    def delta(down, up, *rest):
        down, up = (None if x is None else x.half().to(rig.backend.dtype) for x in (down, up))
        return Delta(down, up, *rest)

    adaptations = {n: AdapterWeights({rig.weight: [delta(*d) for d in deltas]}) for n, deltas in changes.items()}
    return {
        number: {"adapter": rig.backend.adapter(adapter_weights)} for number, adapter_weights in adaptations.items()
    }


@dtypes
def test_each_row_gets_its_own_adapter(dtype):
    changes = {
        0: [(randn(5, 300) / 17, randn(70, 5)), (randn(300, 21).T / 17, randn(60, 21) / 4, randn(60), randn(60), 101)],
        2: [(randn(130, 300) / 17, None, randn(130) * 0, None, 50)],
        3: [(randn(0, 300), randn(9, 0), None, randn(9))],
    }
    pair = Pair(Unchecked(dtype), 300, linear, [randn(200, 300) / 17])
    pair.assert_same([(0, 0, 19), (1, 0, 2), (2, 0, 5), (3, 0, 1)], lambda rig: adapters_for(rig, changes))


def test_an_adapter_may_replace_tables_and_norms_also_among_the_logit_tokens():
    early, late = norm(150, centered=True), norm(150, seed=3)

    def extras(rig):
        tables, norms = (
            {rig.table: randn(VOCABULARY, 150, seed=5)},
            {early: norm(150, True, 7), late: norm(150, seed=9)},
        )
        changes = {
            0: AdapterWeights(embeddings=tables),
            2: AdapterWeights({rig.weight: [Delta(randn(2, 150), randn(9, 2))]}, {}, norms),
        }
        return {number: {"adapter": rig.backend.adapter(change)} for number, change in changes.items()}

    def model(backend):
        rig = Rig(backend, 150, linear, [randn(9, 150)])
        rig.forward = backend.compile(
            lambda ops: ops.linear(
                ops.norm(ops.logit_tokens(ops.norm(ops.embed_tokens(rig.table, 2), early)), late), rig.weight
            ),
            *(CacheShape(1, 1, 1), 1, None),
        )
        return rig

    rigs = model(Unchecked(torch.float32)), model(ReferenceBackend(torch.float32, DEVICE))
    for wanted in ([3, 18, 20, 21, 22], []):
        found, expected = (rig.step([(0, 0, 19), (1, 0, 2), (2, 0, 5)], extras(rig), wanted) for rig in rigs)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@dtypes
def test_attention_to_and_within_images_matches(dtype):
    case, parts, multimodal_inputs = images(kv_heads=1, keys=100, device=DEVICE)
    Pair(Unchecked(dtype), **case).assert_same(parts, multimodal_inputs)


@halves
@pytest.mark.parametrize("packed", [False, True])
def test_a_deterministic_row_has_the_same_bits_in_any_chunk_and_batch(dtype, packed):
    case = attention(heads=2, kv_heads=1, size=16, rotary=16, window=70)
    attend, first = case["body"], norm(64)
    case["body"] = lambda ops, x, weight: attend(ops, ops.linear(ops.norm(x, first), weight), None)
    weight = [quantized("int4", 64, 64, 32, 8) if packed else randn(64, 64) / 8]
    alone, crowded = (Rig(Unchecked(dtype, deterministic=True), weight=weight, **case) for _ in range(2))
    expected, others = alone.step([(0, 0, 140)]), adapters_for(crowded, {1: [(randn(3, 64), randn(64, 3))]})
    for index, (start, end) in enumerate([(0, 61), (61, 62), (62, 139), (139, 140)]):
        found = crowded.step([(1, index, index + 1), (0, start, end)], others if index % 2 else None)[1:]
        assert torch.equal(found, expected[start:end]), f"tokens {start} to {end}"


def test_sampling_matches_for_every_filter_in_one_batch():
    settings = [(0, 0, 0, 0), (1, 0, 0, 0), (0.7, 20, 0, 0), (1.3, 0, 0.8, 0), (1, 0, 0, 0.6), (2, 200, 0.9, 0.7)]
    settings += [(1, 9000, 1e-9, 0), (1.2e-38, 0, 0.5, 0), (3e38, 0, 0, 0)]
    draws = [
        Draw(*one, point)
        for one, point in zip(settings, [0, 0.3, 0, 1 - 2**-53, 0.77, 0.5, 0.9, 0.2, 0.5], strict=True)
    ]
    found = (3 * randn(len(draws), 4200))[:, :4107]
    found[0, [500, 4100]], found[1, ::2] = 20, -torch.inf
    expected = found.clone()
    tokens, logprobs = Unchecked(torch.float16).sample(found, draws)
    assert (tokens, pytest.approx(logprobs, abs=1e-4)) == ReferenceBackend(torch.float32, DEVICE).sample(
        expected, draws
    )
    torch.testing.assert_close(found.log_softmax(-1), expected.log_softmax(-1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("draw", [Draw(0, 0, 0, 0, 0), Draw(1, 5, 0, 0, 0.5)])
def test_a_row_of_logits_that_is_not_finite_fails_alone(draw):
    logits = randn(5, 100)
    logits[0], logits[1, 7], logits[2, 7], logits[3] = torch.nan, torch.nan, torch.inf, -torch.inf
    tokens, logprobs = Unchecked(torch.float16).sample(logits, [draw] * 5)
    assert torch.tensor(logprobs).isfinite().tolist() == [False] * 4 + [True]
    assert all(0 <= token < 100 for token in tokens)
