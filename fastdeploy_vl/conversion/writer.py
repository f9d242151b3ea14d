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
    config: Mapping[str, Any]
    entries: Sequence[Entry]
    files: Mapping[str, bytes]
    metadata: Callable[[Sequence[Entry]], Mapping[str, str]]  # for the header of a shard with these


def write_folder(contents: Contents, destination: Destination) -> None:
    planned = shards.plan_shards(contents.entries)
    headers = {name: shards.header(shard, contents.metadata(shard)) for name, shard in planned.items()}
    files = dict(contents.files) | ({INDEX: _json(shards.index(planned))} if len(planned) > 1 else {})
    config = _json(contents.config)
    size = sum(entry.nbytes for entry in contents.entries)
    size += sum(map(len, [*headers.values(), *files.values(), config]))
    work = [entry.source_bytes for entry in contents.entries]

    digests: dict[str, str] = {}
    with destination.draft(size) as folder, progress_bar("Converting the weights", sum(work)) as advance:
        for name, shard in planned.items():
            with (
                _hashed_file(folder / name, digests) as write,
                contextlib.closing(shards.stream(shard, max(work))) as tensors,
            ):
                write(headers[name])
                for entry, data in tensors:
                    write(data.data)
                    del data
                    advance(entry.source_bytes)
        # Nothing loads without config.json, so it comes last.
        listed = {
            name: hashlib.sha256(data).hexdigest() for name, data in (files | {"config.json": config}).items()
        }
        files |= {checksums.CHECKSUMS: checksums.encode(digests | listed), "config.json": config}
        for name, content in files.items():
            with _hashed_file(folder / name, digests) as write:
                write(content)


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
