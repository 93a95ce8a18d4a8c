"""Copies a matrix's parts into the kernels' layouts. Quantized ones stay as narrow as they came."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from shardline.backends.cpu import abi, bindings
from shardline.backends.cpu.arena import Arena
from shardline.backends.cpu.bindings import ALIGN, ROTATED_GROUP, STREAMS, WeightType
from shardline.backends.packing import PackPlain
from shardline.quantization.matrix import BLOCK, K_BLOCKS, Quantized

# Rows are converted a slice at a time, so that no second copy of a large tensor exists.
_SLICE_VALUES = 1 << 22
_ROTATED = (WeightType.ROTATED_INT8, WeightType.ROTATED_INT12)
# Packed bfloat16 pays while fewer than one weight in so many is an outlier.
_WEIGHTS_PER_OUTLIER = 200
# An outlier's index has 24 bits.
_MAX_PACKED_BF16_COLUMNS = 2**24 // ALIGN
# A longer group is cut up, and its scale repeated, so that the streams alternate often enough.
_MOST_GROUP_BLOCKS = 4
_NVFP4_GROUP = BLOCK // 2
# The kernels read these from a `Quantized`.
_ARRAYS = ("scales", "zeros", "minimum_scales", "block_scales", "minimums")


@dataclass(frozen=True)
class Partition:
    """Consecutive outputs of one format."""

    weight: bindings.Weight
    first: int
    order: Tensor | None  # owns `weight.order`


@dataclass(frozen=True, eq=False)
class PackedWeight:
    partitions: list[Partition]
    outputs: int
    inputs: int
    bias: Tensor | None  # float32, padded

    def band(self, partition: Partition) -> bindings.Band:
        bias = None if self.bias is None else self.bias.data_ptr()
        return bindings.Band(weight=partition.weight, bias=bias, first=partition.first)


class Packer:
    """Owns the memory of all that it has packed."""

    def __init__(self, engine: abi.Engine, dtype: torch.dtype) -> None:
        self._engine = engine
        self._dtype = dtype
        # Without a skew, all would compete for the same sets of the cache.
        self._streams = [Arena(skew_lines=17 * index) for index in range(STREAMS)]
        self._kept: list[object] = []
        self._scales = Arena()

    def pack(self, parts: Iterable[Tensor | Quantized], shape: tuple[int, int], bias: Tensor | None) -> PackedWeight:
        return self.pack_as(WeightType.ROTATED_INT12, parts, shape, bias)

    @property
    def pack_int8(self) -> PackPlain[PackedWeight] | None:
        return partial(self.pack_as, WeightType.ROTATED_INT8) if self._engine.has(WeightType.ROTATED_INT8) else None

    def pack_as(
        self, preferred: WeightType, parts: Iterable[Tensor | Quantized], shape: tuple[int, int], bias: Tensor | None
    ) -> PackedWeight:
        """Plain parts get the `preferred` type if the engine has it, and else keep their values."""
        outputs, inputs = shape
        partitions: list[Partition] = []
        codebooks = np.zeros(outputs // ALIGN, np.dtype(bindings.Codebook))  # for each N-block in packed bfloat16
        first = 0
        for part in _in_whole_n_blocks(parts, inputs, self._dtype):
            if first + part.shape[0] > outputs:
                raise ValueError(f"{tuple(part.shape)} does not fit into {shape} from row {first}")
            if isinstance(part, Quantized):
                partition = _describe(part, first)
            elif self._engine.has(preferred):
                partition = Partition(bindings.Weight(columns=inputs, weight_type=preferred), first, None)
            else:
                own_codebooks = codebooks[first // ALIGN :]
                # Once a part is plain, so are all later ones: each partition costs a barrier.
                packs = all(
                    partition.weight.weight_type == WeightType.PACKED_BF16 for partition in partitions
                ) and self._build_codebooks(part, own_codebooks)
                weight_type = WeightType.PACKED_BF16 if packs else WeightType.DENSE
                weight = bindings.Weight(columns=inputs, weight_type=weight_type, codebooks=own_codebooks.ctypes.data)
                partition = Partition(weight, first, None)
            if not partitions or not _same_format(partition, partitions[-1]):
                self._close(partitions)
                # Room for all later parts, which are nearly always like this one.
                self._open(partition.weight, outputs - first)
                partitions.append(partition)
            self._append(partitions[-1].weight, part)
            first += part.shape[0]
        self._close(partitions)
        self._kept.append(codebooks)
        if first != outputs:
            raise ValueError(f"{first} rows do not fill {shape}")
        padding = (0, abi.padded(outputs) + ALIGN - outputs)
        return PackedWeight(partitions, outputs, inputs, None if bias is None else functional.pad(bias, padding))

    def _build_codebooks(self, part: Tensor, codebooks: NDArray[np.void]) -> bool:
        """Whether to keep `part` in packed bfloat16. If so, its leading `codebooks` are ready."""
        rows, columns = part.shape
        whole = rows % ALIGN == columns % ALIGN == 0 and columns <= _MAX_PACKED_BF16_COLUMNS
        if not (self._engine.has(WeightType.PACKED_BF16) and whole):
            return False
        codebooks = codebooks[: rows // ALIGN]
        build = bindings.BuildCodebooks(
            values=part.data_ptr(), n_blocks=len(codebooks), columns=columns, codebooks=codebooks.ctypes.data
        )
        self._engine.run(abi.Program([build]))
        counts = codebooks["count"]
        if counts.sum() * _WEIGHTS_PER_OUTLIER > part.numel():
            return False
        self._kept.append(outliers := np.empty(counts.sum() + 1, np.uint32))
        codebooks["outliers"] = outliers.ctypes.data + outliers.itemsize * (counts.cumsum() - counts)
        return True

    def _open(self, weight: bindings.Weight, most_outputs: int) -> None:
        self._engine.lay_out(weight)
        weight.streams[:] = [stream.reserve(_stream_bytes(weight, most_outputs)) for stream in self._streams]
        if weight.weight_type in _ROTATED:
            groups = abi.padded(most_outputs) * -(-weight.columns // ROTATED_GROUP)
            weight.group_scales = self._scales.take(groups, torch.bfloat16).data_ptr()

    def _close(self, partitions: list[Partition]) -> None:
        for stream in self._streams if partitions else ():
            stream.take(_stream_bytes(partitions[-1].weight, partitions[-1].weight.outputs), torch.uint8)

    def _append(self, weight: bindings.Weight, part: Tensor | Quantized) -> None:
        given = {"values": part}
        if isinstance(part, Quantized):
            given = {"values": part.codes} | {name: getattr(part, name) for name in _ARRAYS}
        elif weight.weight_type in _ROTATED:
            given = {"values": part.float()}
        arrays = {name: array.contiguous() for name, array in given.items() if isinstance(array, Tensor)}
        source = bindings.SourceRows(first=weight.outputs, rows=part.shape[0])
        for name, array in arrays.items():
            setattr(source, name, array.data_ptr())
        self._engine.run(abi.Program([bindings.PackWeight(source=source, weight=weight)]))
        weight.outputs += source.rows


def _stream_bytes(weight: bindings.Weight, outputs: int) -> int:
    chunks = abi.padded(outputs) // ALIGN * weight.chunks
    return -(-chunks // STREAMS) * weight.chunk_bytes


def _in_whole_n_blocks(
    parts: Iterable[Tensor | Quantized], inputs: int, dtype: torch.dtype
) -> Iterator[Tensor | Quantized]:
    """Plain rows come contiguous, in `dtype`, and as many as fill N-blocks, but for the last."""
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
            whole = len(rows) // ALIGN * ALIGN
            left_over = [rows[whole:].clone()] if whole < len(rows) else []
            if whole:
                yield rows[:whole]
    yield from left_over


def _in_short_groups(part: Quantized) -> Quantized:
    outputs, columns = part.codes.shape
    groups = (outputs, -(-columns // part.group))
    # The kernels trust these shapes.
    if (
        (part.group % BLOCK and (part.code, part.group) != ("fp4", _NVFP4_GROUP))
        or (part.codes.dtype, part.scales.shape) != (torch.uint8, groups)
        or (isinstance(part.zeros, Tensor) and (part.zeros.dtype, part.zeros.shape) != (torch.uint8, groups))
        or columns != (part.inputs if part.order is None else len(part.order))
    ):
        raise ValueError(f"the arrays of an {part.code} matrix of {part.shape} do not fit groups of {part.group}")
    if part.factor != 1 and part.code != "fp4":
        raise ValueError(f"an {part.code} matrix cannot have a factor")
    if part.code == "fp4" and (isinstance(part.zeros, Tensor) or part.zeros):
        raise ValueError("an fp4 matrix cannot have zeros")
    if part.code == "int5" and isinstance(part.zeros, Tensor):
        raise ValueError("an int5 matrix cannot have a zero for each group")
    if part.code in K_BLOCKS:
        _check_k_quant(part)
        return part
    sizes = [blocks * BLOCK for blocks in range(1, _MOST_GROUP_BLOCKS + 1)]
    group = max((size for size in sizes if min(part.group, abi.padded(columns)) % size == 0), default=_NVFP4_GROUP)
    if group == part.group:
        return part
    sources = torch.arange(0, columns, group) // part.group
    zeros = part.zeros[:, sources] if isinstance(part.zeros, Tensor) else part.zeros
    return replace(part, scales=part.scales[:, sources], zeros=zeros, group=group)


def _check_k_quant(part: Quantized) -> None:
    outputs, columns = part.codes.shape
    integers, floats = (torch.int8, (outputs, columns // K_BLOCKS[part.code])), (torch.float16, part.scales.shape)
    arrays = [(part.scales, floats), (part.block_scales, integers)]
    if part.code != "q6_k":
        arrays += [(part.minimum_scales, floats), (part.minimums, integers)]
    fit = all(array is not None and (array.dtype, array.shape) == form for array, form in arrays)
    if not fit or columns % BLOCK or isinstance(part.zeros, Tensor) or (part.zeros and part.code != "q6_k"):
        raise ValueError(f"the arrays of a {part.code} matrix of {part.shape} do not fit its blocks")


def _describe(part: Quantized, first: int) -> Partition:
    """A partition of the part's format, with no outputs as yet."""
    order = None if part.order is None else part.order.to(torch.int32).contiguous()
    weight = bindings.Weight(
        columns=part.codes.shape[1],
        order=None if order is None else order.data_ptr(),
        group=part.group,
        weight_type=WeightType.FP4_GROUP16 if part.group == _NVFP4_GROUP else WeightType[part.code.upper()],
        scales=abi.DTYPES[part.scales.dtype],
        zero=-1 if isinstance(part.zeros, Tensor) else part.zeros,
        factor=part.factor,
    )
    return Partition(weight, first, order)


def _same_format(one: Partition, other: Partition) -> bool:
    formats = [(w.group, w.scales, w.factor) for w in (one.weight, other.weight)]
    return formats[0] == formats[1] and same_input(one, other)


def same_input(one: Partition, other: Partition) -> bool:
    """Whether both take their input packed in the same way."""
    formats = [(w.weight_type, w.columns, w.zero) for w in (one.weight, other.weight)]
    if one.order is None or other.order is None:
        return formats[0] == formats[1] and one.order is other.order
    return formats[0] == formats[1] and torch.equal(one.order, other.order)
