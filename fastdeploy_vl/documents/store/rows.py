"""The rows of fields.csv: one for each document that the output folder has had with a schema."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from fastdeploy_vl.core.files import write_atomically
from fastdeploy_vl.documents.export.spreadsheets import as_csv
from fastdeploy_vl.documents.fields.record import Record
from fastdeploy_vl.documents.store.layout import STATE, key_of, read_object, write_object
from fastdeploy_vl.documents.store.own_files import OwnFiles

_VERSION = 1


class Row(BaseModel):
    """A document's fields, or why it has none."""

    version: int = _VERSION
    first: float  # This is when the document first came, which orders the rows.
    source: Any  # This is the path as the user gave it. Like the next, it need not be valid Unicode.
    real_path: Any
    columns: Sequence[str]
    # These are digests of what the values came from: the `file`, the `schema`, and the `request`.
    causes: Mapping[str, str] = {}
    fields: dict[str, Any] = {}
    flags: dict[str, Any] = {}
    evidence: dict[str, Any] = {}
    failure: Any = None
    failed_content: str | None = None  # The file had this digest when it failed.

    @property
    def content(self) -> str | None:
        return self.causes.get("file")

    @property
    def has_values(self) -> bool:
        return "schema" in self.causes

    def has_values_of(self, sha256: str) -> bool:
        """Tells whether the row has values, and they came from a file with this content."""
        return self.has_values and self.content == sha256

    @property
    def shows_values(self) -> bool:
        """Tells whether the values still apply. They are kept in case a damaged file is restored."""
        return self.failed_content in (None, self.content)

    @property
    def record(self) -> Record:
        return Record(self.fields, self.flags, self.evidence)


def rows_folder(root: Path) -> Path:
    return root / STATE / ".fields"


class Rows:
    """Keeps each row in a file of its own, which is written as its document ends."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._folder = rows_folder(root)
        self._stale_marker = self._folder / "stale"  # It exists while fields.csv lags behind the rows.
        self.edited_csvs: list[Path] = []  # These were found when fields.csv was last written.
        self._unreadable: list[Row] = []
        self._failed_now: list[Row] = []

    @property
    def is_csv_stale(self) -> bool:
        return self._stale_marker.exists()

    def get(self, source: Path) -> Row | None:
        return _read_row(self._path(os.path.realpath(source)))

    def put(self, source: Path, columns: Sequence[str], causes: Mapping[str, str], record: Record) -> None:
        row = self._blank_row(source, columns)
        row.causes = causes
        row.fields = record.fields
        row.flags = record.flags
        row.evidence = record.evidence
        self._write(row)

    def put_failure(self, source: Path, columns: Sequence[str], sha256: str, reason: str) -> None:
        """Notes why a document failed."""
        row = self.get(source)
        if not (row and row.has_values):
            row = self._blank_row(source, columns)
            row.causes = {"file": sha256}
        row.failure = reason
        row.failed_content = sha256
        self._write(row)
        self._failed_now.append(row)

    def note_unreadable(self, source: Path, columns: Sequence[str], reason: str) -> None:
        """Flags a missing or unreadable file in this run's CSV only, since its content is unknown."""
        row = self.get(source) or self._blank_row(source, columns)
        row.failure = reason
        self._unreadable.append(row)

    def move(self, earlier_path: str, source: Path) -> None:
        """Hands the row of the file at a real path to `source`."""
        row = _read_row(self._path(earlier_path))
        if row:
            row.source = str(source)
            row.real_path = os.path.realpath(source)
            self._write(row)
            self._path(earlier_path).unlink()

    def settle(self, source: Path, sha256: str) -> None:
        """Makes the row agree with the content that was just published."""
        row = self.get(source)
        if not row:
            return
        if row.content != sha256:
            blank = self._blank_row(source, row.columns)
            blank.causes = {"file": sha256}
            if row.failed_content == sha256:
                blank.failure = row.failure
            else:
                blank.failure = "the file has changed, and was read without a schema"
            self._write(blank)
        elif not row.shows_values:
            row.failure = None
            row.failed_content = None
            self._write(row)

    def write_csv(self) -> Path | None:
        """Writes all rows, in the order in which their documents first came."""
        stored = list(filter(None, map(_read_row, self._folder.glob("*.json"))))
        rows = {row.real_path: row for row in stored}
        for row in self._repeated_failures(stored):
            self._path(row.real_path).unlink()
            del rows[row.real_path]
        rows.update((row.real_path, row) for row in self._unreadable)
        ordered = sorted(rows.values(), key=lambda row: row.first)

        files = OwnFiles(self._root, self._folder / "written")
        name = files.free_name("fields.csv")
        drafts = {}
        if ordered:
            drafts[name] = self._folder / "draft"
            write_atomically(drafts[name], as_csv(_table(ordered)))
        self.edited_csvs = files.replace(drafts)
        self._stale_marker.unlink(missing_ok=True)
        return self._root / name if ordered else None

    def _repeated_failures(self, rows: Sequence[Row]) -> list[Row]:
        """Finds the old rows of failed files that were moved or copied.

        A file that cannot be opened gets no name, so the catalog cannot follow it.
        """
        failed_paths = {row.real_path for row in self._failed_now}
        failed_files = {(row.content, os.path.basename(row.real_path)) for row in self._failed_now}
        present_contents = {row.content for row in rows if row.content and os.path.exists(row.real_path)}

        repeated = []
        for row in rows:
            if row.has_values or row.real_path in failed_paths:
                continue
            was_moved = row.content in present_contents and not os.path.exists(row.real_path)
            was_copied = (row.content, os.path.basename(row.real_path)) in failed_files
            if was_moved or was_copied:
                repeated.append(row)
        return repeated

    def _blank_row(self, source: Path, columns: Sequence[str]) -> Row:
        earlier = self.get(source)
        first = earlier.first if earlier else time.time()
        return Row(first=first, source=str(source), real_path=os.path.realpath(source), columns=columns)

    def _write(self, row: Row) -> None:
        self._folder.mkdir(exist_ok=True)
        self._stale_marker.touch()
        stored = {name: value for name, value in row if value is not None}
        write_object(self._path(row.real_path), stored)

    def _path(self, real_path: str) -> Path:
        return self._folder / f"{key_of(real_path)}.json"


def _read_row(path: Path) -> Row | None:
    try:
        row = Row.model_validate(read_object(path))
    except ValidationError:
        return None
    return row if row.version == _VERSION else None


def _table(rows: Sequence[Row]) -> list[list[object]]:
    columns = list(dict.fromkeys(name for row in rows for name in row.columns))
    table = [csv_header(columns)]
    for row in rows:
        record = row.record if row.shows_values else Record()
        table.append(csv_row(row.source, columns, record, row.failure))
    return table


def csv_header(columns: Sequence[str]) -> list[object]:
    return [_unused_name("source", columns), *columns, _unused_name("flags", columns)]


def csv_row(source: str, columns: Sequence[str], record: Record, failure: str | None) -> list[object]:
    flags = [f"{name}: {reason}" for name, reason in record.flags.items()]
    if failure:
        flags.append(f"failed: {failure}")
    values = [record.fields.get(column) for column in columns]
    return [source, *values, "; ".join(flags)]


def _unused_name(name: str, columns: Sequence[str]) -> str:
    while name in columns:
        name = f"_{name}"
    return name
