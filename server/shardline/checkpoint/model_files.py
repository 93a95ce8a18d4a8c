"""Finds the files that make up the served model: --model-id's, an adapter's base's, and swapped-in weights."""

import copy
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from loguru import logger

from shardline.checkpoint import config_files
from shardline.checkpoint.gguf.files import locate_files
from shardline.checkpoint.options import CheckpointOptions
from shardline.checkpoint.pooler import module_weights
from shardline.checkpoint.source import Folder, Source, pinned_revision
from shardline.errors import Problem
from shardline.proto import shard_pb2 as pb

_ADAPTER_CONFIG = "adapter_config.json"
_PASS_BASE = "Pass --base-model with the hub id or the folder of the model that it was trained on"


@dataclass(frozen=True)
class ModelFiles:
    source: Source  # of config.json and the weights
    base_files: dict[str, Path]  # the config files, before any adapter's are laid over them
    pinned: pb.Pinned
    adapter: Source | None = None  # if --model-id is one; after the first start, without its LoRA weights


def locate_model(options: CheckpointOptions, pinned: pb.Pinned, scratch: Path) -> ModelFiles:
    if not pinned.HasField("weights"):
        return _locate_own(options, pinned, scratch)
    source = _locate(pinned.weights.path, pinned.weights.revision or None, options, scratch)
    if _is_adapter(source):
        raise Problem(f"{source.name} is a LoRA adapter, not a whole model", "Load it with /v1/load_lora_adapter")
    # A trainer's folder may hold only config.json and the weights. And it may have deleted the first checkpoint.
    inherited = {}
    with suppress(Problem):
        inherited = config_files.text_files(_locate_own(options, pinned, scratch).base_files)
    found = copy.deepcopy(pinned)
    found.weights.CopyFrom(pb.AdapterSource(path=pinned.weights.path, revision=pinned_revision(source)))
    files = config_files.overlay(inherited, config_files.fetch(source, options.trust_remote_code))
    return ModelFiles(source, files, found, _pinned_adapter(options, pinned, scratch))


def _locate_own(options: CheckpointOptions, pinned: pb.Pinned, scratch: Path) -> ModelFiles:
    if adapter := _pinned_adapter(options, pinned, scratch):
        base = _locate(pinned.base, pinned.base_revision or None, options, scratch)
        return ModelFiles(base, config_files.fetch(base, options.trust_remote_code), pinned, adapter)
    named = _locate(options.model_id, pinned.revision or options.revision, options, scratch)
    found = pb.Pinned(revision=pinned_revision(named))
    if not _is_adapter(named):
        if options.base_model is not None:
            raise Problem(f"--base-model is given, but {named.name} is not a LoRA adapter", "Remove the flag")
        return ModelFiles(named, config_files.fetch(named, options.trust_remote_code), found)
    found.base, base = _locate_base(named, options, scratch)
    if _is_adapter(base):
        raise Problem(f"{base.name}, the base of {named.name}, is a LoRA adapter too", _PASS_BASE)
    logger.info(f"{named.name} is a LoRA adapter; its base is {base.name}")
    found.MergeFrom(pb.Pinned(base_revision=pinned_revision(base)))
    files = config_files.text_files(config_files.fetch(named, options.trust_remote_code))
    files |= {file: named.fetch([file]) / file for file in module_weights(named.files).values()}
    found.adapter_files.update({file: config_files.read_bytes(path) for file, path in files.items()})
    return ModelFiles(base, config_files.fetch(base, options.trust_remote_code), found, named)


def _pinned_adapter(options: CheckpointOptions, pinned: pb.Pinned, scratch: Path) -> Source | None:
    """The files of --model-id as the first start found them, if it is an adapter."""
    if not pinned.HasField("base"):
        return None
    folder = scratch / "adapter"
    for file, content in pinned.adapter_files.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_bytes(content)
    return Folder(options.model_id, folder, set(pinned.adapter_files))


def _locate(name: str, revision: str | None, options: CheckpointOptions, scratch: Path) -> Source:
    source, gguf_files = locate_files(name, revision, options.hub_cache)
    if not gguf_files:
        return source
    from shardline.checkpoint.gguf.conversion import convert  # imported late: no other start needs the gguf package

    scratch.mkdir(parents=True, exist_ok=True)
    return convert(source, gguf_files, Path(tempfile.mkdtemp(dir=scratch)), with_tokenizer=options.tokenizer is None)


def _is_adapter(source: Source) -> bool:
    has_weights = any(file.startswith(("model", "pytorch_model")) for file in source.files)
    return _ADAPTER_CONFIG in source.files and not ("config.json" in source.files and has_weights)


def _locate_base(adapter: Source, options: CheckpointOptions, scratch: Path) -> tuple[str, Source]:
    """With the name that it was found by."""
    if options.base_model is not None:
        return options.base_model, _locate(options.base_model, None, options, scratch)
    config = config_files.parse_json(adapter.fetch([_ADAPTER_CONFIG]) / _ADAPTER_CONFIG)
    name, stated = config.get("base_model_name_or_path"), config.get("revision")
    if not name or not isinstance(name, str):
        raise Problem(f"{adapter.name} is a LoRA adapter that does not name its base", _PASS_BASE)
    try:
        return name, _locate(name, str(stated) if stated else None, options, scratch)
    except Problem as problem:
        raise Problem(
            f"{adapter.name} is a LoRA adapter for {name}, which is not to be had here. {problem.cause}", _PASS_BASE
        ) from problem
