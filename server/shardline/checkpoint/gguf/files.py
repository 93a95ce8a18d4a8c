"""Which GGUF files a name means: a file, all parts of a split one, or one quantization in a folder or a repository."""

import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from loguru import logger

from shardline.checkpoint.source import Folder, Source, locate
from shardline.errors import Problem, some

_PART = re.compile(r"(.+)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
# Vision towers, layers for multi-token prediction and calibration data come in files of the same kind.
_NO_MODEL = re.compile(r"mmproj|imatrix[^-]*\.gguf$|^mtp-", re.IGNORECASE)
_IN_REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(.+\.gguf)", re.IGNORECASE)
_TAGGED = re.compile(r"(.+):(\w[^:]*)")
_DEFAULT_TAG = "Q4_K_M"  # as in llama.cpp and Ollama
_OTHER_WEIGHTS = re.compile(r"[^/]*(\.safetensors|model[^/]*\.bin)(/.*)?")


def locate_files(name: str, revision: str | None, cache: Path | None) -> tuple[Source, list[str]]:
    """Where the model is, and its GGUF files in order. There are none if it is another kind of checkpoint."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if os.path.isfile(path) and _is_gguf(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        if revision is not None:
            logger.warning(f"--revision {revision} has no effect: {name} is a file")
        parts = _parts(path.name)
        present = [part for part in parts if (path.parent / part).is_file()]
        source: Source = Folder(str(Path(name).parent), path.absolute().parent, present)
        return source, _all_there(parts, source)
    place, tag = (name, None) if os.path.exists(path) else _split_tag(name, path)  # noqa: PTH110
    source = locate(place, revision, cache)
    models = _models(source.files)
    if tag is None and (not models or any(map(_OTHER_WEIGHTS.fullmatch, source.files))):
        return source, []
    chosen = _choose(models, tag, source.name)
    logger.info(f"Using {chosen} from {source.name}")
    return source, _all_there(_parts(chosen), source)


def _is_gguf(path: Path) -> bool:
    """Ollama names its files by their hashes."""
    if path.suffix.lower() == ".gguf" or not os.access(path, os.R_OK):
        return path.suffix.lower() == ".gguf"
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _split_tag(name: str, path: Path) -> tuple[str, str | None]:
    if tagged := _TAGGED.fullmatch(name):
        return tagged[1], tagged[2]
    if path.suffix.lower() != ".gguf":
        return name, None
    if (found := _IN_REPOSITORY.fullmatch(name)) and not os.path.isdir(path.parts[0]):  # noqa: PTH112
        return found[1], found[2]
    raise Problem(
        f"No such file: {path.absolute()}",
        "Check the path (in a container, that it is mounted), or give a hub id such as owner/name:Q4_K_M",
    )


def _models(files: Collection[str]) -> list[str]:
    """A split one by its first part."""
    found = (file for file in files if file.lower().endswith(".gguf"))
    return sorted({_parts(file)[0] for file in found if not _NO_MODEL.search(PurePosixPath(file).name)})


def _choose(models: list[str], tag: str | None, name: str) -> str:
    if tag is None and len(models) == 1:
        return models[0]
    wanted = _parts(tag or _DEFAULT_TAG)[0]
    pattern = re.compile(rf"(^|[-._/]){re.escape(wanted)}($|[-./])", re.IGNORECASE)
    matching = [wanted] if wanted in models else [model for model in models if pattern.search(model)]
    # A repository may have variants of one type, such as UD-Q4_K_M beside Q4_K_M.
    shortest = [model for model in matching if len(model) == min(map(len, matching))]
    if len(shortest) == 1:
        return shortest[0]
    if not models:
        raise Problem(f"{name} has no GGUF model for :{tag} to choose", f"Give a repository of GGUF files, or {name}")
    cause = f"several GGUF files for {wanted}" if matching else f"no GGUF file for {wanted}"
    raise Problem(
        f"{name} has {cause}; it has {some(matching or models, 30)}",
        f"Give {name}:TYPE, or {name}:FILE with one of those names",
    )


def _parts(file: str) -> list[str]:
    if (found := _PART.fullmatch(file)) is None or not int(found[2]):
        return [file]
    return [f"{found[1]}-{number:05}-of-{found[2]}{found[3]}" for number in range(1, int(found[2]) + 1)]


def _all_there(parts: list[str], source: Source) -> list[str]:
    if missing := set(parts) - set(source.files):
        raise Problem(
            f"{source.name} lacks {some(missing)}, of a GGUF model in {len(parts)} parts", "Finish the download or copy"
        )
    return parts
