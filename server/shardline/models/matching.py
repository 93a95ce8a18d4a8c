"""Matches a checkpoint's tensors with those that a native spec expects."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from loguru import logger
from msgspec import structs

from shardline.checkpoint import mismatch
from shardline.checkpoint.experts import split_gate_up
from shardline.checkpoint.names import TensorNames, is_derived, is_prediction_head, is_vision
from shardline.checkpoint.storage import Storage
from shardline.checkpoint.weights import EMBED, HEAD, Weights
from shardline.models.spec import ModelSpec
from shardline.quantization.matrix import BLOCK, Code
from shardline.quantization.rounding import in_six_bits, rounded
from shardline.quantization.stored import Shape, StoredTensor

_HEAD_BIAS, _PER_LAYER_EMBED = "text.head.bias", "text.per_layer.embed.weight"
# Quantization errors cost most in the first and the last MLP. With fewer layers, 8 bits there would take too much room.
_MANY_LAYERS = 16


def match_weights(
    spec: ModelSpec, names: TensorNames, storage: Storage, tokenizer_size: int
) -> tuple[ModelSpec, Weights]:
    """Tensors of a vision tower that is not served are passed over."""
    prediction_layers = range(len(spec.layers), len(spec.layers) + spec.prediction_layers)
    found, extra = _by_canonical_name(names, storage, spec.tensor_shapes(), prediction_layers)
    unused_modules = spec.unused_modules
    extra = [name for name in extra if (names.canonical(name) or "").rpartition(".")[0] not in unused_modules]
    if unused := [name for name in extra if is_vision(name)]:
        logger.warning(f"Only the text model is served, so {len(unused)} vision tensors are not loaded")
        extra = [name for name in extra if not is_vision(name)]
    if spec.tied_head and EMBED not in found and HEAD in found:
        found[EMBED] = found.pop(HEAD)  # of two tensors that share memory, safetensors keeps either
    if EMBED in found and found[EMBED].shape:
        vocab_size = mismatch.served_vocabulary(
            spec.vocab_size, found[EMBED].shape[0] - spec.extra_embeddings, tokenizer_size
        )
        spec = structs.replace(spec, vocab_size=vocab_size)
    expected = spec.tensor_shapes()
    for name in found.keys() & {EMBED, HEAD, _HEAD_BIAS, _PER_LAYER_EMBED}:
        found[name] = _first_rows(found[name], expected[name][0])

    stores_tied_head = spec.tied_head and HEAD in found and _HEAD_BIAS not in found
    # Quantizing one of the two unties them.
    stores_tied_head = stores_tied_head and type(found[HEAD]) is type(found[EMBED])
    if spec.tied_head and HEAD not in found:
        if _HEAD_BIAS in expected and EMBED in found:
            found[HEAD] = found[EMBED]  # with a bias of its own, it is packed on its own
        else:
            del expected[HEAD]
    mismatch.check_fit(
        missing=[names.stored(name) for name in expected.keys() - found.keys()],
        extra=extra,
        misshapen=[(t.name, t.shape, expected[name]) for name, t in found.items() if t.shape != expected[name]],
    )
    mismatch.check_plain_floats(found.values())
    for name in (f"{name}.weight" for name, module in spec.modules().items() if not module.stays_packed):
        found[name] = StoredTensor(found[name].name, found[name].shape, found[name].dtype, found[name].read)
    return spec, Weights(_rounded(found, spec, storage.rounding) if storage.rounding else found, stores_tied_head)


def _rounded(tensors: Mapping[str, StoredTensor], spec: ModelSpec, code: Code) -> dict[str, StoredTensor]:
    """Quantizes the language model's matrices."""
    result = dict(tensors)
    ends = (0, len(spec.layers) - 1) if len(spec.layers) >= _MANY_LAYERS else ()
    sensitive_mlps = tuple(f"text.layers.{index}.mlp." for index in ends)
    for name, module in spec.modules().items():
        if len(module.shape) == 2 and module.precision != "full" and (weight := f"{name}.weight") in tensors:
            sensitive = module.precision == "high" or name.startswith(sensitive_mlps)
            # In 8 bits, the embedding would be a third of a small model.
            is_six = code == "int4" and weight in (EMBED, HEAD) and module.shape[1] % BLOCK == 0
            result[weight] = in_six_bits(tensors[weight]) if is_six else rounded(tensors[weight], code, sensitive)
    return result


def _by_canonical_name(
    names: TensorNames, storage: Storage, expected: Mapping[str, Shape], prediction_layers: range
) -> tuple[dict[str, StoredTensor], list[str]]:
    found: dict[str, StoredTensor] = {}
    extra = {}
    used = (tensor for tensor in storage.tensors if not is_prediction_head(tensor.name, prediction_layers))
    for name, tensor in (pair for stored in used for pair in _canonical(names, stored, expected)):
        if name == HEAD and name in found:
            continue  # saved under both the old and the new layout's name
        if name is not None and name in expected and name not in found:
            found[name] = tensor
        elif not is_derived(tensor.name):
            extra[tensor.name] = tensor
    return found, mismatch.drop_spare_biases(found, extra)


def _canonical(
    names: TensorNames, tensor: StoredTensor, expected: Mapping[str, Shape]
) -> Iterator[tuple[str | None, StoredTensor]]:
    """Matrices as [outputs, inputs], and an expert's gate and up apart."""
    name = names.canonical(tensor.name)
    if name and names.is_transposed(name) and len(tensor.shape) == 2 and not tensor.outputs_first:
        tensor = tensor.transposed()
    if name and names.experts_either_way and ".experts." in name and len(tensor.shape) == 2:
        inputs = expected.get(name.replace(".gate_up.", ".gate."), tensor.shape)[1]
        tensor = tensor if tensor.shape[1] == inputs else tensor.transposed()
    yield from split_gate_up(name, tensor, names.interleaved_experts) if name else [(None, tensor)]


def _first_rows(tensor: StoredTensor, rows: int) -> StoredTensor:
    if not tensor.shape or tensor.shape[0] <= rows:
        return tensor
    return replace(tensor, shape=(rows, *tensor.shape[1:]), read=lambda: tensor.rows(range(rows)))
