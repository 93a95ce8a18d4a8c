"""Adapters that were trained after `resize_token_embeddings`, and so have a vocabulary of another size.

The served embedding and head have spare rows, which such an adapter fills with its own. A sequence samples only from
the logits of its own vocabulary, so it never sees another adapter's tokens.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from shardline.errors import Problem
from shardline.lora.module import ModuleAdapter

# The axis that has an entry for each token.
_TOKEN_AXES = {"weight": 0, "b": 0, "embedding_a": 1}


@dataclass(frozen=True)
class Vocabulary:
    """A model's, if adapters can resize it."""

    embedding: str  # canonical modules
    head: str
    size: int
    head_bias: bool
    spare: int | None = None  # rows beyond `size`; `None` while that is still to be chosen

    def resize(self, modules: Mapping[str, ModuleAdapter], name: str) -> tuple[dict[str, ModuleAdapter], int]:
        """The adapter's modules in the shapes that it was trained with, and its vocabulary's size."""
        own = {module: modules[module] for module in (self.embedding, self.head) if module in modules}
        stated = (
            tensor.shape[_TOKEN_AXES[role]]
            for adapter in own.values()
            for role, tensor in adapter.tensors.items()
            if role in _TOKEN_AXES and len(tensor.shape) == 2 and tensor.count
        )
        size = max(stated, default=max([self.size, *(row + 1 for adapter in own.values() for row in adapter.rows)]))
        if size > self.size:
            self._check_added(own, size - self.size, name)
        served = max(size, self.size + (self.spare or 0))
        resized = {
            key: replace(value, shape=(size, *value.shape[1:]), served_rows=served) for key, value in own.items()
        }
        return dict(modules) | resized, size

    def _check_added(self, own: Mapping[str, ModuleAdapter], added: int, name: str) -> None:
        for module, what in ((self.embedding, "embedding"), (self.head, "output head")):
            adapter = own.get(module)
            tensors, rows = (adapter.tensors, adapter.rows) if adapter else ({}, ())
            has_rows = "weight" in tensors or len({row for row in rows if row >= self.size}) == added
            if not has_rows or (module == self.head and self.head_bias and "bias" not in tensors):
                raise Problem(
                    f"The adapter {name} adds {added} tokens, but lacks their rows of the {what}",
                    "Save it with `save_embedding_layers=True`, or serve it on the resized model",
                )
        if self.spare is not None and added > self.spare:
            raise Problem(
                f"The adapter {name} adds {added} tokens, and this server has room for {self.spare}",
                f"Start it with --max-added-tokens {added}",
            )
