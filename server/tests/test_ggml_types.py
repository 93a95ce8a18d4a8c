"""GGUF's block types stay packed, and keep exactly the values that the gguf package reads from them."""

import gguf
import pytest
import torch
from conformance import FLOAT32, conformance
from ggml_blocks import random_matrix
from rig import Rig, linear

from shardline.quantization.formats.ggml import PACKED


@pytest.fixture
def target(request, one_torch_thread):
    return request.param


@conformance("embed_tokens linear", {name: name for name in PACKED}, dtypes=FLOAT32)
def test_a_packed_type_has_its_exact_values(target, case):
    kind = gguf.GGMLQuantizationType[case]
    data = random_matrix(kind, (37, 512))
    expected = torch.from_numpy(gguf.dequantize(data, kind))
    matrix = PACKED[case].unpack(torch.from_numpy(data).unflatten(1, (-1, gguf.GGML_QUANT_SIZES[kind][1])))
    assert torch.equal(matrix.dequantize(), expected)
    # A row with a single 1 picks a column out of a matmul, with nothing to round.
    columns = [*range(0, 512, 37), 511]
    picks = torch.eye(512, device=target.device)[columns]
    for backend in target.backends():
        rows = Rig(backend, table=[matrix]).step([(0, 0, 37)], tokens=range(37))
        picked = Rig(backend, body=linear, weight=[matrix], table=[picks]).step([(0, 0, 15)], tokens=range(15))
        assert torch.equal(rows.cpu(), expected), backend.name
        assert torch.equal(picked.cpu(), expected[:, columns].T), backend.name
