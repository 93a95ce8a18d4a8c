"""What the tests of both fast back ends run beside the reference."""

import numpy as np
import torch

from shardline.backends.batch import CrossAttentionSpan, ImageKV, MultimodalInputs
from shardline.backends.interface import AttentionSettings, CacheShape, Norm


def randn(*shape, seed=0, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def norm(width, centered=False, seed=1, device="cpu"):
    weight, bias = (randn(width, seed=seed + offset, device=device) for offset in range(2))
    return Norm(1 + weight / 3, bias if centered else None, 1e-5, centered)


def attention(heads, kv_heads, size, rotary=0, window=None, cap=None, normed=False, device="cpu"):
    """Arguments for a `Rig`."""
    head_norm = norm(size, device=device) if normed else None
    settings = AttentionSettings(heads, 2 / size**0.5, window, cap, head_norm, head_norm, group=0, slot=1)
    frequencies = (100 ** -np.linspace(0, 1, rotary // 2)).astype(np.float32)

    def body(ops, qkv, _):
        return ops.attention(qkv, ops.cos_sin(lambda _: frequencies, 1.1) if rotary else None, settings)

    return {"width": (heads + 2 * kv_heads) * size, "body": body, "cache": CacheShape(2, kv_heads, size)}


def images(kv_heads, keys, device="cpu"):
    """Arguments for a `Rig`, the parts of a step, and its extras: one row gazes at images, and one embeds one."""
    case = attention(heads=2, kv_heads=kv_heads, size=22, rotary=22, window=30, device=device)
    settings = AttentionSettings(case["width"] // 22, 0.3, None, None, norm(22, device=device), None, group=0, slot=1)

    def body(ops, x, _):
        x = ops.embed_images(x)
        seen = ops.cross_attention(x, CacheShape(2, 2, 22), settings)
        return case["body"](ops, ops.add_gated(ops.add_gated(x, seen, 0.5, False), x, -0.3, True), None)

    def multimodal_inputs(rig):
        one, two = (
            rig.backend.image_kv(*(randn(2, count, 2, 22, seed=seed, device=device) for seed in (count, 0)))
            for count in (keys, 41)
        )
        cross_attention_spans = [
            CrossAttentionSpan(0, [ImageKV(one, keys), ImageKV(two, 41)], False),
            CrossAttentionSpan(3, [ImageKV(one, 77)], True),
        ]
        embedded = MultimodalInputs([(4, randn(50, case["width"], device=device))], bidirectional=[range(4, 54)])
        return {
            0: {"multimodal": MultimodalInputs(cross_attention_spans=cross_attention_spans)},
            2: {"multimodal": embedded},
        }

    return case | {"body": body}, [(0, 0, 40), (1, 0, 3), (2, 0, 60)], multimodal_inputs
