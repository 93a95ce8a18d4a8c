"""Seeded inputs for the tests of the back ends."""

from dataclasses import replace

import numpy as np
import torch

from shardline.backends.batch import CrossAttentionSpan, ImageKV, MultimodalInputs
from shardline.backends.interface import (
    AdapterWeights,
    AttentionSettings,
    CacheShape,
    Delta,
    ExpertSettings,
    Norm,
    QueryScaling,
)
from shardline.quantization.matrix import BITS, K_BLOCKS, Quantized

VOCABULARY = 97
ATTENTIONS = {
    "grouped": {"heads": 9, "kv_heads": 3, "size": 64, "rotary": 64},
    "odd sizes, partial rope": {"heads": 2, "kv_heads": 2, "size": 22, "rotary": 10},
    "one key head, no rope": {"heads": 14, "kv_heads": 1, "size": 80},
    "window": {"heads": 4, "kv_heads": 2, "size": 16, "rotary": 16, "window": 37},
    "cap and norms": {"heads": 4, "kv_heads": 2, "size": 40, "rotary": 40, "window": 300, "cap": 2.0, "normed": True},
    "latent": {"heads": 20, "kv_heads": 1, "size": 104, "rotary": 40, "latent": 64},
    "sinks, scaled": {"heads": 4, "kv_heads": 2, "size": 16, "sinks": True, "scaling": QueryScaling(0.1, 100)},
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
    generator, top = torch.Generator().manual_seed(seed), 1 << BITS[code]
    order = None
    if shuffled:
        order = torch.randperm(inputs + 19, generator=generator).int().sub(19).clamp(min=-1)
    columns = inputs if order is None else len(order)
    codes = torch.randint(top, (outputs, columns), generator=generator, dtype=torch.uint8)
    if code == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
    groups = (outputs, -(-columns // group))
    zeros = torch.randint(top, groups, generator=generator, dtype=torch.uint8) if zero is None else zero
    spread = {"int4": 6, "int5": 10, "int8": 100, "nf4": 0.5, "fp4": 3, "fp8": 100}[code] * inputs**0.5
    return Quantized(code, codes, (randn(*groups, seed=seed) / spread).to(scales), zeros, group, inputs, order)


def k_quant(code, outputs, inputs, group=256, seed=0):
    """Cut from a wider matrix, as a shard's is. So if the inputs do not fill blocks, it has an order."""
    generator, columns = torch.Generator().manual_seed(seed), inputs + 64 - inputs % 32
    blocks, groups = (outputs, columns // K_BLOCKS[code]), (outputs, -(-columns // group))

    def integers(low, high, shape):
        return torch.randint(low, high, shape, generator=generator, dtype=torch.int8)

    codes = integers(0, 1 << BITS[code], (outputs, columns)).byte()
    scales = (randn(*groups, seed=seed) / (30 << BITS[code]) / inputs**0.5).half()
    if code == "q6_k":
        matrix = Quantized(code, codes, scales, 32, group, columns, block_scales=integers(-128, 128, blocks))
    else:
        second = {"block_scales": integers(0, 64, blocks), "minimums": integers(0, 64, blocks)}
        matrix = Quantized(code, codes, scales, 0, group, columns, minimum_scales=scales * 7, **second)
    return matrix.for_inputs(range(inputs % 32, inputs % 32 + inputs))


def nvfp4(outputs, inputs, factor=0.3, seed=0):
    return replace(quantized("fp4", outputs, inputs, group=16, zero=0, seed=seed), factor=factor)


def adapters(rig, deltas, dtype):
    """A step's extras, from the arguments of each sequence's `Delta`s, rounded to `dtype`.

    Those are a list for the rig's one weight, or a dict of lists by the indices of its `matrices`.
    """

    def delta(down, up, *rest):
        down, up = (None if x is None else x.to(dtype).to(rig.backend.dtype) for x in (down, up))
        return Delta(*(x.to(rig.backend.device) if torch.is_tensor(x) else x for x in (down, up, *rest)))

    def adapter(own):
        by_weight = {rig.weight[index]: own[index] for index in own} if isinstance(own, dict) else {rig.weight: own}
        linears = {weight: [delta(*d) for d in arguments] for weight, arguments in by_weight.items()}
        return rig.backend.adapter(AdapterWeights(linears))

    return {sequence: {"adapter": adapter(own)} for sequence, own in deltas.items()}


def plain(outputs, inputs, seed):
    return [randn(outputs, inputs, seed=seed) / inputs**0.5]


def experts(
    count, routing, hidden=64, width=32, activation="silu", gated=True, matrix=plain, biased=False, device="cpu"
):
    """Arguments for a `Rig`, whose `matrices` are all the up projections and then all the down projections.

    The router's logits are part of each embedding, so that no back end's rounding can change the choice.
    """
    shapes = [(width * (1 + gated), hidden)] * count + [(hidden, width)] * count
    matrices = [
        (matrix(*shape, seed), randn(shape[0], seed=seed, device=device).bfloat16().float() if biased else None)
        for seed, shape in enumerate(shapes)
    ]
    routing = replace(routing, bias=None if routing.bias is None else routing.bias.to(device))
    settings = ExpertSettings(routing, activation, gated)

    def body(ops, x, weights):
        logits = ops.columns([(x, range(hidden, hidden + count))])
        return ops.experts(ops.columns([(x, range(hidden))]), logits, weights[:count], weights[count:], settings)

    return {"width": hidden + count, "body": body, "matrices": matrices}


def attention(
    heads, kv_heads, size, rotary=0, window=None, cap=None, normed=False, latent=None, sinks=False, scaling=None,
    device="cpu",
):  # fmt: skip
    """Arguments for a `Rig`."""
    head_norm = norm(size, device=device) if normed else None
    settings = AttentionSettings(heads, 2 / size**0.5, window, cap, head_norm, head_norm, group=0, slot=1)
    settings = replace(settings, sinks=2 + 3 * randn(heads, device=device) if sinks else None, query_scaling=scaling)
    frequencies = (100 ** -np.linspace(0, 1, rotary // 2)).astype(np.float32)

    def body(ops, qkv, _):
        return ops.attention(qkv, ops.cos_sin(lambda _: frequencies, 1.1) if rotary else None, settings)

    width = (heads + (1 if latent else 2) * kv_heads) * size
    return {"width": width, "body": body, "cache": CacheShape(2, kv_heads, size, latent)}


def mixed_heads(device="cpu"):
    """Arguments for a `Rig`: two cache groups as in Gemma 4, and after each a layer that reads its keys and values."""
    shapes = CacheShape(1, 2, 64), CacheShape(2, 1, 40)
    frequencies = (100 ** -np.linspace(0, 1, 16)).astype(np.float32)
    norms = [norm(shape.head_size, device=device) for shape in shapes]
    layers = (
        AttentionSettings(2, 0.1, 37, None, norms[0], None, group=0, slot=0, value_norm=norms[0]),
        AttentionSettings(4, 0.1, None, None, norms[1], norms[1], group=1, slot=1, always_causal=True),
    )
    ropes = []

    def body(ops, x, _):
        ropes.append(cos_sin := ops.cos_sin(lambda _: frequencies, 1))
        first = ops.attention(x, cos_sin, layers[0])
        second = ops.attention(ops.columns([(x, range(240))]), cos_sin, layers[1])
        return ops.columns([(first, range(128)), (second, range(160))])

    def head(ops, x, _):
        cos_sin, parts = ropes.pop(), (range(128), range(128, 288))
        shared = [
            ops.shared_attention(ops.columns([(x, own)]), cos_sin, one) for own, one in zip(parts, layers, strict=True)
        ]
        return ops.columns([(x, range(288)), (shared[0], range(128)), (shared[1], range(160))])

    return {"width": 384, "body": body, "head": head, "cache": replace(shapes[0], by_group=shapes)}


def images(kv_heads, keys, device="cpu"):
    """Arguments for a `Rig`, a step's parts, and its extras: one row cross-attends to images, and one embeds one."""
    case = attention(heads=2, kv_heads=kv_heads, size=22, rotary=22, window=30, device=device)
    settings = AttentionSettings(case["width"] // 22, 0.3, None, None, norm(22, device=device), None, group=0, slot=1)

    def body(ops, x, _):
        x = ops.embed_images(x)
        x = ops.embed_images(ops.scale(x, 0.7), 1)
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
        embedded = MultimodalInputs([(4, randn(50, 2 * case["width"], device=device))], bidirectional=[range(4, 54)])
        return {
            0: {"multimodal": MultimodalInputs(cross_attention_spans=cross_attention_spans)},
            2: {"multimodal": embedded},
        }

    return case | {"body": body}, [(0, 0, 40), (1, 0, 3), (2, 0, 60)], multimodal_inputs
