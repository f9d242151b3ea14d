"""Finds the tables of line items, and cuts the rows under each header into items, across pages.

A row is one printed line, so an item may take several. A column's `fits` has the concepts that its label may
mean. An em is the font size, and a pitch is the distance between the middles of two rows.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from fastdeploy_vl.documents.fields.headers import Column, Header, header_at
from fastdeploy_vl.documents.fields.labels import Label
from fastdeploy_vl.documents.fields.text import Phrase, Row, Span, Text
from fastdeploy_vl.documents.fields.vocabulary import Meanings
from fastdeploy_vl.documents.reading.lines import shared_width

Cells: TypeAlias = dict[Column, list[Span]]  # These are the lines of each cell of a row or an item.

# These concepts label the totals that end a table, and the sums that are carried from page to page.
_SUMS = ("subtotal", "tax", "total", "amount_due", "closing_balance")
_CARRIED = ("carried_sum", "opening_balance")
_VALUE_COLUMNS = ("amount", "unit_price", "quantity", "debit", "credit", "balance")

# These lengths are in ems.
_MAX_ITEM_GAP = 4  # After a wider gap, only another whole item continues the table.
_MAX_LINE_PITCH = 2.1  # A line that is further from an item's others is no part of it.
_PITCH_TOLERANCE = 0.25  # Pitches that differ by no more than this count as equal.
_MIN_CELL_GAP = 0.45  # Words that are closer are in one cell.

# A row is a whole item if it fills this many key columns. In a table with fewer, the lower number will do.
_WHOLE_ITEM_COLUMNS = 3
_MIN_WHOLE_ITEM_COLUMNS = 2
# Beside its digits, a value may have this much text for a unit or a currency.
_MAX_VALUE_WORDS = 2
_MAX_VALUE_LETTERS = 10


@dataclass
class Table:
    """The items under one header, or under the same header on several pages."""

    columns: Sequence[Column]
    items: list[Cells] = field(default_factory=list)
    phrases: set[Phrase] = field(default_factory=set)  # These are its headers' and its items'.
    is_closed: bool = False  # A sum stands under it.


def tables_of(
    text: Text, meanings: Meanings, own: Collection[str], first_label_of: Callable[[Phrase], Label | None]
) -> list[Table]:
    """Finds a document's tables that have items.

    `meanings` gives the concepts of each column label, and `own` are the concepts of the fields of the
    schema's lists. `first_label_of` gives the label with which a phrase begins, if any.
    """
    tables: list[Table] = []
    for rows in text.pages.values():
        headers = _headers_of(rows, meanings, own)
        if tables and _goes_on_without_header(tables[-1], headers):
            top_rows = rows[: headers[0].rows.start] if headers else rows
            _Body(tables[-1], tables[-1].columns, own, first_label_of).read(top_rows, has_header=False)
        ends = [header.rows.start for header in headers[1:]] + [len(rows)]
        for header, end in zip(headers, ends, strict=False):
            if not tables or not _is_repeated(header, tables[-1]):
                tables.append(Table(header.columns))
            table = tables[-1]
            item_count = len(table.items)
            _Body(table, header.columns, own, first_label_of).read(
                rows[header.rows.stop : end], has_header=True
            )
            if len(table.items) > item_count:
                table.phrases.update(phrase for index in header.rows for phrase in rows[index])
    return [table for table in tables if table.items]


def _goes_on_without_header(table: Table, headers: Sequence[Header]) -> bool:
    """Tells whether a table may go on at the top of the next page, which has these headers."""
    if table.is_closed:
        return False
    if not headers:
        return True
    # If the page repeats the table's header, the items go on under that header instead.
    return not _is_repeated(headers[0], table)


def _is_repeated(header: Header, table: Table) -> bool:
    """Tells whether a header has the same labels as a table's own."""
    return [column.text for column in header.columns] == [column.text for column in table.columns]


def _headers_of(rows: Sequence[Row], meanings: Meanings, own: Collection[str]) -> list[Header]:
    """Finds a page's headers, from top to bottom."""
    headers: list[Header] = []
    index = 0
    while index < len(rows):
        header = header_at(rows, index, meanings, own)
        if header is None:
            index += 1
            continue
        if headers and header.rows.start < headers[-1].rows.stop:
            headers.pop()  # That was only the upper lines of this header.
        headers.append(header)
        index = header.rows.stop
    return headers


