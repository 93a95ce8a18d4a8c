"""Matrices on the device. Quantized ones stay packed."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from shardline.backends.cuda.kernels import matmul
from shardline.backends.cuda.kernels.matmul import WIDEST_TILE, QuantizedWeight, Tiling
from shardline.quantization.matrix import BITS, BLOCK, K_BLOCKS, NF4, Quantized

Part = Tensor | QuantizedWeight

_TORCH_ROWS = 2048  # that torch dequantizes at once


@dataclass(frozen=True, eq=False)
class Matrix:
    parts: tuple[Part, ...]  # of its rows; neighbours differ in format
    biases: tuple[Tensor | None, ...]
    shape: tuple[int, int]
    dtype: torch.dtype

    def multiply(self, x: Tensor, tiling: Tiling, kernels: bool) -> Tensor:
        results = [_multiply(x, *pair, tiling, kernels) for pair in zip(self.parts, self.biases, strict=True)]
        return results[0] if len(results) == 1 else torch.cat(results, 1)

    def look_up(self, ids: Tensor, kernels: bool) -> Tensor:
        if len(self.parts) == 1:
            return _look_up(self.parts[0], ids, self.dtype, kernels)
        rows, first = ids.new_zeros(len(ids), self.shape[1], dtype=self.dtype), 0
        for part in self.parts:
            found = _look_up(part, (ids - first).clamp(0, len(part) - 1), self.dtype, kernels)
            rows, first = torch.where(ids[:, None] >= first, found, rows), first + len(part)
        return rows


def pack(parts: Iterable[Tensor | Quantized], bias: Tensor | None, dtype: torch.dtype, device: torch.device) -> Matrix:
    """Neighbours of one format are joined, so that one launch serves them."""
    runs: list[list[Part]] = []
    for part in parts:
        placed = aligned(part.to(device, dtype)) if isinstance(part, Tensor) else _pack(part, device)
        if not runs or not _same_format(runs[-1][0], placed):
            runs.append([])
        runs[-1].append(placed)
    # At once: part by part would leave torch a free block of every size, and later weights scattered among them.
    joined = [run[0] if len(run) == 1 else _join(run) for run in runs]
    sizes, first = [len(part) for part in joined], joined[0]
    biases = [None] * len(joined) if bias is None else [part.to(device, dtype, copy=True) for part in bias.split(sizes)]
    inputs = first.shape[1] if isinstance(first, Tensor) else first.inputs
    return Matrix(tuple(joined), tuple(biases), (sum(sizes), inputs), dtype)


def aligned(values: Tensor) -> Tensor:
    """Kernels that find a tensor by its address take it to be contiguous, and to start at a multiple of 16 bytes."""
    fit = values.is_contiguous() and values.data_ptr() % 16 == 0
    return values if fit else values.clone(memory_format=torch.contiguous_format)


def format_of(part: Part) -> tuple[object, ...]:
    """What a kernel is compiled for, beside the shape."""
    if isinstance(part, Tensor):
        return ()
    zero = part.zeros if isinstance(part.zeros, int) else None
    return part.code, part.group, part.scales.dtype, zero, part.order is None


def _pack(matrix: Quantized, device: torch.device) -> QuantizedWeight:
    columns = matrix.codes.shape[1]
    padding = -columns % WIDEST_TILE
    codes, scales = _pack_rows(matrix.to(device), columns + padding), matrix.scales
    if matrix.minimum_scales is not None:
        scales = torch.stack([scales, matrix.minimum_scales], 2).flatten(1)
    order = None if matrix.order is None else matrix.order.to(device, torch.int64)
    factor = float(matrix.factor)
    return QuantizedWeight(
        code=matrix.code,
        codes=aligned(codes),
        scales=aligned(scales.to(device).T),
        zeros=matrix.zeros if isinstance(matrix.zeros, int) else aligned(matrix.zeros.to(device).T),
        levels=torch.tensor(NF4, device=device) if matrix.code == "nf4" else None,
        factors=torch.full((len(codes),), factor, device=device) if matrix.code == "fp4" else None,
        group=matrix.group if matrix.group < columns else columns + padding,
        columns=columns,
        inputs=matrix.inputs,
        order=None if order is None else order.where(order >= 0, matrix.inputs),
    )


def _pack_rows(matrix: Quantized, padded: int) -> Tensor:
    """As `QuantizedWeight.codes` has them."""
    codes, bits = functional.pad(matrix.codes, (0, padded - matrix.codes.shape[1])), BITS[matrix.code]
    if bits == 8:
        return codes
    planes = [_to_bytes(codes & 15, 4)] + ([_to_bytes(codes >> 4, bits - 4)] if bits > 4 else [])
    for integers in (matrix.block_scales, matrix.minimums):
        if integers is not None:
            planes.append(functional.pad(integers, (0, padded // K_BLOCKS[matrix.code] - integers.shape[1])).byte())
    rows = torch.cat(planes, 1)
    return functional.pad(rows, (0, -rows.shape[1] % 16))


def _to_bytes(fields: Tensor, bits: int) -> Tensor:
    packed = fields[:, :: 8 // bits].clone()
    for index in range(1, 8 // bits):
        packed |= fields[:, index :: 8 // bits] << index * bits
    return packed


def _from_bytes(data: Tensor, bits: int) -> Tensor:
    return torch.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], 2).flatten(1)


def _same_format(upper: Part, lower: Part) -> bool:
    if isinstance(upper, Tensor) or isinstance(lower, Tensor):
        return isinstance(upper, Tensor) and isinstance(lower, Tensor)
    return format_of(upper) == format_of(lower) and (
        upper.order is None or lower.order is None or torch.equal(upper.order, lower.order)
    )


def _join(parts: list[Part]) -> Part:
    if not (packed := [part for part in parts if isinstance(part, QuantizedWeight)]):
        return torch.cat([part for part in parts if isinstance(part, Tensor)])
    zeros = [part.zeros for part in packed if isinstance(part.zeros, Tensor)]
    factors = [part.factors for part in packed if part.factors is not None]
    return replace(
        packed[0],
        codes=torch.cat([part.codes for part in packed]),
        scales=torch.cat([part.scales for part in packed], 1),
        zeros=torch.cat(zeros, 1) if zeros else packed[0].zeros,
        factors=torch.cat(factors) if factors else None,
    )


def _multiply(x: Tensor, part: Part, bias: Tensor | None, tiling: Tiling, kernels: bool) -> Tensor:
    if isinstance(part, Tensor):
        in_triton = tiling.batch_invariant and kernels
        return matmul.matmul(x, part, bias, tiling) if in_triton else functional.linear(x, part, bias)
    if part.order is not None:
        x = functional.pad(x, (0, 1)).index_select(1, part.order)
    if not kernels:
        slices = torch.arange(len(part), device=x.device).split(_TORCH_ROWS)
        out = torch.cat([functional.linear(x, _dequantize(part, ids).to(x.dtype)) for ids in slices], 1)
        return out if bias is None else out + bias
    return matmul.matmul(x, part, bias, tiling)


def _look_up(part: Part, ids: Tensor, dtype: torch.dtype, kernels: bool) -> Tensor:
    if isinstance(part, Tensor):
        return part.index_select(0, ids)
    rows = matmul.dequantize(part, ids, dtype) if kernels else _dequantize(part, ids).to(dtype)
    if part.order is None:
        return rows
    return rows.new_zeros(len(ids), part.inputs + 1).index_copy_(1, part.order, rows)[:, :-1].contiguous()


def _dequantize(part: QuantizedWeight, ids: Tensor) -> Tensor:
    codes = rows = part.codes[ids]
    bits, padded = BITS[part.code], part.columns + -part.columns % WIDEST_TILE
    if bits < 8:
        codes = _from_bytes(rows[:, : padded // 2], 4)
    if 4 < bits < 8:
        codes |= _from_bytes(rows[:, padded // 2 : padded * bits // 8], bits - 4) << 4
    zeros = part.zeros if isinstance(part.zeros, int) else part.zeros.T[ids]
    columns, scales = codes[:, : part.columns].contiguous(), part.scales.T[ids]
    matrix = Quantized(part.code, columns, scales, zeros, part.group, part.columns)
    if part.code in K_BLOCKS:
        matrix = replace(matrix, block_scales=(integers := rows[:, padded * bits // 8 :].view(torch.int8)))
        if part.code != "q6_k":
            minimums = integers[:, padded // BLOCK :]
            matrix = replace(matrix, scales=scales[:, ::2], minimum_scales=scales[:, 1::2], minimums=minimums)
    values = matrix.dequantize()
    return values if part.factors is None else values * part.factors[ids, None]
