"""Compiles what the launchers would launch on each common GPU, and prints each kernel's shared memory.

A process of its own, since Triton either interprets or compiles. Triton asks the driver only for its target.
Some variants are compiled for sm_86 alone, unless --all is given.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from shardline.backends.cuda import weights
from shardline.backends.cuda.kernels import attention, lora, matmul, rowwise, sampling
from shardline.backends.interface import AttentionSettings, Norm
from shardline.quantization.matrix import Quantized

CAPABILITIES = (80, 86, 89, 90)
HALF, WIDTH = torch.bfloat16, 2048


class Driver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: capability
        self.get_current_stream = lambda _: 0


def empty(*shape, dtype=HALF):
    return torch.empty(shape, dtype=dtype)


def attend(size, heads, dtype, cache_dtype, decoding, cap=None):
    q, cache, words = (
        empty(1, heads, size, dtype=dtype),
        empty(2, 1, 32, 2, size, dtype=cache_dtype),
        empty(1, dtype=torch.int64),
    )
    pages, tile = attention.Pages(words, words, words, 1, 0), attention.Tile.of(heads // 2, size, dtype, decoding)
    settings = AttentionSettings(heads, 0.1, None, cap, None, None, 0, 0)
    attention.attend(q, cache, pages, words, words, tile, settings, 100)
    return q, cache, pages, words, tile, settings


def packed(code, group, zeros):
    codes, groups = empty(64, WIDTH, dtype=torch.uint8), WIDTH // group
    matrix = Quantized(code, codes, empty(64, groups), codes[:, :groups] if zeros is None else zeros, group, WIDTH)
    return weights.pack([matrix], None, HALF, codes.device).parts[0]


def launch_each_kernel():
    """At a real model's sizes."""
    x, words, vector = empty(64, WIDTH), empty(64, dtype=torch.int64), empty(WIDTH, dtype=torch.float32)
    rowwise.normalize(x.float(), x, Norm(vector, vector, 1e-5, True), words, 0, HALF)
    rowwise.activate(x, "gelu", True)
    lora.apply_lora(x, x, words, 0, 16)
    lora.replace_embeddings(x, words, words, 0)
    matmul.matmul(x, packed("int4", 128, None), None, False)
    matmul.dequantize(packed("nf4", 64, 0), words, HALF)
    sampling.sample(empty(1, 128256, dtype=torch.float32), empty(1, 5, dtype=torch.float64))
    q, cache, pages, words, tile, settings = attend(128, 14, HALF, torch.float8_e4m3fn, decoding=True)
    attention.rope_and_write_kv(q, q[:, :2], q[:, :2], empty(1, 128, dtype=torch.float32), cache, pages)
    attention.cross_attend(q, words, words, tile, 2, settings)


def launch_other_formats():
    """The other codes, and the largest tiles."""
    x = empty(1, WIDTH)
    for form in (("int8", WIDTH, 128), ("nf4", 64, 0), ("fp8", 128, 0)):
        matmul.matmul(x, packed(*form), None, False)
    matmul.matmul(x, x, x[0], True)
    attend(256, 4, torch.float16, torch.float16, decoding=False, cap=50.0)


def main():
    def compile_instead(kernel, *args, grid, warmup, **kwargs):
        compiled = run(kernel, *args, grid=grid, warmup=True, **kwargs)
        assert compiled.asm["cubin"]
        print(json.dumps([compiled.metadata.target.arch, kernel.__name__, compiled.metadata.shared]), flush=True)

    run, triton.JITFunction.run = triton.JITFunction.run, compile_instead
    for capability in CAPABILITIES:
        triton.runtime.driver.set_active(Driver(capability))
        launch_each_kernel()
        if capability == 86 or "--all" in sys.argv:  # the least shared memory, and no instructions for fp8
            launch_other_formats()


if __name__ == "__main__":
    main()
