"""The formats that the CPU kernels round themselves: 16-bit weights to twelve bits, and `--quantize int8`."""

import pytest
import torch
from cases import randn
from rig import Rig

from shardline.backends.cpu.abi import Engine, available_levels
from shardline.backends.cpu.backend import CpuBackend
from shardline.backends.cpu.bindings import WeightType
from shardline.backends.packing import pack_stored
from shardline.quantization.rounding import rounded
from shardline.quantization.stored import StoredTensor

pytestmark = pytest.mark.usefixtures("one_torch_thread")

INT8, INT12 = WeightType.ROTATED_INT8, WeightType.ROTATED_INT12
FORMATS = [
    pytest.param(level, weight_type, id=f"{level}-{weight_type.name}")
    for level in available_levels()
    for weight_type in (INT8, INT12)
    if Engine(level, torch.bfloat16, 1).has(weight_type)
]
formats = pytest.mark.parametrize(("level", "weight_type"), FORMATS)
# Of a result's norm.
ERRORS = {INT8: 1.2e-2, INT12: 7e-4}


def matmul_of(level, weight_type, weight, bias=None):
    backend = CpuBackend(torch.bfloat16, level, 2)
    packed = backend.packer.pack_as(weight_type, weight.split(45), weight.shape, bias)
    assert [partition.weight.weight_type for partition in packed.partitions] == [weight_type]
    return lambda x: backend.matmul(packed)(x)


def stored(weight):
    return StoredTensor("", tuple(weight.shape), weight.dtype, weight.clone)


def error(found, expected):
    return (found - expected).norm() / expected.norm()


@formats
@pytest.mark.parametrize("inputs", [1, 33, 256, 576, 3001])
def test_a_matmul_is_close_and_has_the_same_bits_whatever_the_rows(level, weight_type, inputs):
    weight, x, bias = (randn(70, inputs) / inputs**0.5).bfloat16(), randn(280, inputs, seed=1), randn(70)
    matmul = matmul_of(level, weight_type, weight, bias)
    whole = matmul(x)
    assert error(whole - bias, x @ weight.float().T) < ERRORS[weight_type]
    assert all(torch.equal(matmul(x[count : 2 * count]), whole[count : 2 * count]) for count in range(1, 27))


@formats
@pytest.mark.parametrize("outliers", ["none", "inputs", "weights", "both"])
def test_it_errs_less_than_bfloat16_inputs_or_than_int8_in_groups_of_32(level, weight_type, outliers):
    weight, x = randn(96, 1024) / 32, randn(64, 1024, seed=1)
    x[:, 5::200] *= 100 if outliers in ("inputs", "both") else 1
    weight[:, 9::70] *= 20 if outliers in ("weights", "both") else 1
    weight = weight.bfloat16()
    expected = x @ weight.float().T
    if weight_type == INT12:
        bound = error(x.bfloat16().float() @ weight.float().T, expected)
    else:
        backend = CpuBackend(torch.bfloat16, level, 2)
        grouped = backend.matmul(backend.pack(rounded(stored(weight), "int8").parts(), weight.shape, None))
        # Without outliers its smaller groups are a little closer.
        bound = error(grouped(x), expected) * (1.4 if outliers == "none" else 1)
    assert error(matmul_of(level, weight_type, weight)(x), expected) < bound


@formats
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_no_sum_overflows_where_weights_and_inputs_line_up(level, weight_type, scale):
    """The rotation spreads a lone number evenly over its run, and gathers an even run into one number."""
    lone = torch.zeros(512).index_fill(0, torch.arange(0, 512, 32), 1)
    rows = (torch.stack([lone, -lone, torch.ones(512), -torch.ones(512), randn(512)]) * scale).bfloat16()
    found, expected = matmul_of(level, weight_type, rows)(rows.float()), rows.float() @ rows.float().T
    torch.testing.assert_close(found.diagonal(), expected.diagonal(), atol=0, rtol=ERRORS[weight_type])


@formats
def test_zeros_stay_zeros_and_what_is_not_finite_is_not_lost(level, weight_type):
    weight, x = randn(4, 300).bfloat16(), randn(4, 300, seed=1)
    for matrix in (weight, x):
        matrix[1], matrix[2, 290], matrix[3, 7] = 0, torch.nan, torch.inf
    found = matmul_of(level, weight_type, weight)(x)
    assert torch.equal(found.isfinite(), (x @ weight.float().T).isfinite())
    assert [found[0, 1], found[1, 0], found[1, 1]] == [0, 0, 0]


@formats
def test_an_embedding_gives_its_rows(level, weight_type):
    table, backend = randn(70, 300).bfloat16(), CpuBackend(torch.bfloat16, level, 2)
    packed = backend.packer.pack_as(weight_type, table.split(45), table.shape, None)
    rig = Rig(backend, 1, lambda ops, *_: ops.embed_tokens(packed, 2))
    errors = (rig.step([(0, 0, 70)], tokens=range(70)) / 2 - table).norm(dim=1) / table.float().norm(dim=1)
    assert errors.max() < ERRORS[weight_type]


@pytest.mark.parametrize("level", available_levels())
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_int8_is_rotated_only_if_it_is_made_at_load_time_and_activations_may_be_rounded(level, dtype):
    backend, weight = CpuBackend(dtype, level, 1), stored(randn(32, 64))

    def types(*tensors):
        return [partition.weight.weight_type for partition in pack_stored(backend, tensors, None).partitions]

    rotates = dtype != torch.float32 and level != "portable"
    assert types(rounded(weight, "int8"), rounded(weight, "int8")) == [INT8 if rotates else WeightType.INT8]
    assert types(rounded(weight, "int8"), rounded(weight, "int4")) == [WeightType.INT8, WeightType.INT4]
    assert (types(weight) == [INT12]) == (rotates and level in ("avx2", "avx512-vnni", "avx512-bf16"))
