"""Downloads from the Hugging Face hub into its usual cache.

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

_VOCABULARIES = ("tokenizer.model", "merges.txt")  # We never read these, but a conversion copies them.
_MAX_CAUSE_CHARACTERS = 300  # Our error quotes this much of the hub's.


class _NoBar(tqdm):
    """A progress bar that shows nothing. The hub would draw one even for a snapshot that is all cached."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


def fetch_config(repository: str, revision: str = "main") -> Path:
    """Returns a folder with at least config.json."""
    return _fetch_small_files(repository, revision, ["config.json"])


def fetch_checkpoint(repository: str, revision: str = "main", *, weights: bool = True) -> Path:
    """Returns a folder with the checkpoint's small files, and with its weights if they are asked for.

    Each shard that is not cached gets a progress bar, if stderr is a terminal.
    """
    folder = _fetch_small_files(repository, revision, ["*.json", "*.jinja", *_VOCABULARIES])
    if weights and not _has_weights(folder):
        _fetch_weights(repository, folder.name, ["*.safetensors", "pytorch_model*.bin"])
    return folder


def fetch_adapter(repository: str) -> Path:
    """Returns a folder with a PEFT adapter's config and weights."""
    with _explain_download_errors(repository):
        folder = Path(huggingface_hub.hf_hub_download(repository, "adapter_config.json")).parent
    weight_files = ["adapter_model.safetensors", "adapter_model.bin"]
    if not any((folder / name).exists() for name in weight_files):
        _fetch_weights(repository, folder.name, weight_files)
    return folder


def fetch_files(repository: str, names: Sequence[str]) -> Path:
    """Returns a folder with the named files, all from one commit."""
    with _explain_download_errors(repository):
        folder = Path(huggingface_hub.hf_hub_download(repository, names[0])).parent
        for name in names[1:]:
            huggingface_hub.hf_hub_download(repository, name, revision=folder.name)
    return folder


def _fetch_weights(repository: str, commit: str, patterns: list[str]) -> None:
    """Downloads the top-level files of one format: that of the first pattern that matches any."""
    with _explain_download_errors(repository):
        all_files = huggingface_hub.list_repo_files(repository, revision=commit)
        top_level_files = [name for name in all_files if "/" not in name]
        for pattern in patterns:
            matches = fnmatch.filter(top_level_files, pattern)
            for name in matches:
                huggingface_hub.hf_hub_download(repository, name, revision=commit)
            if matches:
                return


def _fetch_small_files(repository: str, revision: str, patterns: list[str]) -> Path:
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        folder = _cached_snapshot(repository, revision)
        if folder:
            return folder
    description = repository if revision == "main" else f"{repository} at the revision {revision}"
    with _explain_download_errors(description):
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
            folder = _cached_snapshot(repository, revision)
            if folder:
                return folder
            raise


def _cached_snapshot(repository: str, revision: str) -> Path | None:
    """Returns the revision's folder in the cache, if it has its config and weights.

    The folder is found by the cache's layout, since importing the hub's client takes half a second.
    """
    home = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    with contextlib.suppress(OSError, ValueError):
        branch = home / "refs" / revision
        commit = branch.read_text().strip() if branch.is_file() else revision
        folder = home / "snapshots" / commit
        if (folder / "config.json").exists() and _has_weights(folder):
            return folder
    return None


def _has_weights(folder: Path) -> bool:
    try:
        return bool(list_tensors(folder))
    except CheckpointError:
        return False


@contextlib.contextmanager
def _explain_download_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's errors and those of its HTTP client share no base class.
        cause = " ".join(str(error).split())[:_MAX_CAUSE_CHARACTERS]
        raise CheckpointError(
            f"{repository} is not a folder here, and cannot be downloaded: {cause}"
        ) from error
