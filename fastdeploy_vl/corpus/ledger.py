"""The latest entry of every file. They lie in a temporary database, so that their fields take no memory."""

import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from fastdeploy_vl.corpus.listing import order_of
from fastdeploy_vl.corpus.records import Entry, Status
from fastdeploy_vl.corpus.state import State, dump_entry, load_entry

_CREATE = """
CREATE TABLE entries (
    url BLOB PRIMARY KEY, revision INTEGER, version TEXT, status TEXT, name BLOB, position BLOB, line BLOB
)
"""
_KEEP_LATEST = """
INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?)
ON CONFLICT (url) DO UPDATE SET
    revision = excluded.revision, version = excluded.version, status = excluded.status,
    name = excluded.name, position = excluded.position, line = excluded.line
WHERE excluded.revision > revision
"""


class Standing(NamedTuple):
    """Holds as much of an entry as planning needs."""

    version: str
    status: Status
    name: str


class Ledger:
    def __init__(self, state: State) -> None:
        self._state = state
        self._known_groups: set[str] = set()
        self._database = sqlite3.connect("")  # SQLite keeps an unnamed database on disk, and deletes it.
        self._database.execute(_CREATE)

    def refresh(self) -> None:
        """Takes in the groups that any shard has finished since the last call."""
        new_groups = [name for name in self._state.group_names() if name not in self._known_groups]
        self._database.executemany(_KEEP_LATEST, map(_row_of, self._state.entries_of(new_groups)))
        self._known_groups.update(new_groups)

    def standings(self) -> dict[str, Standing]:
        """Gives every file's standing by its URL, in the order of the URLs."""
        rows = self._database.execute("SELECT url, version, status, name FROM entries ORDER BY url")
        return {
            _text(url): Standing(version, Status(status), _text(name)) for url, version, status, name in rows
        }

    def entry_of(self, url: str) -> Entry | None:
        row = self._database.execute("SELECT line FROM entries WHERE url = ?", [_bytes(url)]).fetchone()
        return load_entry(row[0]) if row else None

    def entries(self) -> Iterator[Entry]:
        """Yields the entries in the order of their names."""
        for (line,) in self._database.execute("SELECT line FROM entries ORDER BY position, url"):
            yield load_entry(line)

    def close(self) -> None:
        self._database.close()


def _row_of(entry: Entry) -> tuple[object, ...]:
    return (
        _bytes(entry.url),
        entry.revision,
        entry.version,
        entry.status.value,
        _bytes(entry.name),
        _bytes(order_of(entry.name)),
        dump_entry(entry).encode(),
    )


def _bytes(path: str) -> bytes:
    """Encodes a path for a BLOB column. SQLite's text must be valid Unicode, and a path need not be."""
    return path.encode(errors="surrogatepass")


def _text(path: bytes) -> str:
    return path.decode(errors="surrogatepass")
