"""Keeps the state that all runs over one output share, in plain files that are only ever written whole.

A group is the input files that a worker gets at once, and its record has an `Entry` with the outcome of each.
A shard is the part of the corpus that one driver reads.

.fastdeploy-vl/.corpus/
    version             the format; it is written before anything else
    settings/KEY.json   the model and the options
    groups/ID.jsonl     the record of a finished group, which is written after its documents
    attempts/ID.json    the files of a group that is under way, or whose driver was killed
    ended/SHARD         it changes whenever that shard ends
"""

import dataclasses
import json
import logging
import posixpath
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.corpus.records import Entry, Status
from fastdeploy_vl.corpus.storage import Place
from fastdeploy_vl.documents import exact_json
from fastdeploy_vl.documents.store.layout import CORPUS_MARKER, STATE, key_of

logger = logging.getLogger(__name__)

_VERSION = b"1\n"
_FILES_AT_ONCE = 128  # This many records are fetched side by side.


class State:
    """Reads and writes the state's files in one output."""

    def __init__(self, output: Place) -> None:
        self._output = output
        self._marker = output / CORPUS_MARKER
        folder = output / posixpath.dirname(CORPUS_MARKER)
        self._settings = folder / "settings"
        self._groups = folder / "groups"
        self._attempts = folder / "attempts"
        self._ended = folder / "ended"

    def exists(self) -> bool:
        return self._marker.exists()

    def create(self) -> None:
        """Marks a new output. One that holds other files is refused, since documents might replace them."""
        # Another shard may start at any moment. It writes the marker first, so that is looked for last.
        has_files = any(not name.startswith(".") for name in self._output.names())
        has_other_state = any(name != ".corpus" for name in (self._output / STATE).names())
        if self.exists():
            if self._marker.read() != _VERSION:
                raise InputError(f"{self._output.url} was written by a later release")
        elif has_files or has_other_state:
            raise InputError(
                f"{self._output.url} has other files: shards, Ray and URLs need an output of their own"
            )
        else:
            self._output.check_bucket()
            self._marker.write(_VERSION)

    def claim(self, settings: Mapping[str, object]) -> None:
        """Records a worker's model and options, and refuses them if the output has others."""
        name = f"{key_of(settings)}.json"
        names = self._settings.names()
        if not _visible(names):
            # Of two runs that get here at once, at least one sees the other's file.
            (self._settings / name).write(json.dumps(settings).encode())
            names = self._settings.names()
            if set(_visible(names)) - {name}:
                (self._settings / name).remove()
        elif name in names:
            return

        others = [other for other in _visible(names) if other != name]
        if others:
            differing = ", ".join(self._differences(settings, others)) or "settings"
            raise InputError(
                f"{self._output.url} was begun with another {differing}: "
                "give what the first run had, or use a new output"
            )

    def commit(self, entries: Iterable[Entry]) -> None:
        """Writes the record of a finished group."""
        lines = "".join(f"{dump_entry(entry)}\n" for entry in entries)
        (self._groups / f"{uuid.uuid4().hex}.jsonl").write(lines.encode())

    def group_names(self) -> list[str]:
        return _visible(self._groups.names())

    def entries_of(self, group_names: Sequence[str]) -> Iterator[Entry]:
        for name, content in _contents(self._groups, group_names):
            try:
                yield from [load_entry(line) for line in content.splitlines()]
            except (ValueError, TypeError, LookupError):
                logger.warning("%s is damaged, so its files are read again", (self._groups / name).url)

    def begin_attempt(self, source_keys: Sequence[str]) -> str:
        """Notes that these files, each given by its `Source.key`, are under way. Returns the note's name."""
        name = f"{uuid.uuid4().hex}.json"
        (self._attempts / name).write(json.dumps(source_keys).encode())
        return name

    def end_attempt(self, name: str) -> None:
        (self._attempts / name).remove()

    def attempts(self) -> dict[str, list[str]]:
        """Gives the keys of each attempt's files, by the attempt's name."""
        names = _visible(self._attempts.names())
        return {name: json.loads(content) for name, content in _contents(self._attempts, names)}

    def note_end(self, shard: str) -> None:
        (self._ended / shard).write(uuid.uuid4().bytes)

    def ends(self) -> dict[str, bytes]:
        """Gives a random value for each shard that has ended. Two calls differ if one ended between them."""
        return dict(_contents(self._ended, _visible(self._ended.names())))

    def _differences(self, settings: Mapping[str, object], other_names: Sequence[str]) -> list[str]:
        own = json.loads(json.dumps(settings))
        others = [json.loads(content) for _, content in _contents(self._settings, other_names)]
        return [name for name in own if any(other.get(name) != own[name] for other in others)]


def dump_entry(entry: Entry) -> str:
    values = {each.name: getattr(entry, each.name) for each in dataclasses.fields(entry)}
    return exact_json.dumps(values | {"status": entry.status.value})


def load_entry(line: bytes) -> Entry:
    values = exact_json.loads(line)
    return Entry(**values | {"status": Status(values["status"])})


def _visible(names: Iterable[str]) -> list[str]:
    """Leaves out the local files that are still being written."""
    return sorted(name for name in names if not name.startswith("."))


def _contents(folder: Place, names: Sequence[str]) -> Iterator[tuple[str, bytes]]:
    for start in range(0, len(names), _FILES_AT_ONCE):
        batch = names[start : start + _FILES_AT_ONCE]
        for name, content in zip(batch, folder.read_many(batch), strict=True):
            if content is not None:
                yield name, content
