"""Fetching from the Hugging Face hub into its usual cache.

The weights come last, so a snapshot that has them is complete and opens without the hub.
"""

import contextlib
import fnmatch
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub.constants
from huggingface_hub.utils.tqdm import tqdm

from fastdeploy_vl.checkpoint.listing import list_tensors
from fastdeploy_vl.core.errors import CheckpointError

_VOCABULARIES = ("tokenizer.model", "merges.txt")  # we never read them, but a conversion carries them


class _NoBar(tqdm):
    """The hub draws bars for a snapshot even when all of it is cached."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


def fetch_config(repository: str, revision: str = "main") -> Path:
    """A folder with at least config.json."""
    return _fetch_small_files(repository, revision, ["config.json"])


def fetch_checkpoint(repository: str, revision: str = "main", *, weights: bool = True) -> Path:
    """Each shard that is not cached gets a progress bar, if stderr is a terminal."""
    folder = _fetch_small_files(repository, revision, ["*.json", "*.jinja", *_VOCABULARIES])
    if weights and not _has_weights(folder):
        _fetch_first_kind(repository, folder.name, ["*.safetensors", "pytorch_model*.bin"])
    return folder


def fetch_adapter(repository: str) -> Path:
    """A folder with a PEFT adapter's config and weights."""
    with _explained(repository):
        folder = Path(huggingface_hub.hf_hub_download(repository, "adapter_config.json")).parent
    kinds = ["adapter_model.safetensors", "adapter_model.bin"]
    if not any((folder / name).exists() for name in kinds):
        _fetch_first_kind(repository, folder.name, kinds)
    return folder


def fetch_files(repository: str, names: Sequence[str]) -> Path:
    """A folder with these, all of one commit."""
    with _explained(repository):
        folder = Path(huggingface_hub.hf_hub_download(repository, names[0])).parent
        for name in names[1:]:
            huggingface_hub.hf_hub_download(repository, name, revision=folder.name)
    return folder


def _fetch_first_kind(repository: str, commit: str, patterns: list[str]) -> None:
    """Fetches the top-level files that match the first pattern to match any."""
    with _explained(repository):
        files = [
            name for name in huggingface_hub.list_repo_files(repository, revision=commit) if "/" not in name
        ]
        for name in next(filter(None, (fnmatch.filter(files, pattern) for pattern in patterns)), []):
            huggingface_hub.hf_hub_download(repository, name, revision=commit)


def _fetch_small_files(repository: str, revision: str, patterns: list[str]) -> Path:
    if huggingface_hub.constants.HF_HUB_OFFLINE and (folder := _cached_snapshot(repository, revision)):
        return folder
    with _explained(repository if revision == "main" else f"{repository} at the revision {revision}"):
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    repository,
                    revision=revision,
                    allow_patterns=patterns,
                    ignore_patterns=["*/*"],
                    tqdm_class=_NoBar,
                )
            )
        except Exception:
            # Offline, the hub refuses a snapshot that lacks any match, and transformers fetches fewer.
            if folder := _cached_snapshot(repository, revision):
                return folder
            raise


def _cached_snapshot(repository: str, revision: str) -> Path | None:
    """Only one with its weights. Found by the cache's layout: importing the client takes half a second."""
    home = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    with contextlib.suppress(OSError, ValueError):
        branch = home / "refs" / revision
        folder = home / "snapshots" / (branch.read_text().strip() if branch.is_file() else revision)
        if (folder / "config.json").exists() and _has_weights(folder):
            return folder
    return None


def _has_weights(folder: Path) -> bool:
    try:
        return bool(list_tensors(folder))
    except CheckpointError:
        return False


@contextlib.contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's errors and those of its HTTP client share no base
        cause = " ".join(str(error).split())[:300]
        raise CheckpointError(
            f"{repository} is not a folder here, and cannot be downloaded: {cause}"
        ) from error
