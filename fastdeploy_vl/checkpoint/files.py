"""Reads a checkpoint's small files, however they were saved."""

import json
from pathlib import Path
from typing import Any

from fastdeploy_vl.core.errors import CheckpointError

_LFS_POINTER = b"version https://git-lfs"


def read_bytes(path: Path, limit: int = -1) -> bytes:
    """Reads a file, or its first `limit` bytes. Rejects a Git LFS pointer."""
    try:
        with path.open("rb") as file:
            data = file.read(limit)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    if data.startswith(_LFS_POINTER):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
    return data


def read_text(path: Path) -> str:
    """Reads UTF-8 or UTF-16, with or without a byte order mark."""
    data = read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not Unicode text: {error}") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """Reads a JSON object. A missing file gives an empty one if it is `optional`."""
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return value
