"""The fields of all the documents that an output folder has had, and its fields.csv."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastdeploy_vl.core.files import write_whole
from fastdeploy_vl.documents.fields.extraction import Record
from fastdeploy_vl.documents.saved import key_of
from fastdeploy_vl.documents.spreadsheets import as_csv
from fastdeploy_vl.documents.storage import STATE, OwnFiles, read_object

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
            "columns": columns,
            "causes": causes,
        }
        write_whole(self._path(source), json.dumps(stored | record._asdict()).encode())

    def write_csv(self) -> Path | None:
        """In the order in which the documents first came."""
        stored = (read_object(path) for path in self._folder.glob("*.json"))
        records = sorted(
            (each for each in stored if each and each.get("version") == _VERSION),
            key=lambda each: each["first"],
        )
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
    flags = "; ".join(f"{name}: {reason}" for name, reason in record["flags"].items())
    return [record["source"], *map(record["fields"].get, columns), flags]


def _unused(name: str, columns: Sequence[str]) -> str:
    return _unused(f"_{name}", columns) if name in columns else name
