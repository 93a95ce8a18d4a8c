"""The internal form, the rounding at load, and the reference back end's use of both."""

import pytest
import torch
from cases import k_quant

from shardline.backends.reference import ReferenceBackend
from shardline.checkpoint.slicing import TensorSlice
from shardline.checkpoint.weights import Weights
from shardline.quantization.matrix import BITS, BLOCK, K_BLOCKS, Quantized
from shardline.quantization.rounding import in_six_bits, rounded
from shardline.quantization.stored import StoredTensor

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def random_matrix(code="int4", inputs=300, group=128, shuffled=False, outputs=7):
    groups = -(-inputs // group)
    codes = torch.randint(120 if code == "fp8" else 1 << BITS[code], (outputs, inputs), dtype=torch.uint8)
    zeros = torch.randint(16, (outputs, groups), dtype=torch.uint8) if code.startswith("int") else 0
    order = torch.randperm(inputs).int() if shuffled else None
    return Quantized(code, codes, torch.randn(outputs, groups).half(), zeros, group, inputs, order)


def stored(values):
    return StoredTensor("w", tuple(values.shape), values.dtype, lambda: values, values.__getitem__)


def assert_well_formed(matrix):
    assert matrix.group % BLOCK == 0
    assert matrix.scales.shape[1] == -(-matrix.codes.shape[1] // matrix.group)
    order = torch.arange(matrix.codes.shape[1]) if matrix.order is None else matrix.order
    assert order[order >= 0].sort().values.tolist() == list(range(matrix.inputs))


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("group", [32, 128, 320])
def test_any_cut_of_the_inputs_keeps_the_values(group, shuffled):
    matrix = random_matrix(group=group, shuffled=shuffled)
    for start, stop in [(0, 128), (128, 300), (64, 256), (32, 290), (0, 150), (150, 300), (5, 6), (127, 129)]:
        cut = matrix.for_inputs(range(start, stop))
        assert_well_formed(cut)
        assert torch.equal(cut.dequantize(), matrix.dequantize()[:, start:stop])
        assert torch.equal(cut.for_inputs(range(1)).dequantize(), matrix.dequantize()[:, start : start + 1])
        if start % BLOCK == 0 and not shuffled:
            assert cut.order is None


@pytest.mark.parametrize("code", K_BLOCKS)
def test_a_k_quant_keeps_its_values_through_any_cut_and_order_of_the_inputs(code):
    matrix = k_quant(code, 7, 768)
    for start, stop, group in [(256, 768, 256), (384, 768, 128), (0, 384, 128), (32, 290, 32), (5, 6, 32)]:
        cut = matrix.for_inputs(range(start, stop))
        assert_well_formed(cut)
        assert (cut.group, cut.order is None) == (group, stop % BLOCK == 0)
        assert torch.equal(cut.dequantize(), matrix.dequantize()[:, start:stop])
    for head in (128, 16):
        order = torch.arange(768).view(-1, 2, head).transpose(0, 1).flatten()
        moved = matrix.reordered(order, 768)
        assert (moved.order is None) == (head == 128)
        assert torch.equal(moved.dequantize()[:, order], matrix.dequantize())
        assert torch.equal(moved.for_inputs(range(384, 768)).dequantize(), moved.dequantize()[:, 384:])


def test_groups_of_any_size_and_order_are_laid_out_in_blocks():
    matrix, groups = random_matrix(group=16), torch.randint(19, (300,))
    regrouped = matrix.regrouped(groups)
    assert_well_formed(regrouped)
    expected = (matrix.codes.float() - matrix.zeros[:, groups]) * matrix.scales[:, groups]
    assert torch.equal(regrouped.dequantize(), expected)


@pytest.mark.parametrize(("code", "error"), [("int8", 0.006), ("q6_k", 0.019), ("int4", 0.085)])
def test_rounding_is_close_and_depends_on_the_row_alone(code, error):
    values = torch.randn(1500, 320 if code == "q6_k" else 300).bfloat16()
    values[3], values[4, :32] = 0, 1e-30
    matrix = in_six_bits(stored(values)) if code == "q6_k" else rounded(stored(values), code)
    found = matrix.unpack(range(1500)).dequantize()
    assert (found - values).norm() / values.float().norm() < error
    assert not found[3].any()
    assert torch.equal(matrix.unpack(range(701, 1400)).dequantize(), found[701:1400])


@pytest.mark.parametrize("code", [None, "int4"])
def test_a_cut_of_a_matrix_is_that_part_of_the_whole(code):
    matrix = stored(torch.randn(2000, 300))
    weights = Weights({"text.w": rounded(matrix, code) if code else matrix})

    def read(weights):
        return torch.cat([part.dequantize() if code else part for part in weights.tensors["text.w"].parts()])

    whole = read(weights)
    by_outputs = weights.sliced({"text.w": TensorSlice(0, [range(33, 1000), range(1500, 1990)])})
    assert torch.equal(read(by_outputs), torch.cat([whole[33:1000], whole[1500:1990]]))
    by_inputs = weights.sliced({"text.w": TensorSlice(1, [range(70, 220)])})
    assert torch.equal(read(by_inputs), whole[:, 70:220])
    assert torch.equal(by_inputs.read("text.w"), weights.read("text.w")[:, 70:220])
    assert by_inputs.held_bytes(torch.float32) == weights.held_bytes(torch.float32) // 2


def test_the_reference_back_end_takes_parts_of_every_form_at_once():
    quantized = [random_matrix(code, inputs=301, shuffled=code == "int8") for code in BITS if code not in K_BLOCKS]
    quantized += [k_quant(code, 7, 301) for code in K_BLOCKS]
    parts = [torch.randn(3, 301), torch.randn(2, 301), *quantized, torch.randn(4, 301)]
    whole = torch.cat([part.dequantize() if isinstance(part, Quantized) else part for part in parts])
    matrix = ReferenceBackend(torch.float32, CPU).pack(iter(parts), whole.shape, None)
    x, ids = torch.randn(5, 301), torch.randperm(len(whole))
    torch.testing.assert_close(matrix.multiply(x), x @ whole.T, rtol=1e-4, atol=1e-2)
    assert torch.equal(matrix.look_up(ids), whole[ids])
