"""Single operations on the kernels, for a model whose forward pass is torch's and cannot be recorded."""

from collections.abc import Callable, Sequence
from ctypes import Structure, addressof
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from shardline.backends.cpu import abi, bindings
from shardline.backends.cpu.arena import Arena
from shardline.backends.cpu.bidirectional import QueryRuns
from shardline.backends.cpu.bindings import ALIGN
from shardline.backends.cpu.packing import PackedWeight
from shardline.backends.interface import BidirectionalSettings

_MOST_ROWS = 288  # whole tiles of every format, for two threads
_ROWS_PER_TASK = 8

# Gives a float32 tensor of that shape, with any values.
Allocate = Callable[[Sequence[int]], Tensor]


def _allocate(shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


class _Matmul(NamedTuple):
    weight: PackedWeight  # the program holds bare addresses, so their owner stays with it
    program: abi.Program
    inputs: list[bindings.Matrix]  # within the program's operations, as are the outputs
    outputs: list[bindings.Matrix]


class EagerMatmuls:
    """They run one at a time, and so share their buffers. Float32 rows without padding need none."""

    def __init__(self, engine: abi.Engine, allocate: Allocate = _allocate) -> None:
        self._engine = engine
        self._allocate = allocate
        self._rows = bindings.Rows()
        self._kept: list[abi.Program] = []
        self._buffer = cache(partial(_new_buffer, Arena()))

    def matmul(self, weight: PackedWeight) -> Callable[[Tensor], Tensor]:
        rows = addressof(self._rows)
        x, out = (bindings.Matrix(rows=rows, width=width) for width in (weight.inputs, weight.outputs))
        operations: list[Structure] = []
        inputs, outputs = [], []
        for partition in weight.partitions:
            packed = self._buffer("packed", 2 * abi.padded(partition.weight.columns)).data_ptr()
            pack = bindings.PackInput(x=x, weight=partition.weight, packed_input=packed)
            linear = bindings.Linear(packed_input=packed, band=weight.band(partition), out=out)
            self._kept.append(fused := abi.Program([pack], bindings.ROW_OPERATIONS))
            operations += (
                bindings.FusedRows(ops=fused.address, count=1, rows=rows, rows_per_task=_ROWS_PER_TASK),
                linear,
            )
            inputs.append(pack.x)
            outputs.append(linear.out)
        return partial(self._run, _Matmul(weight, abi.Program(operations), inputs, outputs))

    def _run(self, matmul: _Matmul, x: Tensor) -> Tensor:
        inputs, outputs, is_float32 = matmul.weight.inputs, matmul.weight.outputs, x.dtype == torch.float32
        if x.shape[-1] != inputs:
            raise ValueError(f"{tuple(x.shape)} does not fit a matrix of {inputs} inputs")
        rows = x.reshape(-1, inputs)
        result = self._allocate((len(rows), outputs)) if is_float32 else x.new_empty(len(rows), outputs)
        reads = is_float32 and inputs % ALIGN == 0 and rows.is_contiguous()
        writes = is_float32 and outputs % ALIGN == 0
        source = rows if reads else self._buffer("inputs", inputs)
        target = result if writes else self._buffer("outputs", outputs)
        for first in range(0, len(rows), _MOST_ROWS):
            count = self._rows.count = min(_MOST_ROWS, len(rows) - first)
            if not reads:
                source[:count] = rows[first : first + count]
            for matrix in matmul.inputs:
                matrix.data = source.data_ptr() + reads * first * inputs * source.itemsize
            for matrix in matmul.outputs:
                matrix.data = target.data_ptr() + writes * first * outputs * target.itemsize
            self._engine.run(matmul.program)
            if not writes:
                result[first : first + count] = target[:count]
        return result.view(*x.shape[:-1], outputs)


def attend(
    engine: abi.Engine,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Sequence[int],
    scale: float,
    window: int | None = None,
    seen: Sequence[int] | None = None,
    allocate: Allocate = _allocate,
) -> Tensor:
    """As `EagerBackend.attend`. Float32 heads that lie side by side are read where they are.

    `seen` is how many of each sequence's first keys are not padding.
    """
    (tokens, heads, size), kv_heads = q.shape, k.shape[1]
    # The kernel trusts these sizes.
    if not k.shape == v.shape == (sum(lengths), kv_heads, size) or len(k) != tokens or heads % kv_heads:
        raise ValueError(f"{q.shape}, {k.shape} and {v.shape} do not fit sequences of {sum(lengths)} tokens")
    floats = [x if x.stride()[1:] == (size, 1) else x.contiguous() for x in (q.float(), k.float(), v.float())]
    result = allocate((tokens, abi.padded(heads * size)))
    rows, runs = bindings.Rows(count=tokens), QueryRuns(tokens)
    runs.fill(lengths, seen)
    operation = runs.attention(
        (bindings.Heads(data=x.data_ptr(), stride=x.stride(0)) for x in floats),
        None,
        BidirectionalSettings(heads, kv_heads, size, scale, window),
        bindings.Matrix(data=result.data_ptr(), rows=addressof(rows), width=heads * size),
    )
    engine.run(abi.Program([operation]))
    return torch.unflatten(result[:, : heads * size], 1, (heads, size)).to(q.dtype)


def _new_buffer(arena: Arena, _role: str, width: int) -> Tensor:
    # One more row, for the kernels that read past the last.
    return arena.take((_MOST_ROWS + 1) * abi.padded(width), torch.float32).view(_MOST_ROWS + 1, -1)[:, :width]