class _Body:
    """Reads the rows of one page into a table."""

    def __init__(
        self,
        table: Table,
        columns: Sequence[Column],
        own: Collection[str],
        first_label_of: Callable[[Phrase], Label | None],
    ) -> None:
        """`columns` are the table's, as they stand on this page."""
        self._table = table
        self._columns = columns
        self._first_label_of = first_label_of
        self._value_columns = [each for each in columns if not each.fits.keys().isdisjoint(_VALUE_COLUMNS)]
        text_columns = [each for each in columns if "description" in each.fits]
        self._text_column = max(text_columns, key=lambda column: len(column.text), default=None)
        # The key columns tell an item from a further line of text. They are the numeric columns, or, if
        # there are none, the columns that the schema asks for.
        self._key_columns = self._value_columns or [
            each for each in columns if not each.fits.keys().isdisjoint(own)
        ]

    def read(self, rows: Sequence[Row], *, has_header: bool) -> None:
        """Adds the rows' items to the table. Without a header, rows before a whole item are skipped."""
        self._table.is_closed = False
        if not has_header:
            rows = list(itertools.dropwhile(lambda row: not self._is_whole_item(row), rows))
        body = list(self._rows_of_items(rows))
        anchors = self._anchors_of(body)
        same_column = dict(zip(self._columns, self._table.columns, strict=True))
        for group in _grouped(body, anchors):
            cells: Cells = defaultdict(list)
            for row in group:
                self._table.phrases.update(row)
                for column, spans in self._cells_of(row).items():
                    cells[same_column[column]] += spans
            self._table.items.append(self._with_date(dict(cells)))

    def _anchors_of(self, rows: Sequence[Row]) -> list[int]:
        """Gives the index of the first row with values of each item."""
        anchors = []
        for index, row in enumerate(rows):
            if not self._is_item(row):
                continue
            completes_row_above = index > 0 and self._completes(rows[index - 1], row)
            if not completes_row_above:
                anchors.append(index)
        return anchors

    def _completes(self, upper: Row, lower: Row) -> bool:
        """Tells whether a row has just the amount that the quantity and the price above it lack."""
        filled_above = self._filled_key_columns(upper)
        lacks_amount = len(filled_above) > 1 and all(map(_is_quantity_or_price, filled_above))
        if not lacks_amount:
            return False
        filled_below = self._filled_key_columns(lower)
        return not any(map(_is_quantity_or_price, filled_below))

    def _with_date(self, cells: Cells) -> Cells:
        """Gives an undated item the date of the one above, as a bank statement prints each day once."""
        columns = self._table.columns
        if not (self._table.items and any("balance" in column.fits for column in columns)):
            return cells
        above = self._table.items[-1]
        return {column: above[column] for column in above if "date" in column.fits} | cells

    def _rows_of_items(self, rows: Sequence[Row]) -> Iterator[Row]:
        """Yields the rows down to the sums, or to a gap after which no item follows."""
        for index, row in enumerate(rows):
            upper = rows[index - 1] if index > 0 else None
            first = row[0]
            is_apart = upper and first.box[1] - upper[0].box[3] > _MAX_ITEM_GAP * first.size
            if self._has_label(row, _CARRIED):
                self._table.phrases.update(row)
            elif self._is_sum(row) or (upper and self._is_next_heading(row)):
                self._table.is_closed = True
                return
            elif self._is_labelled_value(row):
                continue
            elif is_apart and not self._leads_to_item(rows[index:]):
                return
            else:
                yield row

    def _leads_to_item(self, rows: Sequence[Row]) -> bool:
        """Tells whether a whole item comes next, perhaps after more lines in the column of text."""
        for row in rows:
            if not self._is_only_text(row):
                return self._is_whole_item(row)
        return False

    def _is_only_text(self, row: Row) -> bool:
        """Tells whether a row is one phrase in the column of text, such as a remark on an item."""
        if len(row) > 1 or self._text_column is None:
            return False
        phrase = row[0]
        table_left = self._columns[0].box[0]
        starts_in_table = phrase.box[0] >= table_left
        is_in_text_column = self._column_of(phrase.whole) is self._text_column
        return starts_in_table and is_in_text_column

    def _has_label(self, row: Row, concepts: Sequence[str]) -> bool:
        """Tells whether a row has such a label with its value, or several above their values."""
        labels = filter(None, map(self._first_label_of, row))
        count = sum(label.rank_for(concepts) is not None for label in labels)
        has_value = any(character.isdigit() for phrase in row for character in phrase.text)
        return count > 1 or (count == 1 and has_value)

    def _is_sum(self, row: Row) -> bool:
        return self._has_label(row, _SUMS) and not self._is_whole_item(row)

    def _is_next_heading(self, row: Row) -> bool:
        """Tells whether a row is only a heading such as "Terms of payment:", left of the items' text."""
        first = row[0]
        if len(row) > 1 or self._text_column is None or not first.text.endswith(":"):
            return False
        return self._text_column is not self._columns[0] and first.box[0] < self._columns[0].box[2]

    def _is_labelled_value(self, row: Row) -> bool:
        """Tells whether a row is some other sum under the items, such as "Hours in all: 12"."""
        label = self._first_label_of(row[0])
        is_in_text = self._column_of(row[0].whole) is self._text_column
        return label is not None and label.has_colon and not is_in_text and not self._is_whole_item(row)

    def _is_item(self, row: Row) -> bool:
        """Tells whether a row has an item's values, and is not just another line of its text."""
        filled = self._filled_key_columns(row)
        if not self._value_columns:
            return len(filled) > 1
        label = self._first_label_of(row[0])
        if label and label.has_colon and label.rest.text.strip()[:1].isdigit():
            return self._is_whole_item(row)  # "List price: 4.00" says more about the item above.
        has_amount = not all(map(_is_quantity_or_price, filled))
        return len(filled) > 1 or has_amount or len(filled) == len(self._value_columns)

    def _is_whole_item(self, row: Row) -> bool:
        """Tells whether a row fills so many key columns that it is an item, whatever its words say."""
        needed = max(min(len(self._key_columns), _WHOLE_ITEM_COLUMNS), _MIN_WHOLE_ITEM_COLUMNS)
        return len(self._filled_key_columns(row)) >= needed

    def _filled_key_columns(self, row: Row) -> list[Column]:
        """Gives the key columns that a row fills. A numeric column counts only if it has a number."""
        cells = self._cells_of(row)
        filled = [column for column in self._key_columns if column in cells]
        if not self._value_columns:
            return filled
        return [column for column in filled if any(map(_is_value, cells[column]))]

    def _cells_of(self, row: Row) -> Cells:
        cells: Cells = defaultdict(list)
        for phrase in row:
            for span in self._pieces_of(phrase):
                column = self._column_of(span)
                same = cells[column][-1] if cells[column] else None
                if same and same.phrase is phrase:
                    cells[column][-1] = Span(phrase, same.start, span.end)
                else:
                    cells[column].append(span)
        return cells

    def _pieces_of(self, phrase: Phrase) -> list[Span]:
        """Cuts a phrase that runs over several columns wherever its words are further apart than usual."""
        cuts = [0]
        if sum(shared_width(phrase.box, column.box) > 0 for column in self._columns) > 1:
            for before, after in itertools.pairwise(phrase.tokens):
                if after.box[0] - before.box[2] >= _MIN_CELL_GAP * phrase.size:
                    cuts.append(after.start)
        return [
            Span(phrase, start, end).stripped()
            for start, end in itertools.pairwise([*cuts, len(phrase.text)])
        ]

    def _column_of(self, span: Span) -> Column:
        """Words go to the column of text if they touch it or lie next to it, as its label may be narrow."""
        nearest = max(self._columns, key=lambda column: shared_width(column.box, span.box))
        text_column = self._text_column
        if text_column is None or _is_value(span):
            return nearest
        if shared_width(text_column.box, span.box) > 0:
            return text_column
        is_between = shared_width(nearest.box, span.box) <= 0
        is_next = abs(self._columns.index(nearest) - self._columns.index(text_column)) == 1
        return text_column if is_between and is_next and nearest in self._value_columns else nearest


