"""The state slots of recurrent layers, and the kernel calls that read and write them."""

from ctypes import addressof, c_size_t

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shardline.backends.batch import Batch, Limits
from shardline.backends.cpu import abi, bindings, ffi
from shardline.backends.interface import ConvSettings, Decay, DeltaSettings, ScanSettings, StateShape

ffi.check_fields(bindings.StateRow, ("first", "tokens", "source"))
_NO_SLOT = -1


def state_bytes(shape: StateShape) -> int:
    return shape.layers * sum(_layer_values(shape)) * torch.float32.itemsize


def _layer_values(shape: StateShape) -> tuple[int, int]:
    """Of the convolution's history, and of the matrices that follow it."""
    return (shape.taps - 1) * abi.padded(shape.channels), shape.heads * shape.key_size * abi.padded(shape.value_size)


class StateSlots:
    """Owns all that its operations point to, except their activations. A slot is resident only once it is used."""

    def __init__(self, shape: StateShape, limits: Limits, memory: Tensor) -> None:
        self.shape = shape
        self._count = limits.state_slots
        self._memory = memory
        self._rows, self._row_count = (bindings.StateRow * limits.tokens)(), c_size_t()
        self._saves = np.zeros(limits.tokens, np.int32)
        self._kept: list[Tensor] = []

    def fill(self, batch: Batch) -> None:
        self._row_count.value = len(batch.rows)
        self._saves[: len(batch.tokens)] = _NO_SLOT
        for index, row in enumerate(batch.rows):
            source = _NO_SLOT if row.state.source is None else self._checked(row.state.source)
            self._rows[index] = row.first, row.size, source  # type: ignore[call-overload]  # ctypes makes the struct
            for tokens, slot in row.state.saves:
                self._saves[row.first + tokens - 1] = self._checked(slot)

    def causal_conv(self, x: bindings.Matrix, settings: ConvSettings, out: bindings.Matrix) -> bindings.CausalConv:
        padding = (0, abi.padded(out.width) - out.width)
        return bindings.CausalConv(
            x=x,
            column=settings.column,
            weight=self._keep(functional.pad(settings.weight, padding)),
            bias=self._keep(functional.pad(settings.bias, padding)),
            taps=self.shape.taps,
            silu=settings.silu,
            states=self._states(settings.layer, 0),
            out=out,
        )

    def gated_delta(
        self, qkv: bindings.Matrix, gates: bindings.Matrix, settings: DeltaSettings, out: bindings.Matrix
    ) -> bindings.GatedDelta:
        recurrence = self._recurrence(qkv, gates, settings.decay, settings.key_heads, settings.layer, out)
        keys = settings.key_heads * self.shape.key_size
        recurrence.query_column, recurrence.key_column, recurrence.value_column = 0, keys, 2 * keys
        return bindings.GatedDelta(recurrence=recurrence, beta_column=settings.beta_column)

    def selective_scan(
        self, xbc: bindings.Matrix, gates: bindings.Matrix, settings: ScanSettings, out: bindings.Matrix
    ) -> bindings.SelectiveScan:
        recurrence = self._recurrence(xbc, gates, settings.decay, settings.groups, settings.layer, out)
        keys, (least, most) = settings.groups * self.shape.key_size, settings.step_limits
        recurrence.value_column, recurrence.key_column, recurrence.query_column = 0, out.width, out.width + keys
        return bindings.SelectiveScan(
            recurrence=recurrence, skip=self._keep(settings.skip), least_step=least, most_step=most
        )

    def _recurrence(
        self, x: bindings.Matrix, gates: bindings.Matrix, decay: Decay, key_heads: int, layer: int, out: bindings.Matrix
    ) -> bindings.Recurrence:
        """Without the columns of `x` as yet."""
        return bindings.Recurrence(
            x=x,
            gates=gates,
            step_column=decay.column,
            step_bias=self._keep(decay.bias),
            rates=self._keep(decay.rates),
            heads=self.shape.heads,
            key_heads=key_heads,
            key_size=self.shape.key_size,
            value_size=self.shape.value_size,
            states=self._states(layer, _layer_values(self.shape)[0]),
            out=out,
        )

    def _states(self, layer: int, offset: int) -> bindings.States:
        layer_values = sum(_layer_values(self.shape))
        return bindings.States(
            rows=addressof(self._rows),
            row_count=addressof(self._row_count),
            saves=self._saves.ctypes.data,
            data=self._memory.data_ptr() + (layer * layer_values + offset) * torch.float32.itemsize,
            stride=self.shape.layers * layer_values,
        )

    def _checked(self, slot: int) -> int:
        """The kernels trust it."""
        if not 0 <= slot < self._count:
            raise ValueError(f"there is no state slot {slot} among {self._count}")
        return slot

    def _keep(self, values: Tensor) -> int:
        self._kept.append(values.contiguous())
        return self._kept[-1].data_ptr()
