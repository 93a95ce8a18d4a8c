"""An adapter's own tokenizer, chat template, end tokens and sampling values, where they are not the model's."""

import copy
import hashlib
import tempfile
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from loguru import logger

from shardline.checkpoint import config_files
from shardline.checkpoint.model_files import ModelFiles
from shardline.checkpoint.options import CheckpointOptions
from shardline.checkpoint.source import Source
from shardline.errors import Problem
from shardline.proto import shard_pb2 as pb

# Adds to a description what the config files say. It may use the folder.
Learn = Callable[[Mapping[str, Path], CheckpointOptions, Path, pb.Description], object]


def own_files(adapter: Source | None, options: CheckpointOptions) -> dict[str, Path]:
    return config_files.text_files(config_files.fetch(adapter, options.trust_remote_code)) if adapter else {}


class AdapterTexts:
    def __init__(
        self, model: ModelFiles, served: pb.Description, options: CheckpointOptions, learn: Learn, scratch: Path
    ) -> None:
        self._base_files = model.base_files
        self._served, self._pooling = served.text, served.model.pooling
        self._served_key = _key(own_files(model.adapter, options))
        self._options = options
        self._learn = learn
        self._scratch = scratch
        # A trainer saves the same files into every checkpoint.
        self._last: tuple[bytes, pb.TokenizerConfig] = self._served_key, served.text
        self._lock = threading.Lock()

    def describe(self, adapter: Source, info: pb.AdapterInfo) -> None:
        files = own_files(adapter, self._options)
        has_tokenizer = config_files.has_vocabulary(files)
        if info.HasField("vocab_size") and not has_tokenizer:
            logger.warning(f"The adapter {adapter.name} resizes the vocabulary, but holds no tokenizer of its own")
        if (key := _key(files)) == self._served_key:
            return
        with self._lock:
            if self._last[0] != key:
                self._last = key, self._read(files, has_tokenizer, adapter.name)
            text = self._last[1]
        if text != self._served:
            info.MergeFrom(pb.AdapterInfo(text_key=key, text=text))

    def _read(self, files: Mapping[str, Path], has_tokenizer: bool, name: str) -> pb.TokenizerConfig:
        options = replace(self._options, tokenizer=None, tokenizer_config=None) if has_tokenizer else self._options
        found = pb.Description()
        with tempfile.TemporaryDirectory(dir=self._scratch) as scratch:
            self._learn(config_files.overlay(self._base_files, files), options, Path(scratch), found)
        for problem in found.problems:
            raise Problem(
                f"The tokenizer files in the adapter {name} cannot be used. {problem.cause}",
                "Save them again, or remove them to use the model's",
            )
        if _without_empty_prompts(found.model.pooling) != _without_empty_prompts(self._pooling):
            raise Problem(
                f"The adapter {name} has other pooling, modules or prompts than the model that is being served",
                "Start a server with it as --model-id",
            )
        return found.text


def _without_empty_prompts(pooling: pb.Pooling) -> pb.Pooling:
    """sentence-transformers adds some to whatever it saves."""
    plain = copy.deepcopy(pooling)
    for name in [name for name, prompt in pooling.prompts.items() if not prompt]:
        del plain.prompts[name]
    return plain


def _key(files: Mapping[str, Path]) -> bytes:
    digests = [(file, hashlib.sha256(config_files.read_bytes(path)).digest()) for file, path in sorted(files.items())]
    return hashlib.sha256(repr(digests).encode()).digest()
