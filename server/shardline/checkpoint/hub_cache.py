"""Snapshots in the Hugging Face cache, and which of them can be served without the hub."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name


@dataclass(frozen=True)
class CachedRepository:
    folder: Path

    @staticmethod
    def of(repo: str, cache: Path | None) -> "CachedRepository":
        """TGI's users mount the cache itself at HF_HOME, where huggingface_hub expects the folder above it."""
        name = repo_folder_name(repo_id=repo, repo_type="model")
        roots = [cache.expanduser()] if cache else [Path(constants.HF_HUB_CACHE), Path(constants.HF_HOME)]
        return CachedRepository(next((root for root in roots if (root / name).is_dir()), roots[0]) / name)

    @property
    def root(self) -> Path:
        return self.folder.parent

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def find(self, revision: str) -> Path | None:
        """The revision's snapshot. If another program has moved `main` to one without weights, the newest with them."""
        own = self.snapshot(self._commit(revision))
        if revision != "main" or has_weights(own):
            return own if own.is_dir() else None
        refs = self.folder / "refs"
        taken = {self._commit(str(ref.relative_to(refs))) for ref in refs.rglob("*") if ref.is_file()}
        whole = [path for path in self.folder.glob("snapshots/*") if path.name not in taken and has_weights(path)]
        return max(whole, key=lambda path: path.stat().st_mtime, default=own) if own.is_dir() else None

    def point(self, revision: str, commit: str) -> None:
        """Records a branch's or a tag's commit, unless that would hide a snapshot with weights behind one without."""
        old = self._commit(revision)
        if old != commit and (has_weights(self.snapshot(commit)) or not has_weights(self.snapshot(old))):
            with suppress(OSError):  # a read-only cache still serves
                (ref := self.folder / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(commit)

    def _commit(self, revision: str) -> str:
        ref = self.folder / "refs" / revision
        return ref.read_text().strip() if ref.is_file() else revision


def has_weights(snapshot: Path) -> bool:
    """All that its index names, if it has one."""
    indexes = list(snapshot.glob("*.index.json"))
    for index in indexes:
        with suppress(AttributeError, KeyError, OSError, TypeError, ValueError):
            if all((snapshot / file).exists() for file in set(json.loads(index.read_bytes())["weight_map"].values())):
                return True
    kinds = ("*.gguf", "*/*.gguf") if indexes else ("*.safetensors", "*model*.bin", "*.gguf", "*/*.gguf")
    return any(file.exists() for kind in kinds for file in snapshot.glob(kind))
