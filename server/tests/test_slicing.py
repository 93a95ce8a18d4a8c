"""A rank reads only its slice of a matrix from disk."""

import psutil
import pytest
import torch
from safetensors.torch import save_file

from shardline.checkpoint.experts import gate_and_up
from shardline.checkpoint.quantization_config import detect
from shardline.checkpoint.slicing import TensorSlice
from shardline.checkpoint.source import locate
from shardline.checkpoint.storage import open_storage
from shardline.checkpoint.weights import Weights
from shardline.quantization.matrix import Quantized
from shardline.quantization.rounding import rounded

LONG, SHORT = 16384, 128  # three quarters of a long row are more than a page, even in 4 bits


def words(*shape):
    return torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32)


def grid(outputs, inputs):
    return {"scales": torch.rand(inputs // 128, outputs).half(), "qzeros": words(inputs // 128, outputs // 8)}


INT4 = {"bits": 4, "group_size": 128}
FORMATS = {
    "plain": (None, lambda outputs, inputs: {"weight": torch.randn(outputs, inputs).half()}),
    "gptq": (INT4, lambda outputs, inputs: {"qweight": words(inputs // 8, outputs), **grid(outputs, inputs)}),
    "awq": (INT4, lambda outputs, inputs: {"qweight": words(inputs, outputs // 8), **grid(outputs, inputs)}),
    "fp8": (
        {},
        lambda *shape: {"weight": torch.randn(shape).to(torch.float8_e4m3fn), "weight_scale": torch.rand(shape[0], 1)},
    ),
}


def stored(folder, tensors, settings=None):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    quantization = detect({"quantization_config": settings}, folder, "the model", None) if settings else None
    return open_storage(locate(str(folder), None, None), False, quantization, single_experts=True).tensors


def values_and_bytes(matrix, slices):
    before = psutil.Process().io_counters().read_chars
    parts = list(Weights({"w": matrix}).sliced(slices).tensors["w"].parts())
    read = psutil.Process().io_counters().read_chars - before
    return torch.cat([part.dequantize() if isinstance(part, Quantized) else part for part in parts]), read


def assert_reads_a_quarter(matrix, axis):
    size = matrix.shape[axis]
    kept = range(size // 4 + 3, size // 2 - 1)
    (whole, all_bytes), (part, own_bytes) = (
        values_and_bytes(matrix, slices) for slices in ({}, {"w": TensorSlice(axis, [kept])})
    )
    assert torch.equal(part, whole.narrow(axis, kept.start, len(kept)))
    assert own_bytes < 0.33 * all_bytes, "scales and zeros alone are read whole"


@pytest.mark.parametrize("axis", [0, 1], ids=["outputs", "inputs"])
@pytest.mark.parametrize("name", [*FORMATS, "--quantize"])
def test_a_slice_takes_its_share_of_the_bytes(name, axis, tmp_path):
    settings, make = FORMATS.get(name, FORMATS["plain"])
    tensors = {f"layer.{part}": values for part, values in make(*(SHORT, LONG) if axis else (LONG, SHORT)).items()}
    (matrix,) = stored(tmp_path, tensors, settings is not None and settings | {"quant_method": name})
    assert_reads_a_quarter(matrix if name in FORMATS else rounded(matrix, "int8"), axis)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("axis", [0, 1], ids=["outputs", "inputs"])
def test_so_does_a_slice_of_a_fused_expert(axis, interleaved, tmp_path):
    fused = torch.randn(2, 2 * SHORT, 2048)
    _, expert = stored(tmp_path, {"mlp.experts.gate_up_proj": fused})
    _, up = gate_and_up(expert, interleaved)
    assert torch.equal(up.read(), fused[1, 1::2] if interleaved else fused[1, SHORT:])
    assert_reads_a_quarter(up, axis)
