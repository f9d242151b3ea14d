"""Puts the lines of one element in reading order."""

import itertools
from collections.abc import Mapping, Sequence

from rapidfuzz.distance import Indel

from fastdeploy_vl.core.elements import Element
from fastdeploy_vl.documents.reading.flow import Flow
from fastdeploy_vl.documents.reading.letters import element_letters
from fastdeploy_vl.documents.reading.lines import Line, in_row_order, text_rows, words_in
from fastdeploy_vl.documents.sources.printed import Word

_MIN_ORDER_GAIN = 0.02  # Another order must be this much closer to the model's, on a scale from 0 to 1.
_MIN_COLUMN_WIDTH = 10  # A column of prose is at least this many ems wide.
_MIN_COLUMN_ROWS = 3  # Fewer rows of long lines side by side may be labels with their values.


def in_reading_order(
    lines: Sequence[Line], read: Element, positions: Mapping[Word, int], flow: Flow
) -> list[Line]:
    """Sorts the lines row by row, unless some stand side by side and another order suits the model's better.

    `positions` gives each word's place in the model's text. Columns of prose are never read across.
    """
    drawn = sorted(lines, key=lambda line: line.order)
    if any(line.is_turned for line in lines):
        return drawn
    if min(line.box[2] for line in lines) >= max(line.box[0] for line in lines):
        return in_row_order(lines)

    def first_position(paragraph: Sequence[Line]) -> int:
        return min(
            (positions[word] for word in words_in(paragraph) if word in positions), default=len(positions)
        )

    def similarity(ordered: Sequence[Line]) -> float:
        return Indel.normalized_similarity(element_letters(read), "".join(line.letters for line in ordered))

    paragraphs = flow.paragraphs(lines)
    as_drawn = list(itertools.chain.from_iterable(paragraphs))
    as_read = list(itertools.chain.from_iterable(sorted(paragraphs, key=first_position)))
    best, *others = [as_drawn, as_read] if _has_columns(lines) else [in_row_order(lines), drawn, as_read]
    for other in others:
        if similarity(other) > similarity(best) + _MIN_ORDER_GAIN:
            best = other
    return best


def _has_columns(lines: Sequence[Line]) -> bool:
    long_lines = [line for line in lines if line.width >= _MIN_COLUMN_WIDTH * line.size]
    return sum(len(row) > 1 for row in text_rows(long_lines)) >= _MIN_COLUMN_ROWS
