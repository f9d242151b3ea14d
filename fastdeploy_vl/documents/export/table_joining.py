"""Decides whether a table goes on across a page break, and which rows the next page adds to it."""

import dataclasses
import enum
import re
from collections.abc import Sequence

from fastdeploy_vl.core.tables import Cell, Rows
from fastdeploy_vl.documents.export.table_placement import TablePlacement

# The next page's first row is compared with this many of the last rows, since one may be a subtotal.
_COMPARED_ROWS = 3
# A repeated row is compared with at most this many earlier rows. That is more than a page holds,
# and keeps a table of many pages quick to join.
_MAX_BODY_ROWS = 200

_NUMBER = re.compile(
    r"(?:[A-Z]{3} ?)?\W*"  # A currency code and signs may come first,
    r"\d[\d\W]*"  # then the digits with their separators,
    r"\w{0,3}"  # and then a short unit.
)
_RAISED_MARK = re.compile(r"<sup>[^<>]*</sup>")
_YEAR = re.compile(r"(19|20)\d\d")
_DECIMAL_PLACES = re.compile(r"[.,]\d\d?\b")

# These numbers often name a column, so they do not show by themselves that a row is data.
_PERIOD = rf"(?:[A-Z]{{3}} ?|\d\d?[./-])?{_YEAR.pattern}(?:[/\u2013-]\d{{2,4}})?\*?"  # "DEC 2024", "2023/24"
_DATE = r"\d{1,4}[./-]\d\d?[./-]\d{1,4}"
_IN_THOUSANDS = r"(?:[A-Z]{3})?\W*000s?\W*"  # "£'000"
_COLUMN_LABEL = re.compile("|".join([_PERIOD, _DATE, _IN_THOUSANDS]))


class _NumberFormat(enum.Enum):
    YEAR = enum.auto()
    DECIMAL = enum.auto()
    INTEGER = enum.auto()


def continuation_rows(table: Rows, next_table: Rows, placement: TablePlacement) -> Rows | None:
    """Returns the rows that `next_table` adds to `table`, or None if it is another table.

    A header that the next page repeats is left out. A row of data is always kept, even if it is repeated.
    """
    if placement is TablePlacement.APART or _width(table[0]) != _width(next_table[0]):
        return None
    starts_alike = _words(table[0]) == _words(next_table[0])
    # Some programs fit the columns to each page's cells, so a repeated header counts for more than they do.
    if not starts_alike and placement is TablePlacement.OTHER_COLUMNS:
        return None
    if not starts_alike and not _starts_with_more_values(table, next_table):
        return None
    header_length = _count_repeated_header_rows(table, next_table)
    if header_length:
        return next_table[header_length:]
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
    """Counts the rows at the top of `next_table` that repeat the header of `table`."""
    header = _header_rows(table)
    repeated = []
    for header_row, next_row in zip(header, next_table, strict=False):
        if _words(header_row) != _words(next_row):
            break
        repeated.append(next_row)

    # Models mark any first row as a header, and some mark every row. Only marks that go on past
    # the first row and then stop are evidence of a header.
    if 1 < len(header) < len(table):
        return len(repeated)
    for index, row in enumerate(repeated):
        earlier_rows = table[index + 1 :][-_MAX_BODY_ROWS:]
        if _is_data(row, earlier_rows + next_table[index + 1 :]):
            return index
    return len(repeated)


def _is_data(row: Sequence[Cell], rows_below: Rows) -> bool:
    """Tells whether a row that starts two pages is data, and not a header over the rows below it.

    In doubt it is data, since a header that shows twice does less harm than a row that is lost.
    """
    if not rows_below:
        return True
    words = _words(row)
    if any(_words(other) == words for other in rows_below):
        return True
    for column, cell in enumerate(row):
        if _is_column_label(cell):
            # A year or a date is a value only in a column of years or dates.
            cells_below = [other[column] for other in rows_below if column < len(other)]
            label_count = sum(1 for other in cells_below if _is_column_label(other))
            if label_count > len(cells_below) / 2:
                return True
        elif _number_format(cell) is not None:
            return True
    return False


def _is_column_label(cell: Cell) -> bool:
    return bool(_COLUMN_LABEL.fullmatch(cell.text.strip()))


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
    text = _RAISED_MARK.sub("", cell.text).strip()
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
