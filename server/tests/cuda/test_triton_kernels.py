"""What only the cuda back end's kernels have. `test_conformance.py` has the rest."""

from unittest.mock import patch

import pytest
import torch
from cases import VOCABULARY, attention, experts, nvfp4, quantized, randn
from cuda_rig import DEVICE, GPU, MARKS, Unchecked, runtime
from recurrent_cases import DELTA, SCAN, recurrent, state_steps
from rig import Comparison, Rig, linear

from shardline.backends.cuda.kernels import matmul
from shardline.backends.cuda.step import Settings
from shardline.backends.interface import Routing
from shardline.backends.reference import ReferenceBackend

pytestmark = MARKS


def test_weights_stay_quantized_and_parts_of_one_format_are_joined():
    [part] = Unchecked(torch.float16).pack([quantized("int4", 64, 256, 128, 8)] * 3, (192, 256), None).parts
    assert part.codes.nbytes + part.scales.nbytes == 192 * (256 // 2 + 2 * 2)


def test_fp4_parts_are_joined_whatever_their_factors():
    [part] = Unchecked(torch.float16).pack([nvfp4(64, 256, factor) for factor in (0.3, 2)], (128, 256), None).parts
    assert part.codes.nbytes + part.scales.nbytes + part.factors.nbytes == 128 * (256 // 2 + 16 * 2 + 4)


def test_the_inputs_are_split_while_tiles_are_too_few_to_fill_the_gpu(monkeypatch):
    class Spy:
        def __getitem__(self, grid):
            grids.append(grid)
            return kernel[grid]

    grids, kernel = [], matmul._matmul
    monkeypatch.setattr(matmul, "_matmul", Spy())
    backends = [Unchecked(torch.float32), Unchecked(torch.float32, deterministic=True)]
    comparison = Comparison(backends, 800, linear, [quantized("int4", 40, 800)], randn(40, device=DEVICE))
    comparison.assert_close([(0, 0, 2)], 1e-4)
    assert [splits for _, _, splits in grids] == [3, 1]


@pytest.mark.skipif(runtime().capability < (8, 9), reason="needs tensor cores for FP8")
@pytest.mark.parametrize("group", [128, 256], ids=["blocks", "channels"])
def test_many_rows_are_rounded_to_fp8_for_its_tensor_cores(group):
    weight, bias = quantized("fp8", 140, 200, group=group, zero=0), randn(140).half().float()
    x = (randn(matmul.MANY_ROWS + 1, 200) * torch.logspace(-2, 2, matmul.MANY_ROWS + 1)[:, None]).half()
    x[3, 7], x[4] = torch.nan, 0
    tiles = torch.nn.functional.pad(x.float(), (0, 56)).view(len(x), 2, 128)
    scales = tiles.abs().amax(2, keepdim=True).clamp(min=1e-20) / 448
    expected = ((tiles / scales).to(torch.float8_e4m3fn).float() * scales).flatten(1)[:, :200] @ weight.dequantize().T
    matrix = Unchecked(torch.float16).pack([weight], weight.shape, bias)
    found = matrix.multiply(x.to(DEVICE), matmul.Tiling(fp8=True), kernels=True).cpu().float()
    assert found.isnan().any(1).nonzero().tolist() == [[3]]
    errors = (found - expected - bias).norm(dim=1) / (expected + bias).norm(dim=1)
    assert errors.nan_to_num().max() < 0.01, "rounding the inputs to FP8 alone changes a row by about 3%"


def test_an_expert_that_every_token_chooses_takes_several_tiles_beside_idle_ones():
    routing = Routing(2, "sigmoid", torch.tensor([-9.0, 0, 0, 9, -9, 0]))
    comparison = Comparison([Unchecked(torch.float32)], **experts(6, routing, 16, 8, device=DEVICE))
    for count in (33, 130):
        comparison.assert_close([(0, 0, count)], 1e-4)


@pytest.mark.parametrize("case", [DELTA, SCAN], ids=["delta", "scan"])
@pytest.mark.parametrize("repeated", [False, True], ids=["random", "one token"])
def test_the_chunked_scan_matches_beside_short_rows_and_across_saves(case, repeated):
    comparison = Comparison([Unchecked(torch.float32)], **recurrent(**case, device=DEVICE))
    with patch.object(Settings, "chunked_scan", True):
        for parts, extras in state_steps(40)[: 1 if repeated else 2]:
            tokens = [7] * sum(end - start for _, start, end in parts) * repeated
            comparison.assert_close(parts, 2e-2 if GPU else 2e-4, lambda _, extras=extras: extras, tokens=tokens)


def test_more_query_heads_than_a_tile_holds_share_a_latent():
    case = attention(heads=20, kv_heads=1, size=576, rotary=64, latent=512, sinks=True, device=DEVICE)
    comparison = Comparison([Unchecked(torch.float32)], **case)
    for parts in ([(0, 0, 3)], [(0, 3, 4)]):
        comparison.assert_close(parts, 1e-4)


def test_the_small_tiles_of_a_gpu_without_tensor_cores_match():
    case, weight = attention(heads=18, kv_heads=1, size=16, device=DEVICE), quantized("int4", 40, 288, zero=8)
    attend = case["body"]
    case["body"] = lambda ops, x, weight: ops.linear(attend(ops, x, None), weight)
    comparison = Comparison([Unchecked(torch.float32, tensor_cores=False)], weight=[weight], **case)
    comparison.assert_close([(0, 0, 18)], 1e-4)


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_an_fp8_cache_rounds_as_torch_does_and_saturates(fp8):
    case, largest = attention(heads=1, kv_heads=1, size=32), torch.finfo(fp8).max
    table = randn(VOCABULARY, 3, 32).half().float()
    table[:, 2] = (table[:, 2] * torch.logspace(-5, 5, 32)).clamp(-65000, 65000).half()
    rounded = torch.cat([table[:, :1], table[:, 1:].clamp(-largest, largest).to(fp8).float()], 1)
    found = Rig(Unchecked(torch.float32, fp8), table=[table.flatten(1)], **case).step([(0, 0, 70)])
    expected = Rig(ReferenceBackend(torch.float32, DEVICE), table=[rounded.flatten(1)], **case).step([(0, 0, 70)])
    assert ((found - expected).abs() <= 1e-4 * expected.abs().amax(0)).all()
