"""Matches a checkpoint's tensors with those that a native spec expects."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from loguru import logger
from torch import Tensor

from shardline.checkpoint import mismatch
from shardline.checkpoint.cut import Cut
from shardline.checkpoint.formats import StoredTensor
from shardline.checkpoint.names import Names, is_derived, is_vision
from shardline.checkpoint.quantization.rounding import rounded
from shardline.checkpoint.quantization.stored import StoredQuantized
from shardline.checkpoint.spec import ModelSpec, Shape
from shardline.checkpoint.storage import Storage
from shardline.quantized import Code, Quantized

_EMBED, _HEAD, _HEAD_BIAS = "text.embed.weight", "text.head.weight", "text.head.bias"


@dataclass(frozen=True)
class Weights:
    """Exactly the spec's tensors, by canonical name; but without a head if that is the embedding."""

    tensors: Mapping[str, StoredTensor]
    tied_twin: bool = False  # the config ties the head, yet both are stored

    def held_bytes(self, dtype: torch.dtype) -> int:
        held = (tensor for name, tensor in self.tensors.items() if not (self.tied_twin and name == _HEAD))
        return sum(tensor.held_bytes(dtype) for tensor in held)

    def read(self, name: str) -> Tensor:
        """Plain values, even of a quantized matrix."""
        return self.tensors[name].read()

    def parts(self, name: str) -> Iterator[Tensor | Quantized]:
        """A matrix as `Backend.pack` takes it."""
        tensor = self.tensors[name]
        if isinstance(tensor, StoredQuantized):
            yield tensor.unpack(range(tensor.shape[0]))
        else:
            yield from tensor.pieces(range(tensor.shape[0]))

    def sliced(self, cuts: Mapping[str, Cut]) -> "Weights":
        tensors = {name: cuts[name].of(tensor) if name in cuts else tensor for name, tensor in self.tensors.items()}
        return replace(self, tensors=tensors)

    def rounded(self, code: Code) -> "Weights":
        """Quantizes the language model's matrices. Errors cost most in the embedding, the head and the values."""
        tensors = dict(self.tensors)
        for name, tensor in self.tensors.items():
            if name.startswith("text.") and len(tensor.shape) == 2 and name != "text.positions.weight":
                tensors[name] = rounded(
                    tensor, code, sensitive=name in (_EMBED, _HEAD) or name.endswith(".attn.v.weight")
                )
        return replace(self, tensors=tensors)

    def without_twin(self) -> "Weights":
        """Drops a stored head that is the tied embedding again. One that differs is used, as transformers does."""
        if not self.tied_twin:
            return self
        embed, head = self.tensors[_EMBED], self.tensors[_HEAD]
        rows = range(head.shape[0])
        if embed.shape == head.shape and all(map(torch.equal, embed.pieces(rows), head.pieces(rows))):
            return Weights({name: tensor for name, tensor in self.tensors.items() if name != _HEAD})
        logger.warning("config.json ties the output head to the embedding, but the stored head differs; using it")
        return Weights(self.tensors)


def match_weights(
    spec: ModelSpec, names: Names, storage: Storage, tokenizer_size: int, tower: Mapping[str, Shape]
) -> tuple[ModelSpec, Weights]:
    """`tower` is what a vision tower expects. Without one, such tensors are passed over."""
    found, extra = _by_canonical_name(names, storage, {**spec.tensor_shapes(), **tower})
    if not tower and (unused := [name for name in extra if is_vision(name)]):
        logger.warning(f"config.json describes a text model, so {len(unused)} vision tensors are not loaded")
        extra = [name for name in extra if not is_vision(name)]
    if spec.tied_head and _EMBED not in found and _HEAD in found:
        found[_EMBED] = found.pop(_HEAD)  # of two tensors that share memory, safetensors keeps either
    if _EMBED in found and found[_EMBED].shape:
        vocab_size = mismatch.served_vocabulary(
            spec.vocab_size, found[_EMBED].shape[0] - spec.extra_embeddings, tokenizer_size
        )
        spec = replace(spec, vocab_size=vocab_size)
    expected = {**spec.tensor_shapes(), **tower}
    for name in found.keys() & {_EMBED, _HEAD, _HEAD_BIAS}:
        found[name] = _first_rows(found[name], expected[name][0])

    has_twin = spec.tied_head and _HEAD in found and _HEAD_BIAS not in found
    has_twin = has_twin and type(found[_HEAD]) is type(found[_EMBED])  # quantizing one of the two unties them
    if spec.tied_head and _HEAD not in found:
        if _HEAD_BIAS in expected and _EMBED in found:
            found[_HEAD] = found[_EMBED]  # with a bias of its own, it is packed on its own
        else:
            del expected[_HEAD]
    mismatch.check_fit(
        missing=[names.stored(name) for name in expected.keys() - found.keys()],
        extra=extra,
        misshapen=[(t.name, t.shape, expected[name]) for name, t in found.items() if t.shape != expected[name]],
    )
    mismatch.check_plain_floats(found.values())
    weights = Weights(found, has_twin)
    return spec, weights.rounded(storage.rounding) if storage.rounding else weights


def _by_canonical_name(
    names: Names, storage: Storage, expected: Mapping[str, object]
) -> tuple[dict[str, StoredTensor], list[str]]:
    found: dict[str, StoredTensor] = {}
    extra = {}
    for tensor in storage.tensors:
        name = names.canonical(tensor.name)
        if name == _HEAD and name in found:
            continue  # saved under both the old and the new layout's name
        if name is not None and name in expected and name not in found:
            is_transposed = names.transposed and name.startswith("text.layers.") and len(tensor.shape) == 2
            found[name] = tensor.transposed() if is_transposed and not tensor.upright else tensor
        elif not is_derived(tensor.name):
            extra[tensor.name] = tensor
    return found, mismatch.drop_spare_biases(found, extra)


def _first_rows(tensor: StoredTensor, rows: int) -> StoredTensor:
    if not tensor.shape or tensor.shape[0] <= rows:
        return tensor
    return replace(tensor, shape=(rows, *tensor.shape[1:]), read=lambda: tensor.rows(range(rows)))
