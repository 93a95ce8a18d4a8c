"""Which of a checkpoint's files are its weights, and what they hold."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import torch
from loguru import logger

from shardline.checkpoint import config_files
from shardline.checkpoint.experts import unstack
from shardline.checkpoint.quantization_config import Quantization
from shardline.checkpoint.source import Folder, Source
from shardline.checkpoint.stamps import guarded, stamp
from shardline.checkpoint.weight_files import list_tensors
from shardline.errors import Problem, some
from shardline.quantization.matrix import Code
from shardline.quantization.stored import StoredTensor

# In transformers' order of preference.
_ENTRY_POINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    # Newer versions of DeepSpeed's zero_to_fp32.py take their output's name for a folder's.
    "pytorch_model.bin/model.safetensors",
    "pytorch_model.bin/model.safetensors.index.json",
    "pytorch_model.bin/pytorch_model.bin",
    "pytorch_model.bin/pytorch_model.bin.index.json",
)
_NUMBERED = (r"model[^/]*-\d+-of-\d+\.safetensors", r"pytorch_model-\d+-of-\d+\.bin")
_ANY_NAME = (r"[^/]+\.safetensors\.index\.json", r"[^/]+\.safetensors", r"gptq_model[^/]*\.bin")
_MERGE_ZERO = "Merge the checkpoint with the zero_to_fp32.py that DeepSpeed left in it, and serve that output"


@dataclass(frozen=True)
class Storage:
    tensors: list[StoredTensor]
    layout: str  # in words
    dtype: torch.dtype  # of most of the plain values
    rounding: Code | None = None  # what --quantize asks of them
    files: tuple[Path, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Converted(Folder):
    """A model in another format. The folder holds the config files that were written for it."""

    open_weights: Callable[[bool, Quantization | None], Storage]  # as `open_storage`, always with single experts

    def explain(self, problem: Problem) -> Problem:
        """Its user has no config.json to look at."""
        cause = re.sub(
            rf"([Tt]he )?\bconfig\.json( of {re.escape(self.name)})?",
            lambda _: f"the metadata of {self.name}",
            problem.cause,
        )
        if cause == problem.cause:
            return problem
        return Problem(cause[0].upper() + cause[1:], "Download or convert it again, or correct it with --hf-overrides")


def open_storage(
    source: Source, headers_only: bool, quantization: Quantization | None = None, single_experts: bool = False
) -> Storage:
    """With `single_experts`, fused experts are listed one by one."""
    if isinstance(source, Converted):
        return source.open_weights(headers_only, quantization)
    files = _weight_files(source, any_name=quantization is not None and quantization.format is not None)
    folder = Path(source.name) if headers_only else source.fetch(files)
    if not headers_only:
        source.keep_for_offline()
    tensors = [tensor for name in files for tensor in tensors_in(source, folder, name)]

    if empty := [tensor.name for tensor in tensors if tensor.count == 0]:
        raise Problem(
            f"{source.name} holds empty tensors ({some(empty, 2)}), as a DeepSpeed ZeRO-3 save does before its merge",
            f"{_MERGE_ZERO}; or train with stage3_gather_16bit_weights_on_model_save",
        )
    if not tensors:
        raise Problem(f"{some(files)} in {source.name} holds no tensors", "Save the model again")
    stored_count = len(tensors)
    tensors = list(unstack(tensors)) if single_experts else tensors
    gathered = quantization.gather(tensors) if quantization else tensors
    if quantization and quantization.format and set(gathered) == set(tensors):
        logger.warning(f"The config of {source.name} says {quantization.description}, but no tensor is stored that way")
    counts: Counter[torch.dtype] = Counter()
    for tensor in set(gathered).intersection(tensors) or gathered:
        counts[tensor.dtype] += tensor.count
    dtype = max(counts, key=lambda dtype: (counts[dtype], str(dtype)))
    where = files[0] if len(files) == 1 else f"{len(files)} {Path(files[0]).suffix} files"
    layout = f"{stored_count} tensors in {where}, {str(dtype).removeprefix('torch.')}"
    return Storage(
        gathered, layout, dtype, quantization.rounding if quantization else None, tuple(folder / name for name in files)
    )


def tensors_in(source: Source, folder: Path, name: str) -> list[StoredTensor]:
    listed = stamp(folder / name)
    try:
        with source.open(name) as file:
            return guarded(list_tensors(file, folder / name), folder / name, listed)
    except OSError as error:
        raise config_files.unreadable(folder / name, error) from error


def _weight_files(source: Source, any_name: bool) -> list[str]:
    """AutoGPTQ called its files after its settings, or whatever the user chose."""
    entry = _named_in_config(source) or next((name for name in _ENTRY_POINTS if name in source.files), None)
    if entry is not None:
        return _indexed_files(source, entry) if entry.endswith(".json") else [entry]
    for pattern in _NUMBERED:
        if numbered := sorted(file for file in source.files if re.fullmatch(pattern, file)):
            return numbered
    for pattern in _ANY_NAME if any_name else ():
        if len(lone := [file for file in source.files if re.fullmatch(pattern, file)]) == 1:
            return _indexed_files(source, lone[0]) if lone[0].endswith(".json") else lone
    raise _no_weights(source.name, source.files)


def _named_in_config(source: Source) -> str | None:
    name = config_files.read_json(source.fetch(["config.json"]) / "config.json").get("transformers_weights")
    if name and str(name) not in source.files:
        raise Problem(
            f"transformers_weights in config.json names {name}, which {source.name} lacks",
            "Copy that file there, or remove the setting",
        )
    return name or None


def _indexed_files(source: Source, index: str) -> list[str]:
    path = source.fetch([index]) / index
    weight_map = config_files.parse_json(path).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise Problem(f"{path} has no weight_map of tensors to files", "Copy the file again")
    files = sorted({str(Path(index).parent / str(file)) for file in weight_map.values()})
    if missing := set(files) - set(source.files):
        raise Problem(
            f"{index} names {some(missing)}, which {source.name} lacks",
            "Finish the download or copy; if the index is left from an earlier save, delete it",
        )
    return files


def _no_weights(name: str, files: Collection[str]) -> Problem:
    cause = f"{name} has no weights: neither model.safetensors nor pytorch_model.bin, nor an index of them"
    if any(file.startswith("global_step") for file in files):
        return Problem(f"{cause}, only DeepSpeed's unmerged ZeRO shards", _MERGE_ZERO)
    if others := [file for file in files if file.endswith((".safetensors", ".pth", ".h5", ".msgpack"))]:
        return Problem(f"{cause} (it has {some(others)})", "Save the model with transformers' `save_pretrained`")
    return Problem(cause, "Finish the download, or save the model with `save_pretrained`")
