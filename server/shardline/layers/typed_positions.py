"""BERT's embeddings of positions and of token types, summed into one table with a row for each pair of them."""

from dataclasses import replace

import numpy as np
from msgspec import Struct

from shardline.backends.batch import Batch
from shardline.backends.interface import Weight
from shardline.layers.parameters import ModuleSpec, Parameters


class TypedPositions(Struct, frozen=True):
    positions: int  # rows of their embedding
    types: int
    # RoBERTa's: this token has the position of its own number, and the others count on from there without it.
    padding_token: int | None = None

    @property
    def length(self) -> int:
        """Of the longest input."""
        return self.positions if self.padding_token is None else self.positions - self.padding_token - 1

    def modules(self, hidden_size: int) -> dict[str, ModuleSpec]:
        rows = {"positions": self.positions, "token_types": self.types}
        return {
            name: ModuleSpec((count, hidden_size), precision="full", adaptable=False) for name, count in rows.items()
        }

    def table(self, parameters: Parameters[Weight]) -> Weight:
        sums = parameters.read("token_types").float()[:, None] + parameters.read("positions").float()
        return parameters.pack(sums.flatten(0, 1).to(parameters.backend.dtype))

    def table_rows(self, batch: Batch) -> Batch:
        """With each token's row of the table for its position. Each of the batch's rows is a whole input."""
        rows = np.array(batch.positions)
        if self.padding_token is not None:
            counted = np.array(batch.tokens) != self.padding_token
            counts = [counted[row.first : row.first + row.size].cumsum() for row in batch.rows]
            rows = np.concatenate(counts) * counted + self.padding_token
        if batch.token_types:
            rows += np.minimum(batch.token_types, self.types - 1) * self.positions
        return replace(batch, positions=rows.tolist())
