"""The kernels for a vision tower: single operations on float32 tensors of thousands of rows, beside the steps."""

import math
from collections.abc import Callable, Iterable, Sequence
from ctypes import Structure, addressof
from functools import partial

import torch
from torch import Tensor

from shardline.backends.cpu import abi, bindings
from shardline.backends.cpu.adapter import norm_weights
from shardline.backends.cpu.arena import Recycler
from shardline.backends.cpu.bindings import ALIGN
from shardline.backends.cpu.eager import EagerMatmuls, attend
from shardline.backends.cpu.packing import Packer
from shardline.backends.interface import Activation, Norm
from shardline.backends.packing import pack_stored
from shardline.quantization.matrix import Quantized
from shardline.quantization.stored import StoredTensor

_VALUES_PER_TASK = 1 << 14


class TowerKernels:
    """It has threads of its own, so that steps go on meanwhile. For one caller at a time.

    An operation gives `None` for tensors that do not lie as the kernels need them.
    """

    def __init__(self, level: str, dtype: torch.dtype, threads: int) -> None:
        self.threads = threads
        self.memory = Recycler()
        self._engine = abi.Engine(level, dtype, threads)
        self._packer = Packer(self._engine, dtype)
        self._matmuls = EagerMatmuls(self._engine, self.memory.empty)

    def linear(
        self, parts: Iterable[Tensor | Quantized], shape: tuple[int, int], bias: Tensor | None
    ) -> Callable[[Tensor], Tensor]:
        return partial(self._multiply, self._matmuls.matmul(self._packer.pack(parts, shape, bias)))

    def stored_linear(self, matrix: StoredTensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        return partial(self._multiply, self._matmuls.matmul(pack_stored(self._packer, [matrix], bias)))

    def _multiply(self, matmul: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """A method, so that the packer's memory lives as long as the matmul."""
        return matmul(x)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, length: int, keys: Sequence[int], scale: float) -> Tensor:
        """Sequences of one `length`, each of which sees so many of its first `keys`. All are [tokens, heads, size]."""
        return attend(self._engine, q, k, v, [length] * len(keys), scale, None, keys, self.memory.empty)

    def add(self, x: Tensor, y: Tensor) -> Tensor | None:
        return self._by_rows([x, y], _any_width(x), lambda x, y, out: bindings.Add(x=x, y=y, out=out))

    def activate(self, x: Tensor, function: Activation) -> Tensor | None:
        code = bindings.Activation[function.upper()]
        return self._by_rows([x], _any_width(x), lambda x, out: bindings.Activate(x=x, function=code, out=out))

    def norm(self, x: Tensor, norm: Norm) -> Tensor | None:
        kept: list[object] = []
        weights, size = norm_weights(norm, 0, kept), len(norm.weight)
        return self._by_rows([x], size, lambda x, out: bindings.Norm(x=x, weights=weights, group_size=size, out=out))

    def _by_rows(self, inputs: Sequence[Tensor], width: int, make: Callable[..., Structure]) -> Tensor | None:
        shape = inputs[0].shape
        if width % ALIGN or not all(
            x.shape == shape and x.dtype == torch.float32 and x.is_contiguous() for x in inputs
        ):
            return None
        out, rows = self.memory.empty(shape), bindings.Rows(count=shape.numel() // width)
        matrices = (bindings.Matrix(data=x.data_ptr(), rows=addressof(rows), width=width) for x in (*inputs, out))
        program = abi.Program([make(*matrices)], bindings.ROW_OPERATIONS)
        per_task = -(-_VALUES_PER_TASK // width)
        fused = bindings.FusedRows(ops=program.address, count=1, rows=addressof(rows), rows_per_task=per_task)
        self._engine.run(abi.Program([fused]))
        return out


def _any_width(x: Tensor) -> int:
    """For an operation that takes each value alone."""
    return math.gcd(x.numel(), _VALUES_PER_TASK)
