"""Tells a footnote from the body by its mark, its type and the rule above it."""

import re
from collections import Counter
from collections.abc import Sequence

from fastdeploy_vl.core.elements import Box, size_of
from fastdeploy_vl.documents.reading.lines import Line, letter_count, shared_width
from fastdeploy_vl.documents.sources.printed import Shift

_MIN_TEXT_SHARE = 0.15  # The main text is the largest type that has this share of the page's letters.
_MAX_SIZE = 0.97  # Smaller type has at most this share of its size.
_MAX_RULE_OFFSET = 4  # The rule above the notes begins within this many ems of them,
_MAX_RULE_LENGTH = 25  # and is at most this many ems long, unless the notes' type is smaller too.
_MIN_RULE_LENGTH = 3
_MAX_FOOTER_LETTERS = 30  # Larger type under the notes is a page number or a footer, and is short.
_LEVEL_MARK = re.compile(r"\d{1,3}[.)]? |[*†‡]")


class Footnotes:
    """Knows the footnotes of one page."""

    def __init__(self, lines: Sequence[Line], rules: Sequence[Box]) -> None:
        self._lines = lines
        self._rules = [rule for rule in rules if size_of(rule)[0] > size_of(rule)[1]]
        letters_by_size = Counter[float]()
        for line in lines:
            letters_by_size[round(line.size, 1)] += len(line.letters)
        min_letters = _MIN_TEXT_SHARE * letter_count(lines)
        self._text_size = max(
            (size for size, count in letters_by_size.items() if count >= min_letters), default=0
        )

    def begins_with(self, line: Line) -> bool:
        """Tells whether a footnote begins with this line. A verse's raised number is no mark."""
        is_raised = line.words[0].shift is Shift.RAISED
        is_small = line.size <= _MAX_SIZE * self._text_size
        if is_raised and is_small:
            return True
        has_mark = is_raised or (is_small and bool(_LEVEL_MARK.match(line.text)))
        return has_mark and any(self._is_separator(rule, line, is_small) for rule in self._rules)

    def _is_separator(self, rule: Box, note: Line, is_small: bool) -> bool:
        """Tells whether a rule parts a column's body from its notes, which go on to its foot."""
        length = size_of(rule)[0] / note.size
        is_above = rule[3] < note.middle and abs(rule[0] - note.box[0]) < _MAX_RULE_OFFSET * note.size
        if not is_above or length < _MIN_RULE_LENGTH or (length > _MAX_RULE_LENGTH and not is_small):
            return False
        column = [line for line in self._lines if shared_width(line.box, note.box) > 0]
        above = [line for line in column if line.middle < rule[1]]
        below = [line for line in column if line.middle > rule[1]]
        has_larger_below = any(
            _MAX_SIZE * line.size > note.size and len(line.letters) > _MAX_FOOTER_LETTERS for line in below
        )
        return len(above) > 1 and not has_larger_below and (is_small or len(above) > len(below))
