"""Copies a matrix's parts into the kernels' layouts. Quantized ones stay as narrow as they came."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from shardline.ops.cpu import abi
from shardline.ops.cpu.arena import Arena
from shardline.quantized import BLOCK, Quantized

# Rows are converted a slice at a time, so that no second copy of a large tensor exists.
_SLICE_VALUES = 1 << 22


@dataclass(frozen=True)
class Band:
    """Consecutive outputs of one form."""

    weight: abi.Weight
    first: int
    order: Tensor | None  # owns `weight.order`


@dataclass(frozen=True, eq=False)
class Packed:
    bands: list[Band]
    outputs: int
    inputs: int
    bias: Tensor | None  # float32, padded


class Packer:
    """Owns the memory of all that it has packed."""

    def __init__(self, engine: abi.Engine, dtype: torch.dtype) -> None:
        self._engine = engine
        self._dtype = dtype
        self._arena = Arena()

    def pack(self, parts: Iterable[Tensor | Quantized], shape: tuple[int, int], bias: Tensor | None) -> Packed:
        outputs, inputs = shape
        bands: list[Band] = []
        first = 0
        for part in parts:
            if part.shape[1] != inputs or first + part.shape[0] > outputs:
                raise ValueError(f"{tuple(part.shape)} does not fit into {shape} from row {first}")
            band = _describe(part, first)
            if not bands or not _alike(band, bands[-1]):
                self._close(bands)
                self._engine.lay_out(band.weight)
                # As if all later parts were like this one, which they nearly always are.
                band.weight.data = self._arena.reserve(band.weight.size(outputs - first))
                bands.append(band)
            self._append(bands[-1].weight, part)
            first += part.shape[0]
        self._close(bands)
        if first != outputs:
            raise ValueError(f"{first} rows do not fill {shape}")
        padding = (0, abi.padded(outputs) + abi.ALIGN - outputs)
        return Packed(bands, outputs, inputs, None if bias is None else functional.pad(bias, padding))

    def _close(self, bands: list[Band]) -> None:
        if bands:
            self._arena.take(bands[-1].weight.size(bands[-1].weight.outputs), torch.uint8)

    def _append(self, weight: abi.Weight, part: Tensor | Quantized) -> None:
        step = abi.padded(_SLICE_VALUES // weight.columns + 1)
        for start in range(0, part.shape[0], step):
            rows = slice(start, start + step)
            if isinstance(part, Tensor):
                arrays = [part[rows].to(self._dtype)]
            else:
                arrays = [array[rows] for array in (part.codes, part.scales, part.zeros) if isinstance(array, Tensor)]
            arrays = [array.contiguous() for array in arrays]
            source = abi.Source(*(array.data_ptr() for array in arrays), first=weight.outputs, rows=len(arrays[0]))
            self._engine.run(abi.Program([abi.Pack(source, weight)]))
            weight.outputs += source.rows


def _describe(part: Tensor | Quantized, first: int) -> Band:
    """A band of the part's form, with no outputs as yet."""
    if isinstance(part, Tensor):
        return Band(abi.Weight(columns=part.shape[1], code=abi.CODES.index("dense")), first, None)
    # The kernels trust these shapes.
    outputs, columns = part.codes.shape
    groups = (outputs, -(-columns // part.group))
    order = None if part.order is None else part.order.to(torch.int32).contiguous()
    if (
        part.group % BLOCK
        or (part.codes.dtype, part.scales.shape) != (torch.uint8, groups)
        or (isinstance(part.zeros, Tensor) and (part.zeros.dtype, part.zeros.shape) != (torch.uint8, groups))
        or columns != (part.inputs if order is None else len(order))
    ):
        raise ValueError(f"the arrays of an {part.code} matrix of {part.shape} do not fit groups of {part.group}")
    weight = abi.Weight(
        columns=columns,
        order=None if order is None else order.data_ptr(),
        group=part.group,
        code=abi.CODES.index(part.code),
        scales=abi.DTYPES.index(part.scales.dtype),
        zero=-1 if isinstance(part.zeros, Tensor) else part.zeros,
    )
    return Band(weight, first, order)


def _alike(one: Band, other: Band) -> bool:
    forms = [(w.code, w.columns, w.group, w.scales, w.zero) for w in (one.weight, other.weight)]
    if one.order is None or other.order is None:
        return forms[0] == forms[1] and one.order is other.order
    return forms[0] == forms[1] and torch.equal(one.order, other.order)
