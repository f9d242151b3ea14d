"""Writes a model's folder, with its checksums."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastdeploy_vl.checkpoint import checksums
from fastdeploy_vl.checkpoint.tensors import INDEX
from fastdeploy_vl.conversion import shards
from fastdeploy_vl.conversion.destination import Destination
from fastdeploy_vl.conversion.shards import Entry
from fastdeploy_vl.core.progress import progress_bar


@dataclass(frozen=True)
class Contents:
    """Everything that goes into a model's folder."""

    config: Mapping[str, Any]
    entries: Sequence[Entry]
    files: Mapping[str, bytes]
    # This gives a shard's metadata from its entries.
    metadata: Callable[[Sequence[Entry]], Mapping[str, str]]


def write_folder(contents: Contents, destination: Destination) -> None:
    planned = shards.plan_shards(contents.entries)
    headers = {name: shards.header(shard, contents.metadata(shard)) for name, shard in planned.items()}
    files = dict(contents.files)
    if len(planned) > 1:
        files[INDEX] = _json(shards.index(planned))
    config = _json(contents.config)
    size = sum(entry.nbytes for entry in contents.entries)
    size += sum(len(data) for data in [*headers.values(), *files.values(), config])
    source_sizes = [entry.source_bytes for entry in contents.entries]

    digests: dict[str, str] = {}
    with (
        destination.draft(size) as folder,
        progress_bar("Converting the weights", sum(source_sizes)) as advance,
    ):
        for name, shard in planned.items():
            with (
                _hashed_file(folder / name, digests) as write,
                contextlib.closing(shards.stream(shard, budget=max(source_sizes))) as tensors,
            ):
                write(headers[name])
                for entry, data in tensors:
                    write(data.data)
                    del data  # `stream` needs this memory for the next entries.
                    advance(entry.source_bytes)
        _write_small_files(folder, files, config, digests)


def _write_small_files(
    folder: Path, files: Mapping[str, bytes], config: bytes, shard_digests: Mapping[str, str]
) -> None:
    """Writes `files`, the checksums and config.json. Nothing loads without the config, so it comes last."""
    digests = dict(shard_digests)

    def write_file(name: str, content: bytes) -> None:
        with _hashed_file(folder / name, digests) as write:
            write(content)

    for name, content in files.items():
        write_file(name, content)
    digests["config.json"] = hashlib.sha256(config).hexdigest()
    write_file(checksums.CHECKSUMS, checksums.encode(digests))
    write_file("config.json", config)


@contextlib.contextmanager
def _hashed_file(path: Path, digests: dict[str, str]) -> Iterator[Callable[[bytes | memoryview], None]]:
    """Yields a function that appends. At the end the file is on the disk, and its digest in `digests`."""
    digest = hashlib.sha256()
    with path.open("xb") as file:

        def write(data: bytes | memoryview) -> None:
            digest.update(data)
            file.write(data)

        yield write
        file.flush()
        os.fsync(file.fileno())
    digests[path.name] = digest.hexdigest()


def _json(value: object) -> bytes:
    return json.dumps(value, indent=1).encode()
