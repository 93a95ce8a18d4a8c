"""The block types of GGUF that stay packed. A block holds some consecutive inputs of one output, and their scales."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardline.quantization.formats.base import Format
from shardline.quantization.matrix import BLOCK, Code, Quantized

_K_GROUP = 256
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class BlockType(NamedTuple):
    unpack: Callable[[Tensor], Quantized]  # from uint8 [outputs, blocks, bytes]
    bits: float  # that a back end holds for each weight


def parse(settings: Mapping[str, Any]) -> Format:
    """Each tensor of a GGUF file has its own type, so there is nothing to gather."""
    return Format(f"GGUF ({settings['types']})", (), lambda module: None)


def _q8_0(blocks: Tensor) -> Quantized:
    return _matrix("int8", blocks[..., 2:] ^ 128, _floats(blocks, 0), 128, BLOCK)


def _q4_0(blocks: Tensor) -> Quantized:
    return _matrix("int4", _fields(blocks[..., 2:], 4, 16), _floats(blocks, 0), 8, BLOCK)


def _q5_0(blocks: Tensor) -> Quantized:
    return _matrix("int5", _five_bits(blocks[..., 2:]), _floats(blocks, 0), 16, BLOCK)


def _q4_1(blocks: Tensor) -> Quantized:
    return _with_offsets("q4_k", _fields(blocks[..., 4:], 4, 16), blocks)


def _q5_1(blocks: Tensor) -> Quantized:
    return _with_offsets("q5_k", _five_bits(blocks[..., 4:]), blocks)


def _mxfp4(blocks: Tensor) -> Quantized:
    scales = blocks[..., 0].contiguous().view(torch.float8_e8m0fnu).to(torch.bfloat16)
    return _matrix("fp4", _fields(blocks[..., 1:], 4, 16), scales, 0, BLOCK)


def _nvfp4(blocks: Tensor) -> Quantized:
    scales = (blocks[..., :4] & 127).view(torch.float8_e4m3fn).half().flatten(1)
    return _matrix("fp4", _fields(blocks[..., 4:], 4, 8), scales, 0, BLOCK // 2)


def _q4_k(blocks: Tensor) -> Quantized:
    return _with_minimums("q4_k", _fields(blocks[..., 16:], 4, 32), blocks)


def _q5_k(blocks: Tensor) -> Quantized:
    return _with_minimums("q5_k", _fields(blocks[..., 48:], 4, 32) | _fields(blocks[..., 16:48], 1, 32) << 4, blocks)


def _q6_k(blocks: Tensor) -> Quantized:
    codes = _fields(blocks[..., :128], 4, 64) | _fields(blocks[..., 128:192], 2, 32) << 4
    return _matrix("q6_k", codes, _floats(blocks, 208), 32, _K_GROUP, block_scales=blocks[..., 192:208].char())


def _q3_k(blocks: Tensor) -> Quantized:
    codes = _fields(blocks[..., 32:96], 2, 32) | _fields(blocks[..., :32], 1, 32) << 2
    scales = _fields(blocks[..., 96:104], 4, 8) | _fields(blocks[..., 104:108], 2, 4) << 4
    return _matrix("q6_k", codes + 28, _floats(blocks, 108), 32, _K_GROUP, block_scales=scales.char() - 32)


def _iq4_nl(blocks: Tensor) -> Quantized:
    return _matrix("int8", _iq4_codes(blocks[..., 2:]), _floats(blocks, 0), 128, BLOCK)


def _iq4_xs(blocks: Tensor) -> Quantized:
    steps = (_fields(blocks[..., 4:8], 4, 1) | _fields(blocks[..., 2:4], 2, 1) << 4).float() - 32
    return _matrix("int8", _iq4_codes(blocks[..., 8:]), (_floats(blocks, 0)[..., None] * steps).flatten(1), 128, BLOCK)


def _iq4_codes(data: Tensor) -> Tensor:
    return (torch.tensor(_IQ4_LEVELS) + 128).byte()[_fields(data, 4, 16).int()]


# These become the narrowest type that has all of their values.
WIDENED = {"Q3_K": BlockType(_q3_k, 6.5625), "IQ4_NL": BlockType(_iq4_nl, 8.5), "IQ4_XS": BlockType(_iq4_xs, 9)}
PACKED = {
    "Q8_0": BlockType(_q8_0, 8.5),
    "Q4_0": BlockType(_q4_0, 4.5),
    "Q5_0": BlockType(_q5_0, 5.5),
    "Q4_1": BlockType(_q4_1, 5.5),
    "Q5_1": BlockType(_q5_1, 6.5),
    "MXFP4": BlockType(_mxfp4, 4.5),
    "NVFP4": BlockType(_nvfp4, 5),
    "Q4_K": BlockType(_q4_k, 4.625),
    "Q5_K": BlockType(_q5_k, 5.625),
    "Q6_K": BlockType(_q6_k, 6.5625),
    **WIDENED,
}


def _with_minimums(code: Code, codes: Tensor, blocks: Tensor) -> Quantized:
    """Twelve bytes hold eight scales and eight minimums of six bits. The last four of each lie in two pieces."""
    scales, minimums, nibbles = blocks[..., 4:16].split(4, -1)
    return _matrix(
        *(code, codes, _floats(blocks, 0), 0, _K_GROUP),
        block_scales=torch.cat([scales & 63, nibbles & 15 | scales >> 6 << 4], -1).char(),
        minimums=torch.cat([minimums & 63, nibbles >> 4 | minimums >> 6 << 4], -1).char(),
        minimum_scales=_floats(blocks, 2),
    )


def _with_offsets(code: Code, codes: Tensor, blocks: Tensor) -> Quantized:
    """A float that is added to a block's values is the minimum of a K-quant whose group is one block."""
    ones = torch.ones(blocks.shape[:2], dtype=torch.int8)
    scales, offsets = _floats(blocks, 0), _floats(blocks, 2)
    return _matrix(code, codes, scales, 0, BLOCK, block_scales=ones, minimums=ones, minimum_scales=-offsets)


def _matrix(code: Code, codes: Tensor, scales: Tensor, zero: int, group: int, **more: Tensor) -> Quantized:
    arrays = {name: array.flatten(1) for name, array in more.items()}
    return Quantized(code, codes.flatten(1), scales, zero, group, codes[0].numel(), None, 1, **arrays)


def _five_bits(data: Tensor) -> Tensor:
    return _fields(data[..., 4:], 4, 16) | _fields(data[..., :4], 1, 1) << 4


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` of bytes holds as many codes in its lowest bits, then the next ones in the bits above, and so on."""
    runs = data.unflatten(-1, (-1, run))
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -2).flatten(-3)


def _floats(blocks: Tensor, start: int) -> Tensor:
    return blocks[..., start : start + 2].clone(memory_format=torch.contiguous_format).view(torch.float16)[..., 0]
