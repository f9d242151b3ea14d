"""Cuts and joins a table's lines into phrases. A phrase is one cell's text on one line."""

import bisect
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence

from fastdeploy_vl.documents.reading.flow import has_bullet
from fastdeploy_vl.documents.reading.lines import Line, is_filler, text_rows
from fastdeploy_vl.documents.reading.tables.hints import Hints
from fastdeploy_vl.documents.reading.tables.rules import Rules

# These are gaps between two words' ink, in ems.
_MAX_SPACE = 0.45  # A gap up to this is a space, whatever the model says.
_MAX_TYPEWRITER_SPACE = 1.1  # So is this one in type of fixed pitch.
_MIN_COLUMN_GAP = 0.9  # A gap from this on parts two cells, unless the model has them as one.
_MAX_STRETCHED_SPACE = 4  # Justified text in a narrow cell has spaces up to this.

_MAX_FLUSH_OFFSET = 0.2  # The cells of a column that is set flush right end within this many ems.
_MIN_FLUSH_CELLS = 4
_DIGIT_GROUP = re.compile(r"\d{3}(?!\d)")  # A space before this may part thousands.


def phrases_of(lines: Sequence[Line], rules: Rules, hints: Hints) -> list[Line]:
    phrases = [line for line in lines if line.is_turned]
    pieces = [piece for line in lines if not line.is_turned for piece in _pieces(line)]
    for row in text_rows(pieces):
        phrase = row[0]
        for piece in row[1:]:
            if _belong_together(phrase, piece, rules, hints):
                phrase = _joined(phrase, piece)
            else:
                phrases.append(phrase)
                phrase = piece
        phrases.append(phrase)
    return phrases


def split_at_cuts(phrases: Sequence[Line], cuts: Sequence[float], hints: Hints) -> list[Line]:
    """Splits the phrases in which the cells of two tight columns are no further apart than words are."""
    right_edges = sorted(phrase.box[2] for phrase in phrases)

    def is_flush(part: Line) -> bool:
        slack = _MAX_FLUSH_OFFSET * part.size
        aligned = bisect.bisect(right_edges, part.box[2] + slack) - bisect.bisect(
            right_edges, part.box[2] - slack
        )
        return aligned >= _MIN_FLUSH_CELLS

    def are_two_cells(left: Line, right: Line) -> bool:
        slack = _MAX_SPACE * left.size
        if not any(left.words[-1].box[2] - slack <= cut <= right.words[0].box[0] + slack for cut in cuts):
            return False
        are_values = left.is_number and right.is_number and not _DIGIT_GROUP.match(right.text)
        return are_values or hints.parts(left.text, right.text) or (is_flush(left) and is_flush(right))

    parts = []
    for phrase in phrases:
        start = 0
        for index in range(1, len(phrase.words)):
            left = phrase.part(phrase.words[start:index])
            if not phrase.words[index].attached and are_two_cells(left, phrase.part(phrase.words[index:])):
                parts.append(left)
                start = index
        parts.append(phrase.part(phrase.words[start:]))
    return parts


def _pieces(line: Line) -> Iterator[Line]:
    """Cuts a line at each gap that is more than a space, and drops its leaders."""
    words = [word for word in line.words if not is_filler(word)]
    while len(words) > 1 and words[-1].text == "." and not words[-1].attached:
        words.pop()
    if not words:
        return
    piece = [words[0]]
    for previous, word in itertools.pairwise(words):
        gap = max(word.box[0] - previous.box[2], previous.box[0] - word.box[2])
        max_space = _MAX_TYPEWRITER_SPACE if word.fixed_pitch else _MAX_SPACE
        if gap > max_space * line.size and not word.attached:
            yield line.part(piece)
            piece = []
        piece.append(word)
    yield line.part(piece)


def _belong_together(left: Line, right: Line, rules: Rules, hints: Hints) -> bool:
    if rules.has_upright_between(left.box[2] - 1, right.box[0] + 1, left.middle):
        return False
    gap = (right.box[0] - left.box[2]) / max(left.size, right.size)
    if gap <= _MAX_SPACE:
        return True
    if _is_currency_sign(left.text) and right.is_number:
        return True
    if has_bullet(left) and len(left.words) == 1 and not right.is_number and right.letters:
        return gap < _MAX_STRETCHED_SPACE
    if right.text in (")", "%", "%)") and left.is_number:
        return gap < _MAX_STRETCHED_SPACE
    if left.is_number and right.is_number:
        return gap < _MIN_COLUMN_GAP and hints.joins(left.text, right.text)

    first, second = (right, left) if left.is_right_to_left else (left, right)
    if hints.joins(first.text, second.text):
        return gap < _MAX_STRETCHED_SPACE
    return gap < _MIN_COLUMN_GAP and not hints.parts(first.text, second.text)


def _joined(left: Line, right: Line) -> Line:
    if left.is_right_to_left or right.is_right_to_left:
        return left.part([*right.words, *left.words])
    return left.part([*left.words, *right.words])


def _is_currency_sign(text: str) -> bool:
    return len(text) <= 3 and unicodedata.category(text[-1]) == "Sc" and not any(map(str.isdigit, text))
