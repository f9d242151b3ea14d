"""Caches a checkpoint with an adapter merged into it, for a runtime that takes no adapters."""

import os
from collections.abc import Sequence
from pathlib import Path

import filelock

from fastdeploy_vl.checkpoint import identity
from fastdeploy_vl.checkpoint.adapter import open_adapter
from fastdeploy_vl.conversion.convert import small_files
from fastdeploy_vl.conversion.destination import Destination
from fastdeploy_vl.conversion.lora import merge_adapter
from fastdeploy_vl.conversion.shards import Entry, layout_metadata
from fastdeploy_vl.conversion.writer import Contents, write_folder
from fastdeploy_vl.core import host
from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.models.adapters import digest_of
from fastdeploy_vl.models.family import Family


def merged_folder(family: Family, adapter: str | os.PathLike[str]) -> Path:
    """Returns a folder with the merged model in Hugging Face's layout.

    The folder is written to the cache once for each model and adapter.
    """
    checkpoint = family.checkpoint
    tensors = merge_adapter(family, adapter)
    model_digest = identity.model_identity(checkpoint, None)
    adapter_digest = digest_of(open_adapter(adapter))
    merged_digest = identity.with_adapter(model_digest, adapter_digest)
    folder = host.cache_folder() / "merged" / merged_digest[:16]
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Servers that start together wait for the first.
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                entries = [Entry(name, tensor) for name, tensor in tensors.items()]
                files = small_files(checkpoint.folder)
                contents = Contents(checkpoint.config, entries, files, _metadata)
                write_folder(contents, Destination(folder, "conversion", overwrite=False))
                identity.note_written(folder)
    except OSError as error:
        raise FastDeployVLError(
            f"cannot write {folder} ({error}); set FASTDEPLOY_VL_CACHE to another folder"
        ) from None
    return folder


def _metadata(shard: Sequence[Entry]) -> dict[str, str]:
    """Returns a shard's metadata. It has our layout, which records what another tool had quantized."""
    return layout_metadata(shard) | {"format": "pt"}
