"""Where a checkpoint's files are: a folder, or a repository on the Hugging Face hub."""

import os
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol, cast

import huggingface_hub as hub
from huggingface_hub import constants, errors
from loguru import logger

from shardline.checkpoint.progress import LoggedBar
from shardline.errors import Problem, describe, some

_REPO_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_HUB_TIMEOUT_SECONDS = 10


class Source(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def sha(self) -> str | None: ...

    @property
    def pipeline_tag(self) -> str | None: ...

    @property
    def files(self) -> Collection[str]:
        """Relative paths, at least two levels deep."""

    def fetch(self, files: Collection[str]) -> Path:
        """A folder that holds these files."""

    def open(self, file: str) -> BinaryIO:
        """For reading parts of a file without fetching all of it."""


@dataclass(frozen=True)
class Folder:
    name: str
    path: Path
    files: Collection[str]
    sha: str | None = None
    pipeline_tag: str | None = None

    @staticmethod
    def at(path: Path, name: str, sha: str | None = None) -> "Folder":
        inner = (entry for folder in path.iterdir() if folder.is_dir() for entry in folder.glob("*"))
        files = {str(entry.relative_to(path)) for entry in (*path.iterdir(), *inner) if not os.path.isdir(entry)}  # noqa: PTH112
        return Folder(name, path, files, sha)

    def fetch(self, files: Collection[str]) -> Path:
        return self.path

    def open(self, file: str) -> BinaryIO:
        return (self.path / file).open("rb")


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str
    cache: Path | None
    files: Collection[str]
    sha: str | None
    pipeline_tag: str | None

    def fetch(self, files: Collection[str]) -> Path:
        missing = [file for file in files if self._cached(file) is None]
        if missing:
            logger.info(f"Downloading {some(missing)} from {self.name}")
        bar = None if sys.stderr.isatty() else LoggedBar
        with _hub_errors(self.name, self.revision):
            for file in missing:
                hub.hf_hub_download(
                    self.name, file, revision=self.sha, cache_dir=self.cache, token=_token(), tqdm_class=bar
                )
            # A download by commit leaves no record of the branch, which an offline start looks the commit up by.
            anchor = "config.json" if "config.json" in self.files else min(files)
            if not isinstance(
                known := hub.try_to_load_from_cache(self.name, anchor, self.cache, self.revision), str
            ) or (known != self._cached(anchor)):
                hub.hf_hub_download(self.name, anchor, revision=self.revision, cache_dir=self.cache, token=_token())
        return Path(self._cached(anchor) or "").parents[anchor.count("/")]

    def open(self, file: str) -> BinaryIO:
        if (cached := self._cached(file)) is not None:
            return Path(cached).open("rb")
        with _hub_errors(self.name, self.revision):
            files = hub.HfFileSystem(token=_token())
            return cast(BinaryIO, files.open(f"{self.name}/{file}", revision=self.sha, block_size=1 << 18))

    def _cached(self, file: str) -> str | None:
        path = hub.try_to_load_from_cache(self.name, file, self.cache, self.sha)
        return path if isinstance(path, str) else None


def locate(name: str, revision: str | None, cache: Path | None) -> Source:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if path.is_dir():
        if revision is not None:
            logger.warning(f"--revision {revision} has no effect: {name} is a folder")
        return Folder.at(path.absolute(), name)
    if path.exists():
        raise Problem(
            f"{name} is a file, not a model's folder", "Give the folder that holds config.json and the weights"
        )
    repo = name.rstrip("/")
    if not _REPO_ID.fullmatch(repo):
        raise Problem(
            f"No such folder: {path.absolute()}",
            "Check the path (in a container, that it is mounted), or give a hub id such as owner/name",
        )
    return _locate_repository(repo, revision or "main", cache)


def _locate_repository(repo: str, revision: str, cache: Path | None) -> Source:
    try:
        if constants.HF_HUB_OFFLINE:
            raise Problem(
                f"Offline mode is on, and {repo} is neither a folder nor cached in {cache or constants.HF_HUB_CACHE}",
                "Unset HF_HUB_OFFLINE to download it, or point HF_HOME at a cache that has it",
            )
        with _hub_errors(repo, revision):
            info = hub.model_info(repo, revision=revision, timeout=_HUB_TIMEOUT_SECONDS, token=_token())
    except Problem as problem:
        for file in ("config.json", "tokenizer_config.json", "adapter_config.json"):
            if isinstance(cached := hub.try_to_load_from_cache(repo, file, cache, revision), str):
                reason = "offline mode is on" if constants.HF_HUB_OFFLINE else problem.cause
                logger.info(f"Using the cached copy of {repo}: {reason}")
                return Folder.at(Path(cached).parent, repo, sha=Path(cached).parent.name)
        raise
    files = {file.rfilename for file in info.siblings or ()}
    return Repository(repo, revision, cache, files, info.sha, info.pipeline_tag)


def _token() -> str | None:
    """huggingface_hub finds the others by itself; `HF_API_TOKEN` is TGI's old name."""
    return hub.get_token() or os.environ.get("HF_API_TOKEN") or None


@contextmanager
def _hub_errors(repo: str, revision: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise Problem(
            f"{repo} is a gated repository, and {'your token has no access' if _token() else 'no token is set'}",
            f"Request access at https://huggingface.co/{repo}, then set HF_TOKEN to a token of that account",
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise Problem(
            f"No such folder or repository: {repo}", "Check the spelling; for a private repository, set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise Problem(f"{repo} has no revision {revision}", "Give --revision a branch, tag or commit") from error
    except errors.HfHubHTTPError as error:
        raise Problem(
            f"{repo} is no folder, and the hub answered HTTP {error.response.status_code} for it",
            "Check the spelling and HF_TOKEN, or try again later",
        ) from error
    except Exception as error:  # whatever the HTTP and storage clients of this huggingface_hub raise
        if isinstance(error, OSError) and error.errno is not None and not isinstance(error, ConnectionError):
            raise Problem(
                f"Cannot store {repo} in the cache: {describe(error)}", "Point HF_HOME at a writable disk with room"
            ) from error
        raise Problem(
            f"Cannot reach {constants.ENDPOINT} to fetch {repo} ({describe(error, 200)})",
            "Check the network and proxy settings, or give a local folder",
        ) from error
