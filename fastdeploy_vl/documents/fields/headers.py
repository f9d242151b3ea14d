"""Finds the header of a table of items, by the labels of its columns."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from fastdeploy_vl.core.elements import Box, around
from fastdeploy_vl.documents.fields.keys import is_unspaced, key_of
from fastdeploy_vl.documents.fields.labels import known_spans
from fastdeploy_vl.documents.fields.text import Phrase, Row, Token
from fastdeploy_vl.documents.fields.vocabulary import Meanings, Rank
from fastdeploy_vl.documents.reading.lines import shared_width

_MAX_ROWS = 5  # The label of a narrow column may wrap over this many lines.
_MAX_ROW_PITCH = 1.6  # The lines of a header are at most this many ems apart.
_MAX_WORDS = 6  # A longer phrase is no column's label.
_MIN_COLUMN_GAP = 0.45  # Two labels in one phrase head two columns if they are this many ems apart.
_SUM_COLUMNS = ("amount", "tax", "discount", "date")  # These alone also head the sums under the items.
_VALUE = re.compile(r"\d[.,/-]\d|^\W*\d+\W*$|\d{3}|[:\uff1a]")


@dataclass(frozen=True, eq=False)
class Column:
    """A column, as its header shows it."""

    text: str
    box: Box
    # For each concept, this has its label's rank and share of the text.
    fits: Mapping[str, tuple[Rank, float]]


@dataclass(frozen=True)
class Header:
    """The columns of a table, from left to right."""

    columns: Sequence[Column]
    rows: range  # These are the page's rows that it takes.


def header_at(rows: Sequence[Row], index: int, meanings: Meanings, own: Collection[str]) -> Header | None:
    """Gives the header that has a row as one of its lines. `own` are the concepts of a list's fields."""
    if len(rows[index]) < 2 or not _may_be_header(rows[index]):
        return None
    first = last = index
    while last - first + 1 < _MAX_ROWS and _goes_with(rows, last + 1, last):
        last += 1
    while last - first + 1 < _MAX_ROWS and _goes_with(rows, first - 1, first):
        first -= 1

    phrases = [
        part for row in rows[first : last + 1] for phrase in row for part in _parts_of(phrase, meanings)
    ]
    columns = [_column_of(stack, meanings) for stack in _stacks_of(phrases)]
    return Header(columns, range(first, last + 1)) if _heads_items(columns, own) else None


def _may_be_header(row: Row) -> bool:
    return not any(_VALUE.search(phrase.text) for phrase in row)


def _goes_with(rows: Sequence[Row], other: int, index: int) -> bool:
    """Tells whether another row has more lines of the labels of a header's row."""
    if not 0 <= other < len(rows) or not _may_be_header(rows[other]):
        return False
    first = rows[index][0]
    is_close = abs(rows[other][0].middle - first.middle) <= _MAX_ROW_PITCH * first.size
    is_of_labels = all(len(phrase.tokens) <= _MAX_WORDS for phrase in rows[other])
    spans_columns = any(
        sum(shared_width(phrase.box, own.box) > 0 for own in rows[index]) > 1 for phrase in rows[other]
    )
    # A row with as many cells may as well be the first item, if the table has no numbers.
    is_full = other > index and len(rows[other]) >= len(rows[index])
    return is_close and is_of_labels and not (spans_columns or is_full)


def _parts_of(phrase: Phrase, meanings: Meanings) -> list[Phrase]:
    """Cuts apart the labels of narrow columns, which stand nearly as close as words."""
    groups: list[list[Token]] = []
    labels = [span for span, _ in known_spans(phrase, meanings)]
    for token in phrase.tokens:
        follows_bracket = phrase.text[: token.start].rstrip().endswith((")", "\uff09"))
        is_in_label = not follows_bracket and any(label.start < token.start < label.end for label in labels)
        if groups and (is_in_label or not _are_apart(groups[-1][-1], token, phrase)):
            groups[-1].append(token)
        else:
            groups.append([token])
    parts = []
    for group in groups:
        text = phrase.text[group[0].start : group[-1].end]
        parts.append(
            Phrase(phrase.page, text, [Token(0, len(text), around(each.box for each in group))], phrase.size)
        )
    return parts


def _are_apart(before: Token, after: Token, phrase: Phrase) -> bool:
    """A bracket begins no label. Chinese and Japanese have no spaces between words, so any space counts."""
    if phrase.text[after.start] in "([":
        return False
    has_space = before.end < after.start
    if has_space and is_unspaced(phrase.text[after.start]):
        return True
    return after.box[0] - before.box[2] >= _MIN_COLUMN_GAP * phrase.size


def _stacks_of(phrases: Sequence[Phrase]) -> list[list[Phrase]]:
    """Groups the phrases that stand above each other."""
    stacks: list[list[Phrase]] = []
    for phrase in sorted(phrases, key=lambda phrase: phrase.box[0]):
        if stacks and any(shared_width(phrase.box, other.box) > 0 for other in stacks[-1]):
            stacks[-1].append(phrase)
        else:
            stacks.append([phrase])
    return [sorted(stack, key=lambda phrase: phrase.middle) for stack in stacks]


def _column_of(stack: Sequence[Phrase], meanings: Meanings) -> Column:
    text = " ".join(phrase.text for phrase in stack)
    box = around(phrase.box for phrase in stack)
    whole = Phrase(stack[0].page, text, [Token(0, len(text), box)], stack[0].size)
    fits: dict[str, tuple[Rank, float]] = {}
    if len(text.split()) <= _MAX_WORDS:
        for _, key in known_spans(whole, meanings):
            for concept, rank in meanings[key].items():
                fit = (rank, len(key) / len(key_of(text)))
                fits[concept] = max(fit, fits.get(concept, fit))
    return Column(text, box, fits)


def _heads_items(columns: Sequence[Column], own: Collection[str]) -> bool:
    """Tells a table of items from a row of labels over their values, such as "Date", "Due" and "Total"."""

    def has(*concepts: str) -> bool:
        return any(not column.fits.keys().isdisjoint(concepts) for column in columns)

    known = [column for column in columns if column.fits]
    has_prices = has("quantity", "unit_price", "amount", "debit")
    is_of_goods = (has("description") and has_prices) or (has("quantity") and has("unit_price", "amount"))
    own_columns = [column for column in known if not column.fits.keys().isdisjoint(own)]
    are_sums = all(not column.fits.keys().isdisjoint(_SUM_COLUMNS) for column in own_columns)
    return len(known) > 1 and (is_of_goods or (len(own_columns) > 1 and not are_sums))
