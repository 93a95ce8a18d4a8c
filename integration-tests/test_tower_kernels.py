"""Vision towers on the CPU kernels: threads, dtypes and --quantize-vision."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import tiny
import tiny_vision_types
from in_process import InProcess
from model_types import TOLERANCE
from shardline.backends.cpu.backend import CpuBackend
from shardline.errors import Problem
from shardline.multimodal import tower_kernels
from shardline.multimodal.tower_kernels import OnKernels, speed_up
from shardline.quantization.rounding import rounded
from shardline.quantization.stored import StoredTensor
from test_vision_types import SIZE, A, built, prompt_of  # noqa: F401 (a fixture)
from tiny_vision import largest_error

PARTS = ["<s>the", A, "of"]
pytestmark = pytest.mark.usefixtures("restored_threads")


@pytest.fixture
def restored_threads():
    threads = torch.get_num_threads()
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


def kernels_of(threads=1):
    torch.set_num_threads(threads)
    return CpuBackend(torch.float32, None, threads).tower_kernels()


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen3_vl", {}),
        ("mistral3", {"dtype": "bfloat16"}),
        ("gemma4", {"dtype": "bfloat16", "quantize_vision": "int8"}),
    ],
)
@pytest.mark.usefixtures("spare_cpus")
def test_the_thread_count_changes_no_bit_with_or_without_an_adapter(model_type, options, built, tmp_path):  # noqa: F811
    folder, model, _ = built(model_type)
    tiny.adapter(model, tmp_path, target_modules="all-linear")
    found = []
    for threads in (1, 3):
        shard = InProcess(folder, cpu_threads=threads, **options, **SIZE)
        prompts = [prompt_of(shard, PARTS), prompt_of(shard, PARTS)]
        prompts[1].adapter = tmp_path
        found.append(shard.logprobs(prompts))
    assert np.array_equal(*found)
    assert not np.array_equal(*found[0])


def test_the_thread_count_changes_no_bit_of_what_is_left_to_torch():
    x, deep, found = torch.randn(1201, 333), torch.randn(20000, 7), []
    for threads in (1, 3):
        with OnKernels(kernels_of(threads)):
            found.append([x.sum(), functional.softplus(x), deep.T @ deep, x @ x.T, x.pow(2).mean(-1), x.mean(0)])
        assert torch.get_num_threads() == threads
    assert all(map(torch.equal, *found))
    torch.testing.assert_close(found[0][3], x @ x.T, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("code", ["int8", "int4"])
def test_a_quantized_tower_gives_the_logprobs_of_its_rounded_weights(code, tmp_path):
    model, processor = tiny_vision_types.build("llava", tmp_path, vision_config={"intermediate_size": 300})
    plain, shard = InProcess(tmp_path, **SIZE), InProcess(tmp_path, quantize_vision=code, **SIZE)
    assert shard.model.weight_bytes < plain.model.weight_bytes
    assert largest_error(shard, processor, model, PARTS) > TOLERANCE
    for module in [*model.model.vision_tower.modules(), *model.model.multi_modal_projector.modules()]:
        if isinstance(module, nn.Linear):
            stored = StoredTensor("", tuple(module.weight.shape), torch.float32, module.weight.detach)
            module.weight.copy_(rounded(stored, code).unpack(range(module.out_features)).dequantize())
    for served in (shard, InProcess(tmp_path, quantize_vision=code, disable_custom_kernels=True, **SIZE)):
        assert largest_error(served, processor, model, PARTS) < TOLERANCE


def test_quantize_vision_is_refused_for_a_model_of_text(folder):
    with pytest.raises(Problem, match="--quantize-vision is given, but llama takes no images"):
        InProcess(folder, quantize_vision="int8")


def test_tiles_and_rows_in_chunks_change_no_bit(tmp_path, monkeypatch):
    settings = {"image_processor": {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}}
    settings |= {"image_seq_len": 4}
    tower = {"image_size": 64, "patch_size": 16}
    model, processor = tiny_vision_types.build("idefics3", tmp_path, vision_config=tower, processor=settings)
    shard = InProcess(tmp_path, **SIZE)
    whole = shard.logprobs([prompt_of(shard, PARTS)])
    for rows in (35, 7):
        monkeypatch.setattr(tower_kernels, "_CHUNK_ROWS", rows)
        assert np.array_equal(shard.logprobs([prompt_of(shard, PARTS)]), whole)
    assert largest_error(shard, processor, model, PARTS) < TOLERANCE


@pytest.mark.parametrize(
    ("conv", "shape"),
    [
        (nn.Conv2d(3, 40, 7, stride=7, padding="valid"), (2, 3, 30, 23)),
        (nn.Conv2d(5, 9, (3, 2), stride=(2, 1), padding=(1, 2), bias=False), (1, 5, 11, 8)),
        (nn.Conv3d(3, 33, (2, 4, 4), stride=(2, 4, 4)), (6, 3, 2, 4, 4)),
    ],
)
def test_a_convolution_as_a_matmul(conv, shape):
    conv.reset_parameters()  # it was made at import, before torch was seeded
    expected = conv(x := torch.randn(shape))
    speed_up(conv, kernels_of())
    assert "forward" in vars(conv)
    torch.testing.assert_close(conv(x), expected)


@pytest.mark.parametrize("hidden", [[], [(1, 30), (1, 31), (1, 32)], [(0, 4)]], ids=["none", "padding", "a hole"])
@pytest.mark.parametrize("additive", [False, True])
def test_attention_obeys_its_mask(hidden, additive):
    (q, k, v), mask = torch.randn(3, 2, 4, 33, 20), torch.ones(2, 1, 33, 33, dtype=torch.bool)
    for sequence, key in hidden:
        mask[sequence, :, :, key] = False
    mask = torch.where(mask, 0, torch.finfo(torch.float32).min) if additive else mask
    expected = functional.scaled_dot_product_attention(q, k, v, mask)
    with OnKernels(kernels_of()):
        found = functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)
    torch.testing.assert_close(found, expected)
