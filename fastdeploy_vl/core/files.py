"""Writes files atomically, so that a crash cannot leave half of one."""

import secrets
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    """Writes the file atomically: a kill leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
