"""The plan for an embedding model or a classifier: its head is set apart from its transformer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from shardline.checkpoint import mismatch
from shardline.checkpoint.names import unprefixed, unwrap
from shardline.checkpoint.pooler import LogitScore, Pooler
from shardline.checkpoint.source import Source
from shardline.checkpoint.storage import Storage, tensors_in
from shardline.errors import Problem
from shardline.models.pooling import PoolingModel
from shardline.quantization.stored import StoredTensor
from shardline.startup.plan import Plan

# What transformers' classes add to an encoder for its pretraining, or for a pooling that sentence-transformers ignores.
UNUSED_HEAD = re.compile(
    r"(cls|lm_head|head|predictions|sop_classifier|vocab_\w+|\w+_predictions|generator_lm_head|(\w+\.)?pooler)\."
    r"|(decoder|pooler)\.(weight|bias)$"
)
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Head:
    pooler: Pooler
    tensors: dict[str, StoredTensor]  # by the names that the pooler has for them

    def apply_to(self, plan: Plan) -> Plan:
        """`plan` is the transformer's."""
        tokens = [layer for layer in self.pooler.head if isinstance(layer, LogitScore)]
        if any(
            not 0 <= (token or 0) < plan.vocab_size for one in tokens for token in (one.true_token, one.false_token)
        ):
            raise Problem(
                f"The LogitScore module names a token beyond the {plan.vocab_size} of the model", "Correct it"
            )
        inner, shapes = plan.targets, self.pooler.tensor_shapes()

        def canonical(stored: str) -> str | None:
            name = unprefixed(stored)
            return name if name in shapes or name.startswith("pooler.") else inner.canonical(stored)

        # LoRA on every `dense` module also reaches BERT's pooler, which only its classifier runs.
        unused = set(inner.unused) | (
            {"pooler.dense"} if "pooler.dense.weight" not in shapes and self.is_apart else set()
        )
        return replace(
            plan,
            load=lambda: PoolingModel(plan.load(), self.pooler, self.tensors),
            weight_bytes=plan.weight_bytes + sum(tensor.held_bytes(torch.float32) for tensor in self.tensors.values()),
            targets=replace(
                inner, canonical=canonical, shapes={**inner.shapes, **shapes}, unused=unused, vocabulary=None
            ),
        )

    @property
    def is_apart(self) -> bool:
        """Whether the transformer gives hidden states, and so has no head of its own."""
        return self.pooler is not OWN_CLASSIFIER and not self.pooler.reads_logits


# For a class of transformers' that gives the labels' logits itself.
OWN_CLASSIFIER = Pooler(("lasttoken",))


def split_head(pooler: Pooler, storage: Storage, sources: Sequence[Source], headers_only: bool) -> tuple[Head, Storage]:
    """The head's tensors, and the storage without those and without the heads that are not used.

    A module with a folder of its own is read from the first of `sources` that has it.
    """
    expected = pooler.tensor_shapes()
    head = Head(pooler, {name: t for t in storage.tensors if (name := unprefixed(t.name)) in expected})
    for folder in pooler.folders:
        files = [f"{folder}/{name}" for name in _WEIGHT_FILES]
        for source, file in [(source, file) for source in sources for file in files if file in source.files][:1]:
            root = Path(source.name) if headers_only else source.fetch([file])
            head.tensors.update({f"{folder}.{t.name}": t for t in tensors_in(source, root, file)})
    found = head.tensors
    mismatch.check_fit(
        missing=expected.keys() - found.keys(),
        extra=found.keys() - expected.keys(),
        misshapen=[
            (name, t.shape, expected[name]) for name, t in found.items() if t.shape != expected.get(name, t.shape)
        ],
    )
    mismatch.check_plain_floats(found.values())
    others = [tensor for tensor in storage.tensors if unprefixed(tensor.name) not in expected]
    used = [tensor for tensor in others if not (head.is_apart and UNUSED_HEAD.match(unwrap(tensor.name)))]
    # In float32 the kernels round no activation, so quantized weights would be no faster than plain ones.
    dtype = torch.bfloat16 if storage.rounding and storage.dtype == torch.float32 else storage.dtype
    return head, replace(storage, tensors=used, dtype=dtype)
