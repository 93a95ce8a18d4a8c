"""Experts that are stored fused, in one tensor for a whole layer, as the tensors of single experts."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce

from torch import Tensor

from shardline.quantization.matrix import Quantized
from shardline.quantization.stored import BlockReader, BlockUnpacker, StoredQuantized, StoredTensor

_FUSED = re.compile(r"(.+\.experts)\.(gate_up_proj|up_proj|down_proj)(?:_(.+))?")
# Granite's releases store them as the weights of two modules.
_GRANITE = {
    "block_sparse_moe.input_linear.weight": "block_sparse_moe.experts.gate_up_proj",
    "block_sparse_moe.output_linear.weight": "block_sparse_moe.experts.down_proj",
}
# The end of a fused tensor's name, and what a linear layer calls that part.
_PARTS = {None: "weight", "scale_inv": "weight_scale_inv", "scale": "weight_scale"}


def unstack(tensors: Iterable[StoredTensor]) -> Iterator[StoredTensor]:
    """`experts.down_proj_bias` becomes `experts.0.down_proj.bias` and so on. Other tensors pass."""
    for tensor in tensors:
        usual = reduce(lambda name, names: name.replace(*names), _GRANITE.items(), tensor.name)
        if (fused := _FUSED.fullmatch(usual)) is None or len(tensor.shape) < 2:
            yield tensor
            continue
        for expert in range(tensor.shape[0]):
            name = f"{fused[1]}.{expert}.{fused[2]}.{_PARTS.get(fused[3], fused[3])}"
            yield replace(tensor.select(expert), name=name)


def gate_and_up(tensor: StoredTensor, interleaved: bool) -> tuple[StoredTensor, StoredTensor]:
    """Of a tensor with a row for each output of both: they alternate, or else the gate's come first."""
    half = tensor.shape[0] // 2
    gate, up = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
    return take_rows(tensor, gate), take_rows(tensor, up)


def split_gate_up(name: str, tensor: StoredTensor, interleaved: bool) -> Iterator[tuple[str, StoredTensor]]:
    """An expert's fused gate and up, each under its own name, stored or canonical. Other tensors pass."""
    if ".experts." in name and ".gate_up" in name and tensor.shape:
        names = (name.replace(".gate_up", half) for half in (".gate", ".up"))
        yield from zip(names, gate_and_up(tensor, interleaved), strict=True)
    else:
        yield name, tensor


def take_rows(tensor: StoredTensor, index: slice) -> StoredTensor:
    """If `index` has a step, the rows in between are read too."""
    kept = range(tensor.shape[0])[index]
    shape = (len(kept), *tensor.shape[1:])

    def covering(rows: range) -> range:
        return range(rows.start, min(rows.stop, tensor.shape[0]))

    def read(rows: slice = slice(None), *columns: slice) -> Tensor:
        ranges = (range(size)[own] for size, own in zip(shape[1:], columns, strict=False))
        return tensor.block(covering(kept[rows]), *ranges)[:: kept.step]

    part = replace(tensor, shape=shape, read=read, read_rows=BlockReader(read) if tensor.read_rows else None)
    if not (isinstance(tensor, StoredQuantized) and isinstance(part, StoredQuantized)):
        return part

    def unpack(rows: range, inputs: range) -> Quantized:
        return tensor.unpack_block(covering(kept[rows.start : rows.stop]), inputs).rows(slice(None, None, kept.step))

    packed_bytes = part.packed_bytes * len(kept) // tensor.shape[0]
    return replace(part, unpack=BlockUnpacker(unpack, shape[1]), packed_bytes=packed_bytes)
