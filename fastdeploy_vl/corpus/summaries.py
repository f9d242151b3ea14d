"""Writes index.jsonl and fields.csv from the finished groups of all shards."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fastdeploy_vl.corpus.ledger import Ledger
from fastdeploy_vl.corpus.records import Entry, Status
from fastdeploy_vl.corpus.state import State
from fastdeploy_vl.corpus.storage import Place
from fastdeploy_vl.documents import exact_json
from fastdeploy_vl.documents.export.spreadsheets import write_csv
from fastdeploy_vl.documents.fields.record import Record
from fastdeploy_vl.documents.store.rows import csv_header, csv_row

INDEX = "index.jsonl"
FIELDS = "fields.csv"


def write_summaries(output: Place, state: State, ledger: Ledger, columns: Sequence[str] | None) -> None:
    """Writes index.jsonl, and fields.csv if there are `columns`.

    It starts over if another shard has ended meanwhile, since it may have replaced that one's fuller files.
    """
    ends = state.ends()
    while True:
        ledger.refresh()
        with tempfile.TemporaryDirectory() as scratch:
            _write_index(ledger.entries(), Path(scratch, INDEX))
            (output / INDEX).upload(Path(scratch, INDEX))
            if columns is not None:
                write_csv(_field_rows(ledger.entries(), columns), Path(scratch, FIELDS))
                (output / FIELDS).upload(Path(scratch, FIELDS))

        earlier_ends = ends
        ends = state.ends()
        if ends == earlier_ends:
            return


def _write_index(entries: Iterable[Entry], path: Path) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for entry in entries:
            file.write(exact_json.dumps(_index_line(entry), ensure_ascii=False) + "\n")


def _index_line(entry: Entry) -> dict[str, object]:
    has_results = entry.files_version == entry.version
    line: dict[str, object] = {
        "source": entry.source,
        "status": entry.status.value,
        "markdown": f"{entry.name}.md" if has_results else None,
        "json": f"{entry.name}.json" if has_results else None,
        "pages": entry.page_count if has_results else 0,
        "read_by": entry.read_by if has_results else {},
        "flags": entry.flags if has_results else [],
        "errors": entry.errors,
    }
    if entry.files and not has_results:
        line["outdated"] = list(entry.files)  # These were made from an earlier version.
    return line


def _field_rows(entries: Iterable[Entry], columns: Sequence[str]) -> Iterator[list[object]]:
    yield csv_header(columns)
    for entry in entries:
        if entry.status is Status.SKIPPED:
            continue
        record = Record()
        if entry.fields is not None and entry.files_version == entry.version:
            record = Record(dict(entry.fields), dict(entry.field_flags))
        # A record that lacks only some pages says so in its own flags.
        failure = "; ".join(entry.errors) if not record.fields else None
        yield csv_row(entry.source, columns, record, failure)
