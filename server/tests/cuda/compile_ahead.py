"""Compiles what the launchers would launch on each common GPU, and prints each kernel's shared memory.

A process of its own, since Triton either interprets or compiles. Triton asks the driver only for its target.
It fails if one takes more than its GPU has. Without --all, which takes minutes, it leaves out two of the GPUs, compiles
some variants for sm_86 alone, and rare ones not at all.
"""

import json
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

from shardline.backends.cuda import weights
from shardline.backends.cuda.grouped import MatrixGroup
from shardline.backends.cuda.kernels import (
    attention,
    experts,
    grouped,
    logits,
    lora,
    matmul,
    recurrent,
    rotary,
    rowwise,
    sampling,
)
from shardline.backends.interface import (
    AttentionSettings,
    BidirectionalSettings,
    CacheShape,
    ClampedSwiglu,
    ConvSettings,
    Decay,
    DeltaSettings,
    GatedNormSettings,
    Norm,
    QueryScaling,
    Routing,
    ScanSettings,
)
from shardline.backends.paged import cache_size
from shardline.quantization.matrix import Quantized

# The most that a block may have, in KiB.
SHARED_MEMORY = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227}
USUAL = (75, 86, 90, 100)
FP8, WIDTH, CPU = torch.float8_e4m3fn, 2048, torch.device("cpu")
LATENT = CacheShape(1, 1, 576, 512)  # DeepSeek-V3's


class Driver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: capability
        self.get_current_stream = lambda _: 0


def capability():
    return triton.runtime.driver.active.get_current_target().arch


def half():
    return torch.bfloat16 if capability() >= 80 else torch.float16


def tiling(batch_invariant=False):
    return matmul.Tiling(batch_invariant, capability() >= 80, capability() >= 89, multiprocessors=100)


def empty(*shape, dtype=None):
    return torch.empty(shape, dtype=dtype or half())


def attend(shape, heads, dtype, cache_dtype, decoding, cap=None, sinks=None):
    q, words = empty(1, heads, shape.head_size, dtype=dtype), empty(1, dtype=torch.int64)
    cache = empty(*cache_size(shape, 1)[1:], dtype=cache_dtype)
    pages, tile = (
        attention.Pages(words, words, words, 1, 0),
        attention.Tile.of(heads, shape, dtype, decoding, tiling().tensor_cores),
    )
    settings = AttentionSettings(heads, 0.1, None, cap, None, None, 0, 0, sinks=sinks)
    attention.attend(q, cache, shape.value_size, pages, words, words, tile, settings, 100)
    return q, cache, pages, words, tile, settings


def packed(code, group, zeros, order=None):
    codes, groups = empty(64, WIDTH, dtype=torch.uint8), WIDTH // group
    zeros = codes[:, :groups] if zeros is None else zeros
    matrix = Quantized(code, codes, empty(64, groups), zeros, group, WIDTH, order)
    if code == "q5_k":
        integers = codes[:, ::32].char()
        matrix = replace(matrix, block_scales=integers, minimums=integers, minimum_scales=matrix.scales)
    return weights.pack([matrix], empty(64), half(), codes.device)


def multiply_experts(matrix, tokens, routed=True):
    integers = empty(1, dtype=torch.int32) if routed else None
    assignment = grouped.Assignment(tokens, 8, 256 if routed else 8, integers, integers)
    MatrixGroup([matrix], [0], CPU).multiply(empty(tokens, WIDTH), assignment, tiling())
    return assignment


def launch_recurrent(mamba):
    vector, words = empty(WIDTH, dtype=torch.float32), empty(8, 3, dtype=torch.int64)
    x, gates, decay = empty(8, 3 * WIDTH, dtype=torch.float32), empty(8, 4 * WIDTH + 32), Decay(0, vector, vector)
    conv = ConvSettings(x[:4], vector, True, 0, 0)
    recurrent.causal_conv(gates, x.view(1, 8, -1), words.zero_(), words, conv)
    rule = ScanSettings(16, decay, vector, (0, torch.inf), 0) if mamba else DeltaSettings(16, decay, 16, 0)
    recurrent.scan(x, gates, empty(1, 16, 128, 128, dtype=torch.float32), words, words, rule, capability() >= 80)
    norm = GatedNormSettings(Norm(vector, None, 1e-5, False), WIDTH if mamba else 128, 0, mamba)
    recurrent.gated_norm(x, gates, norm, None if mamba else words, 0, half())


def launch_sampler():
    scores, table, words = empty(1, 128256, dtype=torch.float32), empty(1, 17, dtype=torch.float64), torch.arange(1)
    logits.process(scores, table, logits.fill_in(words, words), words.int(), empty(1, 9, dtype=torch.uint8), table)
    logits.accept(scores, table, sampling.sample(scores, table), words, words.int(), words)
    logits.top_keys(scores, words, 5)


