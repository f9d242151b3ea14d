"""Writes tables as CSV in which text stays text when a spreadsheet opens it."""

import csv
import io
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import IO

from fastdeploy_vl.core.tables import Rows
from fastdeploy_vl.documents import exact_json
from fastdeploy_vl.documents.export.csv_injection import escape_formulas
from fastdeploy_vl.documents.export.plain_text import without_tags

# A span or padding fills at most this many columns, so that a wild `colspan` cannot make a huge file.
_MAX_FILLED_COLUMNS = 100


def as_csv(rows: Iterable[Sequence[object]]) -> bytes:
    """Returns a CSV file in which numbers are bare and texts are in quotes."""
    file = io.StringIO()
    _write_rows(rows, file)
    text = file.getvalue()
    # Excel reads a file as UTF-8 only if it starts with a byte order mark.
    encoding = "ascii" if text.isascii() else "utf-8-sig"
    return text.encode(encoding, "backslashreplace")


def write_csv(rows: Iterable[Sequence[object]], path: Path) -> None:
    """Writes the same file as `as_csv`, with only a row in memory at a time."""
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="backslashreplace", newline="") as draft:
        _write_rows(rows, draft)
        draft.seek(0)
        encoding = "ascii" if all(line.isascii() for line in draft) else "utf-8-sig"
        draft.seek(0)
        with path.open("w", encoding=encoding, newline="") as file:
            shutil.copyfileobj(draft, file)


def _write_rows(rows: Iterable[Sequence[object]], file: IO[str]) -> None:
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        writer.writerow([_csv_value(value) for value in row])


def grid_of(rows: Rows) -> Iterator[list[str]]:
    """Yields a table's rows as plain texts, one for each column.

    A spanning cell has its text in its first position, as a merged cell does in a spreadsheet.
    """
    width = min(sum(cell.columns for cell in rows[0]), _MAX_FILLED_COLUMNS)
    next_free_row: dict[int, int] = {}  # For each column, this is the first row that no span covers.
    for row_index, row in enumerate(rows):
        line: list[str] = []
        for cell in row:
            while next_free_row.get(len(line), 0) > row_index:
                line.append("")
            first_column = len(line)
            column_count = min(cell.columns, _MAX_FILLED_COLUMNS)
            for column in range(first_column, first_column + column_count):
                next_free_row[column] = row_index + cell.rows
            line.append(without_tags(cell.text))
            line.extend([""] * (column_count - 1))
        if line:
            yield line + [""] * (width - len(line))


def _csv_value(value: object) -> int | float | Decimal | str:
    """Returns a number as it is, and anything else as text. Lists, objects and booleans become JSON."""
    if value is None:
        return ""
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        return value
    text = value if isinstance(value, str) else exact_json.dumps(value, ensure_ascii=False)
    return escape_formulas(text.replace("\0", " "))
