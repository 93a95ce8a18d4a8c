"""How a checkpoint's tensors can fail to be the model that its config describes."""

from collections.abc import Collection, Mapping

from shardline.errors import Problem, some
from shardline.quantization.stored import Shape, StoredQuantized, StoredTensor

_UNDESCRIBED = "Use the config.json that was saved with these weights, with its quantization_config"


def check_fit(
    missing: Collection[str], extra: Collection[str], misshapen: Collection[tuple[str, Shape, Shape]]
) -> None:
    """`misshapen` holds names with their stored and their expected shapes."""
    causes = []
    if missing:
        causes.append(f"missing: {some(missing)}")
    if extra:
        causes.append(f"left over: {some(extra)}")
    if misshapen:
        shapes = (
            f"{name} is {list(stored)} where {list(expected)} is expected" for name, stored, expected in misshapen
        )
        causes.append(f"misshapen: {some(shapes, 2)}")
    if not causes:
        return
    if any(".lora_" in name for name in extra):
        remedy = "This is an unmerged peft model; call `merge_and_unload()` before saving it"
    elif any(name.endswith((".qweight", ".weight_packed", ".weight_scale", ".absmax")) for name in extra):
        remedy = _UNDESCRIBED
    elif list(missing) == ["lm_head.weight"] and len(causes) == 1:
        remedy = "Save the model with its output head; or, if that is the embedding, set tie_word_embeddings to true"
    else:
        remedy = "Use the config.json that was saved with these weights, and check that all of their files are there"
    raise Problem(f"The tensors do not match config.json; {'; '.join(causes)}", remedy)


def drop_spare_biases(tensors: dict[str, StoredTensor], extra: Mapping[str, StoredTensor]) -> list[str]:
    """Gives the stored names of the `extra` tensors that are not the needless bias of a quantized matrix."""
    left = dict(extra)
    for name, matrix in tensors.items():
        if isinstance(matrix, StoredQuantized) and (
            bias := left.pop(matrix.name.removesuffix("weight") + "bias", None)
        ):
            tensors[name] = matrix.without_bias(bias)
    return list(left)


def check_plain_floats(tensors: Collection[StoredTensor]) -> None:
    if others := [f"{t.name} ({t.dtype})" for t in tensors if not t.dtype.is_floating_point or t.dtype.itemsize < 2]:
        raise Problem(
            f"Some weights are quantized in a way that the config does not describe: {some(others, 2)}", _UNDESCRIBED
        )


def served_vocabulary(stated: int, rows: int, tokenizer_size: int) -> int:
    """Trainers add rows to the embedding and forget the config. Those of new tokens count; padding does not."""
    return max(stated, min(rows, tokenizer_size))
