"""The fields of all the documents that an output folder has had, and its fields.csv."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastdeploy_vl.checkpoint.checksums import digest_of
from fastdeploy_vl.core.files import write_whole
from fastdeploy_vl.documents.export.spreadsheets import as_csv
from fastdeploy_vl.documents.fields.extraction import Record
from fastdeploy_vl.documents.store.saved import key_of
from fastdeploy_vl.documents.store.slots import STATE, OwnFiles, read_object

_VERSION = 1


class Records:
    """One file for each source, written as its document ends."""

    def __init__(self, output: Path) -> None:
        self._output, self._folder = output, output / STATE / ".fields"

    def get(self, source: Path, **causes: str) -> Record | None:
        """Only if it was put with these `causes`."""
        stored = read_object(self._path(source)) or {}
        if stored.get("version") != _VERSION or not stored["causes"].items() >= causes.items():
            return None
        return Record(stored["fields"], stored["flags"])

    def put(self, source: Path, record: Record, columns: Sequence[str], **causes: str) -> None:
        first = (read_object(self._path(source)) or {}).get("first", time.time())
        stored = {
            "version": _VERSION,
            "first": first,
            "source": str(source),
            "real_path": os.path.realpath(source),
            "columns": columns,
            "causes": causes,
        }
        write_whole(self._path(source), json.dumps(stored | record._asdict()).encode())

    def put_failure(self, source: Path, reason: str, columns: Sequence[str]) -> None:
        """Its row says so, and keeps earlier values only if the file is the same."""
        try:
            earlier = self.get(source, file=digest_of(source))
        except OSError:
            earlier = None
        if not earlier:
            self.put(source, Record({}, {}), columns)
        stored = read_object(self._path(source)) or {}
        write_whole(self._path(source), json.dumps(stored | {"failure": reason}).encode())

    def write_csv(self) -> Path | None:
        """In the order in which the documents first came."""
        stored = (read_object(path) for path in self._folder.glob("*.json"))
        records = sorted(
            (each for each in stored if each and each.get("version") == _VERSION),
            key=lambda each: each["first"],
        )
        # A file that has moved keeps one row.
        present = {each["causes"].get("file") for each in records if os.path.exists(each["real_path"])} - {
            None
        }
        records = [
            each
            for each in records
            if os.path.exists(each["real_path"]) or each["causes"].get("file") not in present
        ]
        if not records:
            return None
        columns = list(dict.fromkeys(name for record in records for name in record["columns"]))
        rows = [
            [_unused("source", columns), *columns, _unused("flags", columns)],
            *(_row(each, columns) for each in records),
        ]
        [path] = OwnFiles(self._output, self._folder / "written").replace([("fields.csv", as_csv(rows))])
        return path

    def _path(self, source: Path) -> Path:
        return self._folder / f"{key_of(os.path.realpath(source))}.json"


def _row(record: Mapping[str, Any], columns: Sequence[str]) -> list[object]:
    reasons = record["flags"] | ({"failed": record["failure"]} if "failure" in record else {})
    flags = "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
    return [record["source"], *map(record["fields"].get, columns), flags]


def _unused(name: str, columns: Sequence[str]) -> str:
    return _unused(f"_{name}", columns) if name in columns else name
