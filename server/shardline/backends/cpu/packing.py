"""Copies a matrix's parts into the kernels' layouts. Quantized ones stay as narrow as they came."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from shardline.backends.cpu import abi
from shardline.backends.cpu.arena import Arena
from shardline.quantization.matrix import BLOCK, Quantized

# Rows are converted a slice at a time, so that no second copy of a large tensor exists.
_SLICE_VALUES = 1 << 22
_SQUEEZED = abi.CODES.index("squeezed")
# Squeezing pays while fewer than one weight in so many is an exception.
_WEIGHTS_AN_EXCEPTION = 200
# An exception's index has 24 bits.
_MOST_SQUEEZED_COLUMNS = 2**24 // abi.ALIGN
# A longer group is cut up, and its scale repeated, so that the streams take turns often enough.
_MOST_GROUP_BLOCKS = 4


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
        # Without a skew, all would compete for the same sets of the cache.
        self._streams = [Arena(skew_lines=17 * index) for index in range(abi.STREAMS)]
        self._kept: list[object] = []
        self._squeezes = engine.lay_out(abi.Weight(columns=abi.ALIGN, code=_SQUEEZED))

    def pack(self, parts: Iterable[Tensor | Quantized], shape: tuple[int, int], bias: Tensor | None) -> Packed:
        outputs, inputs = shape
        bands: list[Band] = []
        keys = np.zeros(outputs // abi.ALIGN, np.dtype(abi.Key))  # for each strip that is squeezed
        first = 0
        for part in _in_whole_strips(parts, inputs, self._dtype):
            if first + part.shape[0] > outputs:
                raise ValueError(f"{tuple(part.shape)} does not fit into {shape} from row {first}")
            if isinstance(part, Quantized):
                band = _describe(part, first)
            else:
                own_keys = keys[first // abi.ALIGN :]
                # Once a part cannot be squeezed, no later one is: each band costs a barrier.
                squeezing = all(band.weight.code == _SQUEEZED for band in bands) and self._survey(part, own_keys)
                code = _SQUEEZED if squeezing else abi.CODES.index("dense")
                band = Band(abi.Weight(columns=inputs, code=code, keys=own_keys.ctypes.data), first, None)
            if not bands or not _alike(band, bands[-1]):
                self._close(bands)
                self._engine.lay_out(band.weight)
                # Room for all later parts, which are nearly always like this one.
                size = band.weight.stream_bytes(outputs - first)
                band.weight.streams[:] = [stream.reserve(size) for stream in self._streams]
                bands.append(band)
            self._append(bands[-1].weight, part)
            first += part.shape[0]
        self._close(bands)
        self._kept.append(keys)
        if first != outputs:
            raise ValueError(f"{first} rows do not fill {shape}")
        padding = (0, abi.padded(outputs) + abi.ALIGN - outputs)
        return Packed(bands, outputs, inputs, None if bias is None else functional.pad(bias, padding))

    def _survey(self, part: Tensor, keys: NDArray[np.void]) -> bool:
        """Whether to squeeze `part`. If so, its leading `keys` are ready."""
        rows, columns = part.shape
        whole = rows % abi.ALIGN == columns % abi.ALIGN == 0 and columns <= _MOST_SQUEEZED_COLUMNS
        if not (self._squeezes and whole):
            return False
        keys = keys[: rows // abi.ALIGN]
        self._engine.run(abi.Program([abi.Survey(part.data_ptr(), len(keys), columns, keys.ctypes.data)]))
        counts = keys["count"]
        if counts.sum() * _WEIGHTS_AN_EXCEPTION > part.numel():
            return False
        self._kept.append(exceptions := np.empty(counts.sum() + 1, np.uint32))
        keys["exceptions"] = exceptions.ctypes.data + exceptions.itemsize * (counts.cumsum() - counts)
        return True

    def _close(self, bands: list[Band]) -> None:
        for stream in self._streams if bands else ():
            stream.take(bands[-1].weight.stream_bytes(bands[-1].weight.outputs), torch.uint8)

    def _append(self, weight: abi.Weight, part: Tensor | Quantized) -> None:
        given = [part] if isinstance(part, Tensor) else [part.codes, part.scales, part.zeros]
        arrays = [array.contiguous() for array in given if isinstance(array, Tensor)]
        source = abi.Source(*(array.data_ptr() for array in arrays), first=weight.outputs, rows=part.shape[0])
        self._engine.run(abi.Program([abi.Pack(source, weight)]))
        weight.outputs += source.rows


def _in_whole_strips(
    parts: Iterable[Tensor | Quantized], inputs: int, dtype: torch.dtype
) -> Iterator[Tensor | Quantized]:
    """Plain rows come contiguous, in `dtype`, and as many as fill strips, but for the last."""
    left_over: list[Tensor] = []
    for part in parts:
        if part.shape[1] != inputs:
            raise ValueError(f"{tuple(part.shape)} does not fit into a matrix of {inputs} inputs")
        if isinstance(part, Quantized):
            yield from left_over
            yield _in_short_groups(part)
            left_over = []
            continue
        for piece in part.split(abi.padded(_SLICE_VALUES // inputs + 1)):
            rows = torch.cat([*left_over, piece.to(dtype)]) if left_over else piece.to(dtype).contiguous()
            whole = len(rows) // abi.ALIGN * abi.ALIGN
            left_over = [rows[whole:].clone()] if whole < len(rows) else []
            if whole:
                yield rows[:whole]
    yield from left_over


def _in_short_groups(part: Quantized) -> Quantized:
    outputs, columns = part.codes.shape
    groups = (outputs, -(-columns // part.group))
    # The kernels trust these shapes.
    if (
        part.group % BLOCK
        or (part.codes.dtype, part.scales.shape) != (torch.uint8, groups)
        or (isinstance(part.zeros, Tensor) and (part.zeros.dtype, part.zeros.shape) != (torch.uint8, groups))
        or columns != (part.inputs if part.order is None else len(part.order))
    ):
        raise ValueError(f"the arrays of an {part.code} matrix of {part.shape} do not fit groups of {part.group}")
    sizes = [blocks * BLOCK for blocks in range(1, _MOST_GROUP_BLOCKS + 1)]
    group = max(size for size in sizes if min(part.group, abi.padded(columns)) % size == 0)
    if group == part.group:
        return part
    sources = torch.arange(0, columns, group) // part.group
    zeros = part.zeros[:, sources] if isinstance(part.zeros, Tensor) else part.zeros
    return replace(part, scales=part.scales[:, sources], zeros=zeros, group=group)


def _describe(part: Quantized, first: int) -> Band:
    """A band of the part's form, with no outputs as yet."""
    order = None if part.order is None else part.order.to(torch.int32).contiguous()
    weight = abi.Weight(
        columns=part.codes.shape[1],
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
