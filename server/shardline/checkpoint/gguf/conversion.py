"""Makes a checkpoint of GGUF files: config files in a folder, and tensors by transformers' names."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import gguf
import torch
from loguru import logger
from torch import Tensor

from shardline.checkpoint.gguf.architectures import ARCHITECTURES
from shardline.checkpoint.gguf.header import Metadata, read_headers
from shardline.checkpoint.gguf.model import GgufModel, Unsupported
from shardline.checkpoint.gguf.task import task_files
from shardline.checkpoint.gguf.tensor import PLAIN, GgufTensor, corrupt
from shardline.checkpoint.gguf.text_files import text_files
from shardline.checkpoint.quantization_config import Quantization
from shardline.checkpoint.source import Source
from shardline.checkpoint.storage import Converted, Storage
from shardline.errors import Problem, describe, size, some
from shardline.quantization.formats.ggml import PACKED, WIDENED

_ORIGINAL = "Serve the checkpoint that it was made from"


def convert(source: Source, files: Sequence[str], folder: Path, with_tokenizer: bool) -> Converted:
    """Writes the config files into `folder`. No weights are downloaded yet."""
    name = str(PurePosixPath(source.name, files[0]))
    metadata, model, written = _read(source, files, name)
    with _reporting(name, "Pass --tokenizer with the id or folder of the model that it was made from"):
        written |= text_files(metadata, with_tokenizer)
    if description := _describe(model):
        written["config.json"]["quantization_config"] = {"quant_method": "gguf", "types": description}
    for file in ("config.json", "tokenizer_config.json"):
        written[file]["converted_from"] = "the GGUF metadata"
    for file, content in written.items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(json.dumps(content))
    weights = partial(_open_weights, source, files, name, model)
    return Converted(name, folder, set(written), source.sha, source.pipeline_tag, open_weights=weights)


def _read(source: Source, files: Sequence[str], name: str) -> tuple[Metadata, GgufModel, dict[str, Any]]:
    """With the files that describe the model, by name."""
    metadata, tensors = read_headers(source, files)
    with _reporting(name):
        architecture = metadata.get("general.architecture", str)
        _check_is_model(metadata, architecture, name)
        model = GgufModel(metadata.within(architecture), tensors, partial(_read_now, source))
        model.drop_prediction_layers()
        _check_types(model)
        model.attach_factors()
        config = ARCHITECTURES[architecture](model)
        return metadata, model, {"config.json": config, **task_files(model, config)}


def _check_is_model(metadata: Metadata, architecture: str, name: str) -> None:
    if metadata.get("general.type", str, "model") == "adapter":
        raise Problem(
            f"{name} is an adapter in llama.cpp's format, not a model",
            "Serve its base, and pass --lora-adapters with the folder that peft saved",
        )
    if architecture == "clip":
        raise Problem(f"{name} is only a vision tower", "Give the language model's GGUF file, which serves text")
    if architecture not in ARCHITECTURES:
        raise Problem(
            f"{name} has the architecture {architecture[:40]!r}; GGUF is supported for {', '.join(ARCHITECTURES)}",
            _ORIGINAL,
        )


def _check_types(model: GgufModel) -> None:
    for tensor in model.tensors.values():
        if tensor.type not in PLAIN and (len(tensor.shape) < 2 or not _can_widen(tensor.type)):
            raise Unsupported(f"the type {tensor.type.name} in {tensor.name}")


def _can_widen(kind: gguf.GGMLQuantizationType) -> bool:
    return hasattr(gguf.quants, kind.name)


def _read_now(source: Source, tensor: GgufTensor) -> Tensor:
    """A few floats that belong in the config, from a file that may still be remote."""
    if tensor.type != gguf.GGMLQuantizationType.F32 or len(tensor.shape) != 1:
        raise ValueError(f"{tensor.name} is not a vector of float32")
    with source.open(str(tensor.path.relative_to(source.fetch([])))) as file:
        file.seek(tensor.start)
        values = torch.frombuffer(bytearray(file.read(tensor.stored_bytes)), dtype=torch.float32)
    if not (values.isfinite() & (values > 0)).all():
        raise ValueError(f"{tensor.name} has factors that are not positive")
    return values


@contextmanager
def _reporting(name: str, remedy: str = _ORIGINAL) -> Iterator[None]:
    try:
        yield
    except Unsupported as what:
        raise Problem(f"{name} has {what}, which is not supported in a GGUF file", remedy) from what
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise corrupt(name, describe(error, 200)) from error


def _by_type(model: GgufModel) -> Counter[Any]:
    counts: Counter[Any] = Counter()
    for tensor in model.tensors.values():
        counts[tensor.type] += tensor.count
    return counts


def _describe(model: GgufModel) -> str:
    """The quantized types, the most used first."""
    return ", ".join(kind.name for kind, _ in _by_type(model).most_common() if kind not in PLAIN)


def _open_weights(
    source: Source,
    files: Sequence[str],
    name: str,
    model: GgufModel,
    headers_only: bool,
    quantization: Quantization | None,
) -> Storage:
    folder = source.fetch([] if headers_only else files)
    if not headers_only:
        source.keep_for_offline()
        if any(tensor.listed is None for tensor in model.tensors.values()):
            model = _read(source, files, name)[1]
    # The 16 bits in which nearly all models are released, and which let the kernels round activations.
    dtype = torch.bfloat16 if _describe(model) else PLAIN[_by_type(model).most_common(1)[0][0]]
    tensors = list(model.stored())
    _warn_of_widening([tensor for tensor, _ in tensors], name)
    where = PurePosixPath(files[0]).name if len(files) == 1 else f"{len(files)} .gguf files"
    layout = f"{len(model.tensors)} tensors in {where}, {_describe(model) or str(dtype).removeprefix('torch.')}"
    rounding = quantization.rounding if quantization else None
    return Storage([stored for _, stored in tensors], layout, dtype, rounding, tuple(folder / file for file in files))


def _warn_of_widening(tensors: Sequence[GgufTensor], name: str) -> None:
    if wide := [t for t in tensors if t.type not in PLAIN and (t.type.name in WIDENED or t.type.name not in PACKED)]:
        held = sum(tensor.stored("").held_bytes(torch.bfloat16) for tensor in wide)
        logger.warning(
            f"The kernels have no {some({tensor.type.name for tensor in wide}, 8)}, so those weights of {name} are "
            f"widened from {size(sum(tensor.stored_bytes for tensor in wide))} to {size(held)}, and decoding reads "
            "that much more. Q4_K_M, Q5_K_M, Q6_K and Q8_0 files stay as they are"
        )
