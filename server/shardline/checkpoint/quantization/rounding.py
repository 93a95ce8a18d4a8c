"""Quantizes plain weights as they load, without calibration: groups of 32 inputs share one float16 scale."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from shardline.checkpoint.formats import StoredTensor
from shardline.checkpoint.quantization.stored import StoredQuantized
from shardline.quantized import BITS, BLOCK, Code, Quantized

# The codes, counted from the zero, at which a group's largest value is tried.
_INT4_REACHES = (-7.0, -7.6, -8.2, -8.8)


def rounded(tensor: StoredTensor, code: Code) -> StoredQuantized:
    outputs, inputs = tensor.shape
    return StoredQuantized(
        tensor.name,
        tensor.shape,
        tensor.dtype,
        tensor.read,
        tensor.read_rows,
        unpack=partial(_round_rows, tensor, code),
        packed_bytes=outputs * -(-inputs // BLOCK) * (BLOCK * BITS[code] // 8 + 2),
    )


def _round_rows(tensor: StoredTensor, code: Code, rows: range) -> Quantized:
    inputs, zero = tensor.shape[1], 1 << BITS[code] - 1
    codes = torch.empty(len(rows), inputs, dtype=torch.uint8)
    scales = torch.empty(len(rows), -(-inputs // BLOCK), dtype=torch.float16)
    first = 0
    for piece in tensor.pieces(rows):
        place = slice(first, first := first + len(piece))
        groups = functional.pad(piece.float(), (0, -inputs % BLOCK)).reshape(len(piece), -1, BLOCK)
        scales[place] = _int4_scales(groups) if code == "int4" else groups.abs().amax(-1) / 127
        steps = _steps(groups, scales[place].float(), zero)
        codes[place] = steps.add_(zero).flatten(1)[:, :inputs]
    return Quantized(code, codes, scales, zero, BLOCK, inputs)


def _int4_scales(groups: Tensor) -> Tensor:
    """Tries a few ways to round each group, fits a scale to each by least squares, and keeps the best.

    There is one more code below the zero than above it, so the scale's sign puts the largest value there.
    """
    low, high = groups.amin(-1), groups.amax(-1)
    largest = torch.where(high > -low, high, low)
    scales, best = torch.zeros_like(largest), torch.zeros_like(largest)
    for reach in _INT4_REACHES:
        steps = _steps(groups, largest / reach, 8)
        overlap = (steps * groups).sum(-1)
        fitted = overlap / steps.square_().sum(-1).clamp_(min=1)
        explained = fitted * overlap  # the group's sum of squares, less that of its errors
        scales, best = torch.where(explained > best, fitted, scales), torch.maximum(explained, best)
    return scales


def _steps(groups: Tensor, scales: Tensor, zero: int) -> Tensor:
    inverse = scales.reciprocal().nan_to_num_(posinf=0, neginf=0)
    return (groups * inverse[..., None]).round_().clamp_(-zero, zero - 1)