def _is_quantity_or_price(column: Column) -> bool:
    """Tells whether a column is the quantity or the price, whose product is the amount."""
    return "quantity" in column.fits or "unit_price" in column.fits


def _is_value(span: Span) -> bool:
    """Tells whether a cell is a number, perhaps with a unit or a currency."""
    words = [word for word in span.text.split() if not any(map(str.isdigit, word))]
    return (
        any(map(str.isdigit, span.text))
        and len(words) <= _MAX_VALUE_WORDS
        and sum(map(str.isalpha, span.text)) <= _MAX_VALUE_LETTERS
    )


def _grouped(rows: Sequence[Row], anchors: Sequence[int]) -> list[Sequence[Row]]:
    """Gives each item's rows. `anchors` are those with its values, which come first, last or between."""
    if not anchors:
        return []
    pitches = {index: _pitch(rows[index - 1], rows[index]) for index in range(1, len(rows))}

    start = anchors[0]
    while start > 0 and pitches[start] <= _MAX_LINE_PITCH:
        start -= 1
    end = anchors[-1] + 1
    while end < len(rows) and pitches[end] <= _MAX_LINE_PITCH:
        end += 1

    are_values_last = start < anchors[0] and end == anchors[-1] + 1
    cuts = [
        _cut(range(upper + 1, lower + 1), pitches, are_values_last)
        for upper, lower in itertools.pairwise(anchors)
    ]
    return [rows[first:last] for first, last in itertools.pairwise([start, *cuts, end])]


def _cut(places: range, pitches: Mapping[int, float], are_values_last: bool) -> int:
    """Gives the row with which the next item begins: one after a break, or else after the widest gap.

    `places` are the indices of the rows that might begin it. Among equals, the first is taken if the items'
    values stand in their last rows, and otherwise the last.
    """
    wide = [place for place in places if pitches[place] > _MAX_LINE_PITCH]
    if not wide:
        widest = max(pitches[place] for place in places)
        wide = [place for place in places if pitches[place] >= widest - _PITCH_TOLERANCE]
    return wide[0] if are_values_last else wide[-1]


def _pitch(upper: Row, lower: Row) -> float:
    return (lower[0].middle - upper[0].middle) / max(upper[0].size, lower[0].size)