def launch_each_kernel():
    """At a real model's sizes."""
    x, words, vector = empty(64, WIDTH), empty(64, dtype=torch.int64), empty(WIDTH, dtype=torch.float32)
    rowwise.normalize(x.float(), x, Norm(vector, vector, 1e-5, True), words, 0, half())
    rotary.cos_sin(words, vector[:64], words, vector, 1)
    rowwise.activate(x, "gelu", True)
    rowwise.activate(x, ClampedSwiglu(1.702, 7), True)
    lora.apply_lora(x, x, words, 0, 16)
    lora.replace_embeddings(x, words, words, 0)
    matmul.matmul(x, *packed("int4", 128, None).parts, None, tiling())
    matmul.matmul(empty(256, WIDTH), *packed("fp8", 128, 0).parts, None, tiling())
    matmul.dequantize(*packed("nf4", 64, 0).parts, words, half())
    launch_sampler()
    q, cache, pages, words, tile, settings = attend(CacheShape(1, 2, 128), 14, half(), FP8, decoding=True, sinks=vector)
    cos_sin = empty(1, 128, dtype=torch.float32)
    attention.rope_and_write_kv(q, q[:, :2], q[:, :2], cos_sin, cache, pages, QueryScaling(0.1, 8192))
    attention.cross_attend(q, words, words, tile, 2, settings)
    encoder = BidirectionalSettings(14, 14, 64, 0.1, window=64)
    tile = attention.Tile.of(14, CacheShape(0, 14, 64), half(), False, tiling().tensor_cores)
    attention.attend_bidirectionally([q[..., :64]] * 3, cos_sin[:, :64], words, tile, encoder)
    _, shares = experts.route(empty(8, 256), Routing(8, "sigmoid", vector, 8, 4, expert_scales=vector))
    experts.combine(x, shares)
    grouped.lora_runs(multiply_experts(packed("fp4", 32, 0), 1), words, words)
    launch_recurrent(mamba=False)


def launch_other_formats():
    """The other codes, and the largest tiles."""
    x = empty(1, WIDTH)
    for form in (("int8", WIDTH, 128), ("nf4", 64, 0), ("fp8", 128, 0), ("fp4", 16, 0), ("q5_k", 256, 0)):
        matmul.matmul(x, *packed(*form).parts, None, tiling())
    matmul.matmul(x, *packed("int4", 32, 8).parts, None, tiling())
    matmul.matmul(x, x, x[0], tiling(batch_invariant=True))
    multiply_experts(packed("int4", 128, None, torch.arange(WIDTH)), 1024)
    multiply_experts(weights.pack([x], None, half(), CPU), 1024, routed=False)
    attend(CacheShape(1, 2, 256), 4, torch.float16, torch.float16, decoding=False, cap=50.0)
    attend(LATENT, 128, half(), half(), decoding=False)


def launch_largest_without_tensor_cores():
    x = empty(64, WIDTH, dtype=torch.float16)
    matmul.matmul(x, x, None, tiling(batch_invariant=True))
    attend(CacheShape(1, 2, 256), 4, x.dtype, x.dtype, decoding=False)


def launch_rare_variants():
    launch_recurrent(mamba=True)
    for form in (("int4", 32, 8), ("int4", 128, None), ("int8", WIDTH, 128), ("nf4", 64, 0), ("q6_k", 256, 32)):
        matmul.matmul(empty(4096, WIDTH), *packed(*form).parts, None, tiling())
    matmul.matmul(empty(64, WIDTH, dtype=torch.float32), *packed("int8", 32, 128).parts, None, tiling())
    experts.route(empty(8, 60), Routing(4, normalize=False))
    matmul.dequantize(*packed("fp4", 16, 0).parts, empty(1, dtype=torch.int64), half())
    for form in (("int8", WIDTH, 128), ("nf4", 64, 0), ("fp8", 128, 0), ("fp4", 16, 0)):
        multiply_experts(packed(*form), 1024)
    attend(LATENT, 128, torch.float32, torch.float32, decoding=False)
    q, cache, pages, *_ = attend(LATENT, 128, half(), FP8, decoding=True)
    attention.rope_and_write_kv(q, q[:, :1], None, empty(1, 64, dtype=torch.float32), cache, pages, None)


def main():
    everything, too_large = "--all" in sys.argv, []

    def compile_instead(kernel, *args, grid, warmup, **kwargs):
        compiled = run(kernel, *args, grid=grid, warmup=True, **kwargs)
        assert compiled.asm["cubin"]
        line = json.dumps([capability(), kernel.__name__, compiled.metadata.shared])
        print(line, flush=True)
        if compiled.metadata.shared > SHARED_MEMORY[capability()] << 10:
            too_large.append(line)

    run, triton.JITFunction.run = triton.JITFunction.run, compile_instead
    for gpu in SHARED_MEMORY if everything else USUAL:
        triton.runtime.driver.set_active(Driver(gpu))
        launch_each_kernel()
        if gpu == 75:
            launch_largest_without_tensor_cores()
        if gpu == 86 or everything:  # the least shared memory for its tiles, and no instructions for fp8
            launch_other_formats()
        if everything:
            launch_rare_variants()
    sys.exit(f"Too much shared memory: {too_large}" if too_large else 0)


if __name__ == "__main__":
    main()
