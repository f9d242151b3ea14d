"""CSV in which text stays text when a spreadsheet opens it."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence

from fastdeploy_vl.core.tables import INLINE_TAGS, Rows

# Spreadsheets run what begins so, also in full width. Some cut at a semicolon or a tab, and run what follows.
_FORMULA = re.compile(
    r"\A(?=[\t\r]|\s*[-+=@\uff0b\uff0d\uff1d\uff20])|(?<=[;\t])(?=\"*[-+=@])|(?<=[\n\r])(?=\"*=)"
)
_SIGNED = re.compile(r"[-+][$€£¥]?\d[\d.,]*%?|-+")
_TAG = re.compile(rf"</?({'|'.join(INLINE_TAGS)})>")
_WRITTEN = {"<br>": "\n", "<sup>": "^", "<sub>": "_"}
_WIDEST_SPAN = 100


def as_csv(rows: Iterable[Sequence[object]]) -> bytes:
    """Numbers are bare, and texts in quotes. Excel reads UTF-8 only after a byte order mark."""
    file = io.StringIO()
    csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, row) for row in rows)
    text = file.getvalue()
    return text.encode("ascii" if text.isascii() else "utf-8-sig", "backslashreplace")


def _cell(value: object) -> object:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    text = text.replace("\0", " ")
    return text if _SIGNED.fullmatch(text) else _FORMULA.sub("'", text)


def grid_of(rows: Rows) -> Iterator[list[str]]:
    """A cell that spans has its text in its first place, as a merged one does in a spreadsheet."""
    covered_until: dict[int, int] = {}  # by column, the row after a span
    width = min(sum(cell.columns for cell in rows[0]), _WIDEST_SPAN)
    for number, row in enumerate(rows):
        line: list[str] = []
        for cell in row:
            while covered_until.get(len(line), 0) > number:
                line.append("")
            columns = min(cell.columns, _WIDEST_SPAN)
            covered_until |= dict.fromkeys(range(len(line), len(line) + columns), number + cell.rows)
            line += [_TAG.sub(lambda tag: _WRITTEN.get(tag[0], ""), cell.text).strip(), *[""] * (columns - 1)]
        if line:
            yield line + [""] * (width - len(line))
