"""Finds the files that make up the served model: --model-id's, an adapter's base's, and swapped-in weights."""

import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from loguru import logger

from shardline.checkpoint import config_files
from shardline.checkpoint.gguf.files import locate_files
from shardline.checkpoint.options import CheckpointOptions
from shardline.checkpoint.source import Source, pinned_revision
from shardline.errors import Problem
from shardline.proto import shard_pb2 as pb

_ADAPTER_CONFIG = "adapter_config.json"
_PASS_BASE = "Pass --base-model with the hub id or the folder of the model that it was trained on"


@dataclass(frozen=True)
class ModelFiles:
    source: Source  # of config.json and the weights
    base_files: dict[str, Path]  # the config files, before any adapter's are laid over them
    pinned: pb.Pinned
    adapter: Source | None = None  # if --model-id is one


def locate_model(options: CheckpointOptions, pinned: pb.Pinned, scratch: Path) -> ModelFiles:
    if not pinned.HasField("weights"):
        return _locate_own(options, pinned, scratch)
    source = _locate(pinned.weights.path, pinned.weights.revision or None, options, scratch)
    if _is_adapter(source):
        raise Problem(f"{source.name} is a LoRA adapter, not a whole model", "Load it with /v1/load_lora_adapter")
    # A trainer's folder may hold only config.json and the weights. And it may have deleted the first checkpoint.
    inherited, adapter = {}, None
    with suppress(Problem):
        first = _locate_own(options, pinned, scratch)
        inherited, adapter = config_files.text_files(first.base_files), first.adapter
    found = pb.Pinned(revision=pinned.revision or None, base_revision=pinned.base_revision or None)
    found.weights.CopyFrom(pb.AdapterSource(path=pinned.weights.path, revision=pinned_revision(source)))
    files = config_files.overlay(inherited, config_files.fetch(source, options.trust_remote_code))
    return ModelFiles(source, files, found, adapter)


def _locate_own(options: CheckpointOptions, pinned: pb.Pinned, scratch: Path) -> ModelFiles:
    named = _locate(options.model_id, pinned.revision or options.revision, options, scratch)
    found = pb.Pinned(revision=pinned_revision(named))
    if not _is_adapter(named):
        if options.base_model is not None:
            raise Problem(f"--base-model is given, but {named.name} is not a LoRA adapter", "Remove the flag")
        return ModelFiles(named, config_files.fetch(named, options.trust_remote_code), found)
    base = _locate_base(named, options, pinned.base_revision or None, scratch)
    if _is_adapter(base):
        raise Problem(f"{base.name}, the base of {named.name}, is a LoRA adapter too", _PASS_BASE)
    logger.info(f"{named.name} is a LoRA adapter; its base is {base.name}")
    found.MergeFrom(pb.Pinned(base_revision=pinned_revision(base)))
    return ModelFiles(base, config_files.fetch(base, options.trust_remote_code), found, named)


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


def _locate_base(adapter: Source, options: CheckpointOptions, revision: str | None, scratch: Path) -> Source:
    if options.base_model is not None:
        return _locate(options.base_model, revision, options, scratch)
    config = config_files.parse_json(adapter.fetch([_ADAPTER_CONFIG]) / _ADAPTER_CONFIG)
    name, stated = config.get("base_model_name_or_path"), config.get("revision")
    if not name or not isinstance(name, str):
        raise Problem(f"{adapter.name} is a LoRA adapter that does not name its base", _PASS_BASE)
    try:
        return _locate(name, revision or (str(stated) if stated else None), options, scratch)
    except Problem as problem:
        raise Problem(
            f"{adapter.name} is a LoRA adapter for {name}, which is not to be had here. {problem.cause}", _PASS_BASE
        ) from problem
