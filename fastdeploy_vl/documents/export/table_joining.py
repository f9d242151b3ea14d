"""Decides whether a table goes on across a page break, and which rows the next page adds to it."""

import dataclasses
import enum
import re
from collections.abc import Sequence

from fastdeploy_vl.core.tables import Cell, Rows

# The next page's first row is compared with this many of the last rows, since one may be a subtotal.
_COMPARED_ROWS = 3

_NUMBER = re.compile(
    r"(?:[A-Z]{3} ?)?\W*"  # A currency code and signs may come first,
    r"\d[\d\W]*"  # then the digits with their separators,
    r"\w{0,3}"  # and then a short unit.
)
_YEAR = re.compile(r"(19|20)\d\d")
_DECIMAL_PLACES = re.compile(r"[.,]\d\d?\b")


class _NumberFormat(enum.Enum):
    YEAR = enum.auto()
    DECIMAL = enum.auto()
    INTEGER = enum.auto()


def continuation_rows(table: Rows, next_table: Rows) -> Rows | None:
    """Returns the rows that `next_table` adds to `table`, or None if it is another table.

    A header that the next page repeats is left out.
    """
    if _width(table[0]) != _width(next_table[0]):
        return None
    repeated_rows = _count_repeated_header_rows(table, next_table)
    if repeated_rows:
        return next_table[repeated_rows:]
    if not _starts_with_more_values(table, next_table):
        return None
    first_row = [dataclasses.replace(cell, header=False) for cell in next_table[0]]
    return [first_row, *next_table[1:]]


def _width(row: Sequence[Cell]) -> int:
    return sum(cell.columns for cell in row)


def _header_rows(table: Rows) -> Rows:
    """Returns the leading rows that are marked as headers, or the first row, since some models mark none."""
    header = []
    for row in table:
        if not all(cell.header for cell in row):
            break
        header.append(row)
    return header or table[:1]


def _count_repeated_header_rows(table: Rows, next_table: Rows) -> int:
    count = 0
    for header_row, next_row in zip(_header_rows(table), next_table, strict=False):
        if _words(header_row) != _words(next_row):
            break
        count += 1
    return count


def _starts_with_more_values(table: Rows, next_table: Rows) -> bool:
    """Tells whether the next page's first row is a row of values that fits the table.

    Models mark a page's first row as a header, whatever it is. So numbers tell more than that mark does.
    """
    if not any(_number_formats(table[-1])):
        return not any(cell.header for cell in next_table[0])

    formats = _number_formats(next_table[0])
    is_like_header = table[0][0].header and formats == _number_formats(table[0])
    if is_like_header:
        return False
    for row in table[-_COMPARED_ROWS:]:
        for next_format, row_format in zip(formats, _number_formats(row), strict=False):
            if next_format is not None and next_format == row_format:
                return True
    return False


def _number_formats(row: Sequence[Cell]) -> list[_NumberFormat | None]:
    return [_number_format(cell) for cell in row]


def _number_format(cell: Cell) -> _NumberFormat | None:
    """Returns the kind of number that a cell holds, or None if it holds no number."""
    text = cell.text.strip()
    if not _NUMBER.fullmatch(text):
        return None
    if _YEAR.fullmatch(text):
        return _NumberFormat.YEAR
    if _DECIMAL_PLACES.search(text):
        return _NumberFormat.DECIMAL
    return _NumberFormat.INTEGER


def _words(row: Sequence[Cell]) -> list[list[str]]:
    """Returns each cell's words, so that rows can be compared regardless of case and spacing."""
    return [cell.text.casefold().split() for cell in row]
