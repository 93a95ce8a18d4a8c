"""Seeded inputs for the tests of the back ends."""

import numpy as np
import torch

from shardline.backends.batch import CrossAttentionSpan, ImageKV, MultimodalInputs
from shardline.backends.interface import AdapterWeights, AttentionSettings, CacheShape, Delta, Norm
from shardline.quantization.matrix import Quantized

VOCABULARY = 97
ATTENTIONS = {
    "grouped": {"heads": 9, "kv_heads": 3, "size": 64, "rotary": 64},
    "odd sizes, partial rope": {"heads": 2, "kv_heads": 2, "size": 22, "rotary": 10},
    "one key head, no rope": {"heads": 14, "kv_heads": 1, "size": 80},
    "window": {"heads": 4, "kv_heads": 2, "size": 16, "rotary": 16, "window": 37},
    "cap and norms": {"heads": 4, "kv_heads": 2, "size": 40, "rotary": 40, "window": 300, "cap": 2.0, "normed": True},
}


def randn(*shape, seed=0, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def norm(width, centered=False, seed=1, device="cpu"):
    weight, bias = (randn(width, seed=seed + offset, device=device) for offset in range(2))
    return Norm(1 + weight / 3, bias if centered else None, 1e-5, centered)


def quantized(code, outputs, inputs, group=32, zero=None, scales=torch.float16, shuffled=False, seed=0):
    """Random codes, whose dot products with normal values are about normal.

    Without a `zero`, each group has its own. A `shuffled` matrix has an order, with columns that belong to no input.
    """
    generator, top = torch.Generator().manual_seed(seed), 16 if code.endswith("4") else 256
    order = None
    if shuffled:
        order = torch.randperm(inputs + 19, generator=generator).int().sub(19).clamp(min=-1)
    columns = inputs if order is None else len(order)
    codes = torch.randint(top, (outputs, columns), generator=generator, dtype=torch.uint8)
    if code == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
    groups = (outputs, -(-columns // group))
    zeros = torch.randint(top, groups, generator=generator, dtype=torch.uint8) if zero is None else zero
    spread = {"int4": 6, "int8": 100, "nf4": 0.5, "fp8": 100}[code] * inputs**0.5
    return Quantized(code, codes, (randn(*groups, seed=seed) / spread).to(scales), zeros, group, inputs, order)


def adapters(rig, deltas, dtype):
    """A step's extras, from the arguments of each sequence's `Delta`s for the rig's weight, rounded to `dtype`."""

    def delta(down, up, *rest):
        down, up = (None if x is None else x.to(dtype).to(rig.backend.dtype) for x in (down, up))
        return Delta(*(x.to(rig.backend.device) if torch.is_tensor(x) else x for x in (down, up, *rest)))

    weights = {sequence: AdapterWeights({rig.weight: [delta(*d) for d in own]}) for sequence, own in deltas.items()}
    return {sequence: {"adapter": rig.backend.adapter(own)} for sequence, own in weights.items()}


def attention(heads, kv_heads, size, rotary=0, window=None, cap=None, normed=False, device="cpu"):
    """Arguments for a `Rig`."""
    head_norm = norm(size, device=device) if normed else None
    settings = AttentionSettings(heads, 2 / size**0.5, window, cap, head_norm, head_norm, group=0, slot=1)
    frequencies = (100 ** -np.linspace(0, 1, rotary // 2)).astype(np.float32)

    def body(ops, qkv, _):
        return ops.attention(qkv, ops.cos_sin(lambda _: frequencies, 1.1) if rotary else None, settings)

    return {"width": (heads + 2 * kv_heads) * size, "body": body, "cache": CacheShape(2, kv_heads, size)}


def images(kv_heads, keys, device="cpu"):
    """Arguments for a `Rig`, a step's parts, and its extras: one row cross-attends to images, and one embeds one."""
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
