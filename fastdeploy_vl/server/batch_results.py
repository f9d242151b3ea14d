"""A batch's output file. Results are added as they come, and put into the input's order at the end."""

import contextlib
import fcntl
import json
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import pydantic_core

from fastdeploy_vl.core.errors import FastDeployVLError, InputError

_ID_START = "batch_req_"
_LINE_START = f'{{"id":"{_ID_START}'.encode()
_TABLES = """
CREATE TABLE earlier (custom_id TEXT PRIMARY KEY, id TEXT, start INT, size INT);
CREATE TABLE claimed (custom_id TEXT PRIMARY KEY, line INT);
CREATE TABLE results (line INT PRIMARY KEY, start INT, size INT);
"""
_EARLIER = "FROM earlier WHERE custom_id = ? AND instr(id, ?) = 1"
_IN_ORDER = "SELECT start, size FROM results ORDER BY line"
_LEFT_OVER = (
    "SELECT start, size FROM earlier WHERE custom_id NOT IN (SELECT custom_id FROM claimed) ORDER BY start"
)


class Results:
    """The index lies on disk, so memory does not grow with the file."""

    def __init__(self, path: Path, file: BinaryIO, index: sqlite3.Connection, model_digest: str) -> None:
        self._path, self._file, self._index, self._prefix = path, file, index, _ID_START + model_digest[:16]
        index.executescript(_TABLES)
        self._read_earlier()

    def id_for(self, *digests: str) -> str:
        """A result's id says what it answers, so that resuming needs no other file. Fewer give its start."""
        return self._prefix + "".join(digest[:16] for digest in digests)

    def claim(self, custom_id: str, line: int) -> int:
        """The first line that has this id."""
        self._index.execute("INSERT OR IGNORE INTO claimed VALUES (?, ?)", (custom_id, line))
        return int(
            self._index.execute("SELECT line FROM claimed WHERE custom_id = ?", (custom_id,)).fetchone()[0]
        )

    def has(self, custom_id: str, id_start: str) -> bool:
        return bool(self._index.execute(f"SELECT 1 {_EARLIER}", (custom_id, id_start)).fetchone())

    def reuse(self, line: int, custom_id: str, id_start: str) -> bool:
        """Takes an earlier run's answer for the line, if there is one with such an id."""
        query = f"INSERT INTO results SELECT ?, start, size {_EARLIER}"
        return bool(self._index.execute(query, (line, custom_id, id_start)).rowcount)

    def add(self, line: int, result: Mapping[str, Any]) -> None:
        data, start = pydantic_core.to_json(result) + b"\n", self._file.seek(0, os.SEEK_END)
        self._file.write(data)
        self._file.flush()
        self._index.execute("INSERT INTO results VALUES (?, ?, ?)", (line, start, len(data)))

    def finish(self) -> int:
        """Replaces the file whole. Answers to requests that the input no longer has are kept, and counted."""
        with tempfile.NamedTemporaryFile(
            dir=self._path.parent, prefix=".", suffix=".partial", delete=False
        ) as draft:
            try:
                for query in (_IN_ORDER, _LEFT_OVER):
                    for start, size in self._index.execute(query):
                        self._file.seek(start)
                        draft.write(self._file.read(size).rstrip() + b"\n")
                draft.flush()
                os.fsync(draft.fileno())
                shutil.copymode(self._path, draft.name)
                os.replace(draft.name, self._path)
            finally:
                Path(draft.name).unlink(missing_ok=True)
        return int(self._index.execute(f"SELECT count(*) FROM ({_LEFT_OVER})").fetchone()[0])

    def _read_earlier(self) -> None:
        self._file.seek(start := 0)
        for number, line in enumerate(self._file, 1):
            try:
                if line.strip():
                    self._note(json.loads(line), start, len(line))
            except InputError:
                raise
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError, sqlite3.Error):
                if line.endswith(b"\n") or not _LINE_START.startswith(line[: len(_LINE_START)]):
                    raise InputError(
                        f"line {number} of {self._path} is no result of a batch, so it is not overwritten: "
                        "name another file"
                    ) from None
                self._file.truncate(start)  # a run was killed as it wrote this
                return
            if not line.endswith(b"\n"):
                self._file.write(b"\n")
            start += len(line)

    def _note(self, result: Mapping[str, Any], start: int, size: int) -> None:
        if not result["id"].startswith(_ID_START):
            raise ValueError
        if result["error"] is None:
            if not result["id"].startswith(self._prefix):
                raise InputError(
                    f"{self._path} has the results of another model or of other options: name another file"
                )
            row = result["custom_id"], result["id"], start, size
            self._index.execute("INSERT OR REPLACE INTO earlier VALUES (?, ?, ?, ?)", row)


@contextlib.contextmanager
def claimed_file(path: Path) -> Iterator[BinaryIO]:
    """Opens an output for this process alone. Any failure to write it becomes one of our errors."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another run is writing {path}") from None
            yield file
    except (OSError, sqlite3.Error) as error:
        raise FastDeployVLError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from None
