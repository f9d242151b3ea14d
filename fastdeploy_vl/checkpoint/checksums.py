"""Records and verifies the SHA-256 of every file in a converted or exported folder."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from fastdeploy_vl.checkpoint.files import read_json
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.core.progress import progress_bar

CHECKSUMS = "checksums.json"
_WRITER = "fastdeploy_vl"  # This tells our file from another tool's of the same name.
_BLOCK_BYTES = 4 << 20


def encode(digests: Mapping[str, str]) -> bytes:
    """Returns the contents of checksums.json, given the digests by file name."""
    return json.dumps({"written_by": _WRITER, "sha256": dict(sorted(digests.items()))}, indent=1).encode()


def exist(folder: Path) -> bool:
    """Tells whether the folder has checksums of ours, damaged or not."""
    if not os.path.isfile(folder / CHECKSUMS):
        return False
    try:
        return read_json(folder / CHECKSUMS).get("written_by") == _WRITER
    except CheckpointError:
        return True


def read(folder: Path) -> dict[str, str]:
    """Returns the digests by file name."""
    digests = read_json(folder / CHECKSUMS).get("sha256")
    if not (isinstance(digests, dict) and digests and all(Path(name).name == name for name in digests)):
        raise CheckpointError(f"{folder / CHECKSUMS} must give the sha256 of files of its own folder")
    return digests


def verify(folder: Path) -> list[str]:
    """Returns a line for each file that is missing or differs."""
    digests = read(folder)
    sizes = {name: os.path.getsize(folder / name) for name in digests if os.path.isfile(folder / name)}
    faults = [f"{name} is missing" for name in digests if name not in sizes]
    with progress_bar("Verifying the checksums", sum(sizes.values())) as advance:
        for name in sizes:
            try:
                if digest_of(folder / name, advance) != digests[name]:
                    faults.append(f"{name} has changed since it was written")
            except OSError as error:
                faults.append(f"{name} cannot be read: {error.strerror}")
    return faults


def check_source(folder: Path) -> None:
    """Rejects a source that fails its own checksums, so that new checksums never vouch for it."""
    if not exist(folder):
        return
    faults = verify(folder)
    if faults:
        raise CheckpointError(f"{folder} fails its checksums: {'; '.join(faults)}")


def digest_of(path: Path, advance: Callable[[float], None] = lambda _size: None) -> str:
    """Returns a file's SHA-256. `advance` is told the size of each block that was read."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
            advance(len(block))
    return digest.hexdigest()
