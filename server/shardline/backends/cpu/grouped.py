"""Builds the arguments of grouped matmuls, in which each token goes through a few of many matrices.

`server/kernels/src/ops/grouped.rs` explains slots and groups.
"""

from collections.abc import Callable, Sequence
from ctypes import Array, Structure, addressof, c_size_t, sizeof
from itertools import accumulate, pairwise
from typing import Any

import torch

from shardline.backends.cpu import abi, bindings
from shardline.backends.cpu.adapter import ModuleIds
from shardline.backends.cpu.arena import Arena
from shardline.backends.cpu.inputs import Rows
from shardline.backends.cpu.packing import PackedWeight, same_input


class Slots:
    """The memory for `top_k` slots a token. Layers take turns in it, and it owns all that their operations point to."""

    def __init__(self, tokens: Rows, top_k: int, matrices: int, arena: Arena, modules: ModuleIds) -> None:
        self._count = tokens.most * top_k
        self._arena, self._modules = arena, modules
        self._kept: list[object] = []
        self._memory: dict[tuple[str, int, int], int] = {}
        self._group_count = c_size_t()
        self.chosen = arena.take(self._count, torch.int32).view(tokens.most, top_k)
        self._assignment = bindings.Assignment(
            tokens=addressof(tokens.struct),
            top_k=top_k,
            matrices=matrices,
            chosen=self.chosen.data_ptr(),
            slot_indices=self._take(self._count * torch.int32.itemsize),
            slots=self._take(self._count * sizeof(bindings.Slot)),
            groups=self._take(self._count * sizeof(bindings.Group)),
            group_count=addressof(self._group_count),
        )
        self.assignment = addressof(self._assignment)

    def matrix(self, name: str, width: int) -> bindings.Matrix:
        """A row for each slot."""
        return bindings.Matrix(data=self._rows(name, abi.padded(width)), width=width)

    def linear(
        self, x: bindings.Matrix, slot_input: bindings.SlotInput, weights: Sequence[PackedWeight], name: str
    ) -> bindings.GroupedLinear:
        """Its result is `matrix(name)`."""
        outputs, inputs = weights[0].outputs, weights[0].inputs
        parts = self._assignment.matrices if slot_input == bindings.SlotInput.PART else 1
        # The kernels trust these shapes.
        shapes = {(weight.outputs, parts * weight.inputs) for weight in weights}
        if len(weights) != self._assignment.matrices or shapes != {(outputs, x.width)}:
            raise ValueError(f"{len(weights)} matrices of {shapes} are not {self._assignment.matrices} for {x.width}")
        row_words = max(partition.weight.row_words for weight in weights for partition in weight.partitions)
        matrices = (bindings.GroupedMatrix * len(weights))()
        for matrix, weight in zip(matrices, weights, strict=True):
            bands = self._bands(weight, lambda index: self._rows("packed", row_words, index))
            matrix.bands, matrix.band_count = self._keep(bands), len(bands)
            matrix.module = self._modules.number(weight)
        return bindings.GroupedLinear(
            assignment=self.assignment,
            matrices=self._keep(matrices),
            inputs=inputs,
            row_words=row_words,
            x=x,
            slot_input=slot_input,
            out=self.matrix(name, outputs),
        )

    def sort(self, *linears: bindings.GroupedLinear) -> Structure:
        return bindings.SortSlots(assignment=self.assignment, row_words=max(linear.row_words for linear in linears))

    def run(self, linear: bindings.GroupedLinear, activate: bindings.Activate | None = None) -> list[Structure]:
        """The operations of one matmul, whose input `activate` may make."""
        pack = bindings.PackGrouped(linear=addressof(linear), activate=self._keep(activate) if activate else None)
        return [pack, linear, bindings.GroupedLora(linear=addressof(linear))]

    @staticmethod
    def _bands(weight: PackedWeight, packed_input: Callable[[int], int]) -> "Array[bindings.GroupedBand]":
        """All run at once, so each way to pack the input has memory of its own."""
        indices = accumulate((not same_input(*pair) for pair in pairwise(weight.partitions)), initial=0)
        bands = [
            bindings.GroupedBand(band=weight.band(partition), packed_input=packed_input(index))
            for partition, index in zip(weight.partitions, indices, strict=True)
        ]
        return (bindings.GroupedBand * len(bands))(*bands)

    def _rows(self, name: str, words: int, index: int = 0) -> int:
        if (key := (name, words, index)) not in self._memory:
            # One more row, for the kernels that read past the last.
            self._memory[key] = self._take((self._count + 1) * words * torch.float32.itemsize)
        return self._memory[key]

    def _take(self, size: int) -> int:
        return self._arena.take(size, torch.uint8).data_ptr()

    def _keep(self, value: "Structure | Array[Any]") -> int:
        self._kept.append(value)
        return addressof(value)
