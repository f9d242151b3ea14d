"""Defines the layout of an output folder.

    report.md, report.json, report_files/, report.chunks.jsonl, fields.csv     what users read
    .fastdeploy-vl/
        report/               the state of one name, beside its files even in a mirrored subfolder
            owner.json        the source that has the name, and the content that was published
            files.json        the digest of each file that we wrote, which tells a later edit
            pictures.json     what each picture shows
            page-1.json       a saved page
            readings/         every result by what its page shows, in a folder for each version of the file
            staged/           files that are not yet published
        .pointers/            where a reading lies, for a page that turns up in another document
        .index/               names by their source's path and content
        .fields/              the rows of fields.csv
        .version              the folder's format
        .models.json          servers that have been pooled as one model

The entries that begin with a dot are only at the top, and no document's name begins with one. Apart from the
values of fields and their labels, they hold none of a document's text.
"""

import contextlib
import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.files import write_atomically
from fastdeploy_vl.documents import exact_json

STATE = ".fastdeploy-vl"
PICTURES_SUFFIX = "_files"
# The output of shards and of Ray has this file, and none of the state above.
CORPUS_MARKER = f"{STATE}/.corpus/version"

_SIDE_FILE = re.compile(r"(fields|.*\.chunks)(-\d+)?\.(csv|jsonl)", re.DOTALL)
_MAX_STEM_BYTES = 200  # File systems allow 255, and suffixes need some room.


class Extra(Enum):
    """A document's optional files. Once one kind is written, every later run keeps it up to date."""

    CHUNKS = "chunks"
    TABLES = "tables"
    DRAWINGS = "drawings"


class Alias(NamedTuple):
    """The output's name for a file that is only a downloaded copy."""

    source: str
    stem: str


@dataclass(frozen=True)
class OutputOptions:
    """The options that say what a run writes, and where."""

    folder: Path
    mirrored: Path | None  # The subfolders below this one are kept in the output.
    extras: frozenset[Extra]
    page_markers: bool
    aliases: Mapping[Path, Alias] = field(default_factory=dict)

    def alias_of(self, source: Path) -> Alias:
        return self.aliases.get(source) or Alias(str(source), stem_of(source))

    def folder_for(self, source: Path) -> Path:
        if not self.mirrored:
            return self.folder
        return self.folder / Path(os.path.abspath(source)).parent.relative_to(self.mirrored)


@contextlib.contextmanager
def locked(output: Path) -> Iterator[None]:
    """Creates the output folder, and keeps other runs out of it."""
    if os.path.exists(output / CORPUS_MARKER):
        raise InputError(f"{output} was written by shards or by Ray: go on with parse_corpus")
    lock = filelock.FileLock(output / STATE / ".lock", timeout=0)
    try:
        (output / STATE).mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"another run is writing to {output}") from None
    except OSError as error:
        raise InputError(f"cannot write to {output}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


def is_our_output(path: Path, is_folder: Callable[[Path], bool] = os.path.isdir) -> bool:
    """Tells whether a file or folder among the inputs is the output of some run."""
    state = path.parent / STATE
    if _SIDE_FILE.fullmatch(path.name):
        return is_folder(state)
    if path.suffix in (".md", ".json"):
        return is_folder(state / path.stem)
    if path.name.endswith(PICTURES_SUFFIX):
        return is_folder(state / path.name.removesuffix(PICTURES_SUFFIX))
    return is_folder((path / CORPUS_MARKER).parent)


def stem_of(file: Path) -> str:
    """Gives the stem from which a source's names are made."""
    shortened = os.fsencode(file.stem)[:_MAX_STEM_BYTES].decode(errors="ignore")
    return shortened.lstrip(".") or "document"


def numbered_names(stem: str) -> Iterator[str]:
    """Yields `stem`, `stem-2`, `stem-3` and so on, which are tried in turn when a name is taken."""
    yield stem
    for number in itertools.count(2):
        yield f"{stem}-{number}"


def stays_inside(name: str) -> bool:
    """Tells whether a recorded path is within its folder. An output folder may have come from anybody."""
    return not os.path.isabs(name) and ".." not in Path(name).parts


def key_of(*parts: object) -> str:
    """Gives a digest of JSON values, which serves as a file's name or to tell a change."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def read_object(path: Path) -> dict[str, Any]:
    """Reads a JSON object. A file that is missing or damaged counts as an empty one."""
    try:
        value = exact_json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def write_object(path: Path, value: object) -> None:
    write_atomically(path, exact_json.dumps(value).encode())
