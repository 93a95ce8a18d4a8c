"""Matrices of one shape that are multiplied in one launch: a layer's experts, or its heads."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardline.backends.cuda.kernels.grouped import Assignment, Table, grouped_matmul, table_words
from shardline.backends.cuda.kernels.matmul import Tiling
from shardline.backends.cuda.weights import Matrix, Part, format_of


class MatrixGroup:
    """Holds addresses, and copies no weight. As a rule all parts are alike; each other kind costs one more launch."""

    def __init__(self, matrices: Sequence[Matrix], modules: Sequence[int], device: torch.device) -> None:
        self.matrices = matrices
        self.shape = matrices[0].shape
        self.modules = torch.tensor(modules, device=device)  # as adapters number them
        self.module_bits = sum(1 << module for module in set(modules))
        kinds: dict[tuple[int, object], dict[int, tuple[Part, Tensor | None]]] = {}
        for index, matrix in enumerate(matrices):
            if matrix.shape != self.shape:
                raise ValueError(f"matrices of {matrix.shape} and {self.shape} cannot be grouped")
            column = 0
            for part, bias in zip(matrix.parts, matrix.biases, strict=True):
                kinds.setdefault((column, (len(part), format_of(part), bias is None)), {})[index] = part, bias
                column += len(part)
        self.kind = len(matrices), self.shape, frozenset(kinds)  # groups of one kind run the same compiled kernels
        self._tables = []
        for (column, _), parts in kinds.items():
            words = [table_words(*parts.get(index, (None, None))) for index in range(len(matrices))]
            self._tables.append(Table(torch.tensor(words, device=device), *next(iter(parts.values())), column))

    def multiply(self, x: Tensor, assignment: Assignment, tiling: Tiling) -> Tensor:
        """`x` has a row for each token, or for each of the assignment's rows, as the result does."""
        out = x.new_empty(assignment.tokens * assignment.per_token, self.shape[0])
        for table in self._tables if assignment.tokens else ():
            grouped_matmul(x, table, assignment, out, tiling)
        return out
