"""Configs, tokenizers and templates, as people's editors leave them.

transformers reads only plain UTF-8, and its errors seldom name the file. So it gets a checked, clean copy.
"""

import json
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from loguru import logger

from shardline.checkpoint.source import Source, locate
from shardline.errors import Problem

_TEXT = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "quant_config.json",
    "quantize_config.json",
    "hf_quant_config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "[0-9]*_*/config.json",  # of the modules that modules.json lists
)
_BINARY = ("*.model", "*.tiktoken")
# tokenizer.json holds all that these do.
_SUPERSEDED = ("vocab.json", "vocab.txt", "merges.txt", *_BINARY)
VOCABULARIES = ("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt", *_BINARY)
_TOKENIZER = (*VOCABULARIES, "merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATES = ("chat_template.json", "chat_template.jinja", "additional_chat_templates/*.jinja")
_OF_WEIGHTS = ("config.json", "adapter_config.json", "*quant*_config.json")


def fetch(source: Source, with_code: bool) -> dict[str, Path]:
    """Where each is, by its name. Code is left behind unless it is trusted, so that none can run."""
    binary = (*_BINARY, "*.py") if with_code else _BINARY
    files = [file for file in source.files if _matches(file, (*_TEXT, *binary))]
    if not files:
        return {}
    folder = source.fetch(files)
    return {file: folder / file for file in files}


def fetch_from(name: str, cache: Path | None, with_code: bool) -> dict[str, Path]:
    """From another folder or repository than the model's, of which nothing else is needed."""
    source = locate(name, None, cache)
    files = fetch(source, with_code)
    source.keep_for_offline()
    return files


def text_files(files: Mapping[str, Path]) -> dict[str, Path]:
    """Those that say how prompts are read and answers made, and not how the weights are stored."""
    return {file: path for file, path in files.items() if not _matches(file, _OF_WEIGHTS)}


def has_vocabulary(files: Mapping[str, Path]) -> bool:
    return _holds(files, VOCABULARIES)


def overlay(base: Mapping[str, Path], own: Mapping[str, Path]) -> dict[str, Path]:
    """A fine-tune's `own` files, and its base's for what they lack. A tokenizer's files all come from one of them."""

    def has_template(files: Mapping[str, Path]) -> bool:
        config = files.get("tokenizer_config.json")
        return _holds(files, _TEMPLATES) or bool(config and parse_json(config).get("chat_template"))

    replaced = (_TOKENIZER if has_vocabulary(own) else ()) + (_TEMPLATES if own and has_template(own) else ())
    files = {file: path for file, path in base.items() if not _matches(file, replaced)} | dict(own)
    if _holds(own, _TOKENIZER) and not has_template(files) and has_template(base):
        files["chat_template.json"] = base["tokenizer_config.json"]  # both keep the template under the same key
    return files


def stage(files: Mapping[str, Path], folder: Path) -> Path:
    """Copies them into `folder`."""
    folder.mkdir(exist_ok=True)
    for file, path in files.items():
        copy = folder / file
        copy.parent.mkdir(exist_ok=True)
        try:
            if _matches(file, _TEXT):
                copy_text(path, copy)
            else:
                copy.write_bytes(read_bytes(path))
        except Problem as problem:
            if "tokenizer.json" not in files or not _matches(file, _SUPERSEDED):
                raise
            logger.warning(f"{problem.cause}; going on with tokenizer.json")
    return folder


def copy_text(path: Path, copy: Path) -> None:
    text = read_file(path)
    if copy.suffix == ".json":
        _parse(text, path)
    copy.write_text(text, encoding="utf-8")


def parse_json(path: Path) -> dict[str, Any]:
    parsed: dict[str, Any] = _parse(read_file(path), path)
    return parsed


def read_file(path: Path) -> str:
    """UTF-8, 16 or 32, with or without a byte order mark, and with any line ends."""
    data = read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise Problem(f"{path} is not Unicode text (byte {error.start})", "Save it as UTF-8") from error


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    return parse_json(path) if path.exists() else {}


def refuse_lfs_pointer(start: bytes, name: object) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise Problem(f"{name} is a Git LFS pointer, not the file itself", "Run `git lfs pull` in that folder")


def unreadable(name: object, error: OSError) -> Problem:
    return Problem(f"Cannot read {name}: {error.strerror}", "Check its permissions and, if it is a link, its target")


def _parse(text: str, path: Path) -> Any:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise Problem(
            f"{path} is invalid JSON: {error.msg} (line {error.lineno}, column {error.colno})",
            "Correct it there, or copy the file again",
        ) from error
    if not isinstance(value, list if path.name == "modules.json" else dict):
        raise Problem(f"{path} does not hold a JSON object", "Copy the file again")
    return value


def read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error
    refuse_lfs_pointer(data, path)
    return data


def _holds(files: Mapping[str, Path], patterns: tuple[str, ...]) -> bool:
    return any(_matches(file, patterns) for file in files)


def _matches(file: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(file, pattern) and file.count("/") == pattern.count("/") for pattern in patterns)
