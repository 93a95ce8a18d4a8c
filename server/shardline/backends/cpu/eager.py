"""Single operations on the kernels, for a model whose forward pass is torch's and cannot be recorded."""

from collections.abc import Callable, Sequence
from ctypes import Structure, addressof
from functools import cache, partial

import torch
from torch import Tensor

from shardline.backends.cpu import abi, bindings
from shardline.backends.cpu.arena import Arena
from shardline.backends.cpu.bidirectional import QueryRuns
from shardline.backends.cpu.packing import PackedWeight
from shardline.backends.interface import BidirectionalSettings

_MOST_ROWS = 256
_ROWS_PER_TASK = 8


class EagerMatmuls:
    """They run one at a time, and so share their buffers."""

    def __init__(self, engine: abi.Engine) -> None:
        self._engine = engine
        self._rows = bindings.Rows()
        self._kept: list[abi.Program] = []
        self._buffer = cache(partial(_new_buffer, Arena()))

    def matmul(self, weight: PackedWeight) -> Callable[[Tensor], Tensor]:
        inputs, outputs = self._buffer("inputs", weight.inputs), self._buffer("outputs", weight.outputs)
        rows = addressof(self._rows)
        x, out = (bindings.Matrix(data=one.data_ptr(), rows=rows, width=one.shape[1]) for one in (inputs, outputs))
        operations: list[Structure] = []
        for partition in weight.partitions:
            packed = self._buffer("packed", 2 * abi.padded(partition.weight.columns)).data_ptr()
            pack = bindings.PackInput(x=x, weight=partition.weight, packed_input=packed)
            self._kept.append(fused := abi.Program([pack], bindings.ROW_OPERATIONS))
            operations.append(bindings.FusedRows(ops=fused.address, count=1, rows=rows, rows_per_task=_ROWS_PER_TASK))
            operations.append(bindings.Linear(packed_input=packed, band=weight.band(partition), out=out))
        # The program holds bare addresses, so `weight` stays with it.
        return partial(self._run, abi.Program(operations), weight, inputs, outputs)

    def _run(self, program: abi.Program, weight: PackedWeight, inputs: Tensor, outputs: Tensor, x: Tensor) -> Tensor:
        rows = x.reshape(-1, weight.inputs)
        result = x.new_empty(len(rows), weight.outputs)
        for first in range(0, len(rows), _MOST_ROWS):
            count = self._rows.count = min(_MOST_ROWS, len(rows) - first)
            inputs[:count] = rows[first : first + count]
            self._engine.run(program)
            result[first : first + count] = outputs[:count]
        return result.view(*x.shape[:-1], weight.outputs)


def attend(
    engine: abi.Engine, q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int], scale: float, window: int | None = None
) -> Tensor:
    """As `EagerBackend.attend`. Float32 heads that lie side by side are read where they are."""
    (tokens, heads, size), kv_heads = q.shape, k.shape[1]
    # The kernel trusts these sizes.
    if not k.shape == v.shape == (sum(lengths), kv_heads, size) or len(k) != tokens or heads % kv_heads:
        raise ValueError(f"{q.shape}, {k.shape} and {v.shape} do not fit sequences of {sum(lengths)} tokens")
    floats = [x if x.stride()[1:] == (size, 1) else x.contiguous() for x in (q.float(), k.float(), v.float())]
    result = torch.empty(tokens, abi.padded(heads * size), dtype=torch.float32)
    rows, runs = bindings.Rows(count=tokens), QueryRuns(tokens)
    runs.fill(lengths)
    operation = runs.attention(
        (bindings.Heads(data=x.data_ptr(), stride=x.stride(0)) for x in floats),
        None,
        BidirectionalSettings(heads, kv_heads, size, scale, window),
        bindings.Matrix(data=result.data_ptr(), rows=addressof(rows), width=heads * size),
    )
    engine.run(abi.Program([operation]))
    return result[:, : heads * size].unflatten(1, (heads, size)).to(q.dtype)


def _new_buffer(arena: Arena, _role: str, width: int) -> Tensor:
    # One more row, for the kernels that read past the last.
    return arena.take((_MOST_ROWS + 1) * abi.padded(width), torch.float32).view(_MOST_ROWS + 1, -1)[:, :width]
