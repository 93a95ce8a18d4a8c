"""Where a checkpoint's files are: a folder, or a repository on the Hugging Face hub."""

import os
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Protocol, cast

import huggingface_hub as hub
import tenacity
from huggingface_hub import constants, errors
from loguru import logger

from shardline.checkpoint.hub_cache import CachedRepository, has_weights
from shardline.checkpoint.progress import LoggedBar
from shardline.errors import Problem, describe, some

_REPO_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_HUB_TIMEOUT_SECONDS = 10
_BUSY = (429, 500, 502, 503, 504)
_ATTEMPTS = 4
_LONGEST_PAUSE_SECONDS = 60
_CONFIGS = ("config.json", "adapter_config.json")
_CHECKPOINT = re.compile(r"checkpoint-([0-9]+)")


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

    def keep_for_offline(self) -> None:
        """Once all that is needed has been fetched: a start without the hub will find it by its revision."""


@dataclass(frozen=True)
class Folder:
    name: str
    path: Path
    files: Collection[str]
    sha: str | None = None
    pipeline_tag: str | None = None
    checkpoint: str | None = None  # its name, if it was chosen from a trainer's output folder

    @staticmethod
    def at(path: Path, name: str, sha: str | None = None) -> "Folder":
        inner = (entry for folder in path.iterdir() if folder.is_dir() for entry in folder.glob("*"))
        files = {str(entry.relative_to(path)) for entry in (*path.iterdir(), *inner) if not os.path.isdir(entry)}  # noqa: PTH112
        return Folder(name, path, files, sha)

    def fetch(self, files: Collection[str]) -> Path:
        return self.path

    def open(self, file: str) -> BinaryIO:
        return (self.path / file).open("rb")

    def keep_for_offline(self) -> None:
        pass


@dataclass(frozen=True)
class Repository:
    name: str
    id: str  # with its owner, which an old name such as gpt2 lacks
    revision: str
    cache: CachedRepository
    files: Collection[str]
    sha: str
    pipeline_tag: str | None

    def fetch(self, files: Collection[str]) -> Path:
        snapshot = self.cache.snapshot(self.sha)
        if missing := [file for file in files if not (snapshot / file).exists()]:
            logger.info(f"Downloading {some(missing)} from {self.name}")
        bar = None if sys.stderr.isatty() else LoggedBar
        with _hub_errors(self.name, self.revision):
            for file in missing:
                _while_busy(_ATTEMPTS)(
                    hub.hf_hub_download,
                    self.name,
                    file,
                    revision=self.sha,
                    cache_dir=self.cache.root,
                    token=_token(),
                    tqdm_class=bar,
                )
        return snapshot

    def open(self, file: str) -> BinaryIO:
        if (cached := self.cache.snapshot(self.sha) / file).exists():
            return cached.open("rb")
        with _hub_errors(self.name, self.revision):
            files = hub.HfFileSystem(endpoint=constants.ENDPOINT, token=_token())
            return cast(BinaryIO, files.open(f"{self.id}/{file}", revision=self.sha, block_size=1 << 18))

    def keep_for_offline(self) -> None:
        self.cache.point(self.revision, self.sha)


def locate(name: str, revision: str | None, cache: Path | None) -> Source:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if path.is_dir():
        if revision is not None and _CHECKPOINT.fullmatch(revision):
            return _checkpoint(path.absolute(), name, revision)
        if revision is not None:
            logger.warning(f"--revision {revision} has no effect: {name} is a folder")
        return _newest_checkpoint(Folder.at(path.absolute(), name))
    if path.exists():
        raise Problem(
            f"{name} is a file, not a model's folder",
            "Give the folder that holds config.json and the weights, or a GGUF file",
        )
    repo = name.rstrip("/")
    if not _REPO_ID.fullmatch(repo):
        raise Problem(
            f"No such folder: {path.absolute()}",
            "Check the path (in a container, that it is mounted), or give a hub id such as owner/name",
        )
    return _locate_repository(repo, revision or "main", CachedRepository.of(repo, cache))


def pinned_revision(source: Source) -> str | None:
    """What has `locate` find these very files again, after the branch or the trainer has moved on."""
    return source.sha or (source.checkpoint if isinstance(source, Folder) else None)


def _checkpoint(output: Path, name: str, checkpoint: str) -> Folder:
    if not (output / checkpoint).is_dir():
        raise Problem(f"{name} has no {checkpoint}", "Restore it, or serve another checkpoint")
    return replace(Folder.at(output / checkpoint, str(Path(name, checkpoint))), checkpoint=checkpoint)


def _newest_checkpoint(folder: Folder) -> Folder:
    """A trainer that was stopped, or that never called `save_model`, leaves only its checkpoint-N folders."""
    if any(config in folder.files for config in _CONFIGS):
        return folder
    saved = (re.fullmatch(rf"({_CHECKPOINT.pattern})/(.+)", file) for file in folder.files)
    steps = {int(found[2]): found[1] for found in saved if found and found[3] in _CONFIGS}
    # The newest may be half written.
    whole = [step for step, name in steps.items() if has_weights(folder.path / name)]
    if not whole:
        return folder
    newest = steps[max(whole)]
    logger.info(f"Using {newest}, the newest checkpoint in {folder.name}")
    return _checkpoint(folder.path, folder.name, newest)


def _locate_repository(repo: str, revision: str, cache: CachedRepository) -> Source:
    cached = cache.find(revision)
    can_do_without = cached is not None and has_weights(cached)
    try:
        if constants.HF_HUB_OFFLINE:
            raise Problem(
                f"Offline mode is on, and {repo} is neither a folder nor cached in {cache.root}",
                "Unset HF_HUB_OFFLINE to download it, or point HF_HOME at a cache that has it",
            )
        with _hub_errors(repo, revision):
            ask = _while_busy(1 if can_do_without else _ATTEMPTS)
            info = ask(
                hub.HfApi(constants.ENDPOINT).model_info,
                repo,
                revision=revision,
                timeout=_HUB_TIMEOUT_SECONDS,
                token=_token(),
            )
        files = {file.rfilename for file in info.siblings or ()}
        found = Repository(repo, info.id, revision, cache, files, info.sha or revision, info.pipeline_tag)
        if can_do_without:
            # A gated repository lists its files for anyone. Only a download shows whether we may have them.
            found.fetch(files.intersection(_CONFIGS))
    except Problem as problem:
        if cached is None:
            raise
        level, reason = ("INFO", "offline mode is on") if constants.HF_HUB_OFFLINE else ("WARNING", problem.cause)
        logger.log(level, f"Using the cached copy of {repo}: {reason}")
        return Folder.at(cached, repo, sha=cached.name)
    return found


def _while_busy(attempts: int) -> tenacity.Retrying:
    """huggingface_hub retries only some of its requests."""

    def is_busy(error: BaseException) -> bool:
        return isinstance(error, errors.HfHubHTTPError) and error.response.status_code in _BUSY

    def pause(state: tenacity.RetryCallState) -> float:
        error = state.outcome.exception() if state.outcome else None
        asked = error.response.headers.get("Retry-After", "") if isinstance(error, errors.HfHubHTTPError) else ""
        seconds = min(int(asked) if asked.isdecimal() else state.attempt_number, _LONGEST_PAUSE_SECONDS)
        logger.info(f"The hub is busy; asking again in {seconds} s")
        return seconds

    retry, stop = tenacity.retry_if_exception(is_busy), tenacity.stop_after_attempt(attempts)
    return tenacity.Retrying(
        retry=retry, stop=stop, wait=lambda state: 0 if stop(state) else pause(state), reraise=True
    )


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
