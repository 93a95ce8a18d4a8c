"""Quantizes plain weights as they load, without calibration: each group of inputs shares a float16 scale."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from shardline.quantization.matrix import BITS, BLOCK, K_BLOCKS, Code, Quantized
from shardline.quantization.stored import BlockUnpacker, RoundedToInt8, StoredQuantized, StoredTensor

# The codes, counted from the zero, at which a group's largest value is tried.
_INT4_REACHES = (-7.4, -8.1)
_LONGEST_K_GROUP = 256


def rounded(tensor: StoredTensor, code: Code, sensitive: bool = False) -> StoredQuantized:
    """A `sensitive` matrix keeps 8 bits under int4, and pays for some of them with one scale for a whole row."""
    outputs, inputs = tensor.shape
    blocks, group = -(-inputs // BLOCK), BLOCK
    if sensitive and code == "int4":
        code, group = "int8", blocks * BLOCK
    return (RoundedToInt8 if code == "int8" else StoredQuantized)(
        tensor.name,
        tensor.shape,
        tensor.dtype,
        tensor.read,
        tensor.read_rows,
        unpack=BlockUnpacker(partial(_round_block, tensor, code, group), inputs),
        packed_bytes=outputs * (blocks * BLOCK * BITS[code] // 8 + 2 * -(-inputs // group)),
    )


def in_six_bits(tensor: StoredTensor) -> StoredQuantized:
    """As GGUF's Q6_K. The inputs must be a multiple of `BLOCK`."""
    outputs, inputs = tensor.shape
    group = math.gcd(inputs, _LONGEST_K_GROUP)
    scale_bytes = inputs // K_BLOCKS["q6_k"] + 2 * inputs // group
    return StoredQuantized(
        tensor.name,
        tensor.shape,
        tensor.dtype,
        tensor.read,
        tensor.read_rows,
        unpack=lambda rows: Quantized.joined([_q6_k(piece.float(), group) for piece in tensor.pieces(rows)]),
        packed_bytes=outputs * (inputs * BITS["q6_k"] // 8 + scale_bytes),
        rows_stand_alone=tensor.read_rows is not None,
    )


def _q6_k(values: Tensor, group: int) -> Quantized:
    zero, size = 1 << BITS["q6_k"] - 1, K_BLOCKS["q6_k"]
    blocks = values.reshape(len(values), -1, group // size, size)
    wanted = _extremes(blocks) / -zero
    scales = (wanted.abs().amax(-1) / 127).half()
    block_scales = _steps(wanted, scales.float(), 128)
    codes = _steps(blocks, block_scales * scales[..., None], zero).add_(zero).flatten(1).to(torch.uint8)
    return Quantized("q6_k", codes, scales, zero, group, codes.shape[1], block_scales=block_scales.flatten(1).char())


def _round_block(tensor: StoredTensor, code: Code, group: int, rows: range, wanted: range) -> Quantized:
    """Rounds whole groups, so that the values are the same however the matrix is split."""
    columns = range(tensor.shape[1])[wanted.start // group * group : -(-wanted.stop // group) * group]
    inputs, zero = len(columns), 1 << BITS[code] - 1
    codes = torch.empty(len(rows), inputs, dtype=torch.uint8)
    scales = torch.empty(len(rows), -(-inputs // group), dtype=torch.float16)
    first = 0
    for piece in tensor.pieces(rows, columns):
        place = slice(first, first := first + len(piece))
        groups = functional.pad(piece.float(), (0, -inputs % group)).reshape(len(piece), -1, group)
        scales[place] = _int4_scales(groups) if code == "int4" else groups.abs().amax(-1) / 127
        steps = _steps(groups, scales[place].float(), zero)
        codes[place] = steps.add_(zero).flatten(1)[:, :inputs]
    matrix = Quantized(code, codes, scales, zero, group, inputs)
    return matrix.for_inputs(range(wanted.start - columns.start, wanted.stop - columns.start))


def _int4_scales(groups: Tensor) -> Tensor:
    """Tries two ways to round each group, fits a scale to each by least squares, and keeps the better."""
    largest = _extremes(groups)
    scales, best = torch.zeros_like(largest), torch.zeros_like(largest)
    for reach in _INT4_REACHES:
        steps = _steps(groups, largest / reach, 8)
        overlap = (steps * groups).sum(-1)
        fitted = overlap / steps.square_().sum(-1).clamp_(min=1)
        explained = fitted * overlap  # the group's sum of squares, less that of its errors
        scales, best = torch.where(explained > best, fitted, scales), torch.maximum(explained, best)
    return scales


def _extremes(groups: Tensor) -> Tensor:
    """With their signs. There is one more code below the zero than above it, and a scale's sign puts these there."""
    low, high = groups.amin(-1), groups.amax(-1)
    return torch.where(high > -low, high, low)


def _steps(groups: Tensor, scales: Tensor, zero: int) -> Tensor:
    inverse = scales.reciprocal().nan_to_num_(posinf=0, neginf=0)
    return (groups * inverse[..., None]).round_().clamp_(-zero, zero - 1)
