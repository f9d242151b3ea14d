"""Tells a heading from a paragraph by its type, its length and its number."""

import re
from collections.abc import Sequence

from fastdeploy_vl.documents.reading.draft import Sheet
from fastdeploy_vl.documents.reading.letters import letters_of
from fastdeploy_vl.documents.reading.lines import (
    Line,
    box_of,
    is_filler,
    letter_count,
    lies_in,
    shared_width,
    words_in,
)
from fastdeploy_vl.documents.reading.merging.typeset import outline_depth
from fastdeploy_vl.documents.structure.margin_text import is_sentence
from fastdeploy_vl.documents.structure.numbering import Rank, read_numbering

# These are multiples of the size of the body's type.
_MIN_SIZE = 0.88
_MIN_LARGE_SIZE = 1.15

_MAX_LINES = 3
_MIN_LETTERS = 2
_MAX_LETTERS = 130
_MAX_STYLE_SHARE = 0.4  # A style with more of the page's letters is that of a text, and marks no heading.
_MAX_PLAIN_WORDS = 12  # A heading that is neither large nor bold has at most this many words.

# These are in ems.
_MIN_TEXT_WIDTH = 15  # The text under such a heading is running text,
_MAX_TEXT_DISTANCE = 3.5  # and begins this close to it.

_CLAUSE_ENDS = (",", ";", "\uff0c", "\uff1b", "\u3002")
_COLONS = (":", "\uff1a")
_LABEL_AND_VALUE = re.compile(r"[^:\d]{1,40}: .*\d")
_REMARK = re.compile(r"[(\uff08][^()\uff08\uff09]*[)\uff09]")  # It is all in brackets.


class Headings:
    """Knows the headings of one page."""

    def __init__(self, sheet: Sheet, text_size: float) -> None:
        """`text_size` is that of the text outside tables and figures, which may be mostly headings."""
        self._lines = sheet.lines
        self._printed = sheet.page.printed
        self._min_size = _MIN_SIZE * min(text_size, sheet.body_size)
        self._min_large_size = _MIN_LARGE_SIZE * max(text_size, sheet.body_size)

    def has(self, paragraph: Sequence[Line]) -> bool:
        text = " ".join(line.text for line in paragraph)
        if len(paragraph) > _MAX_LINES or not _MIN_LETTERS <= sum(map(str.isalpha, text)) <= _MAX_LETTERS:
            return False
        if any(map(is_filler, words_in(paragraph))) or text.endswith(_CLAUSE_ENDS):
            return False
        if outline_depth(text, self._printed) is not None:
            return True

        line = max(paragraph, key=lambda line: len(line.letters))
        if line.size < self._min_size or (is_sentence(text) and not text.endswith("?")):
            return False
        # Large bold type marks a heading even if it begins with the name of a program.
        is_display_type = line.size >= self._min_large_size and _is_mostly_bold(line)
        if is_display_type and not _LABEL_AND_VALUE.match(text) and self._stands_out(line, paragraph):
            return True
        if text[0].islower():
            return False
        weights = {word.bold for word in words_in(paragraph) if letters_of(word.text)}
        if ": " in text and (len(weights) > 1 or _LABEL_AND_VALUE.match(text)) and not read_numbering(text):
            return False
        if line.size >= self._min_large_size and self._stands_out(line, paragraph):
            return True
        is_short = len(text.split()) <= _MAX_PLAIN_WORDS
        if _REMARK.fullmatch(text) or (text.endswith(_COLONS) and not is_short):
            return False
        if all(each.is_bold for each in paragraph) and self._stands_out(line, paragraph):
            return True
        return is_short and not text.endswith((".", *_COLONS)) and self._is_plain_heading(text, paragraph)

    def _stands_out(self, line: Line, paragraph: Sequence[Line]) -> bool:
        """Tells whether little else on the page is set in this line's size and weight."""
        box = box_of(paragraph)
        others = [other for other in self._lines if not lies_in(other.box, box)]
        alike = [
            each for each in others if round(each.size) == round(line.size) and each.is_bold == line.is_bold
        ]
        if not line.is_bold and any(map(_is_running_text, alike)):
            return False  # Some paragraph is set in this type, such as the entries of a form.
        is_all_there_is = len(alike) == len(others) < _MAX_LINES
        return is_all_there_is or letter_count(alike) <= _MAX_STYLE_SHARE * letter_count(others)

    def _is_plain_heading(self, text: str, paragraph: Sequence[Line]) -> bool:
        """Tells a heading in the body's size and weight by its number, or by its style and the text below."""
        numbering = read_numbering(text)
        if numbering and (numbering.rank <= Rank.CJK_IN_BRACKETS or numbering.depth > 1):
            return True
        words = [word for word in words_in(paragraph) if letters_of(word.text).isalpha()]
        is_styled = text.isupper() or (bool(words) and all(word.italic for word in words))
        return is_styled and ":" not in text and (numbering is not None or self._heads_a_text(paragraph[-1]))

    def _heads_a_text(self, line: Line) -> bool:
        below = [
            other
            for other in self._lines
            if line.size / 2 < other.middle - line.middle < _MAX_TEXT_DISTANCE * line.size
        ]
        texts = [other for other in below if shared_width(other.box, line.box) > 0]
        nearest = min(texts, key=lambda other: other.middle, default=None)
        if nearest is None or nearest.text.isupper() or all(word.italic for word in nearest.words):
            return False
        return nearest.width >= _MIN_TEXT_WIDTH * nearest.size and not nearest.text[0].islower()


def _is_mostly_bold(line: Line) -> bool:
    return 2 * sum(word.bold for word in line.words) > len(line.words)


def _is_running_text(line: Line) -> bool:
    return line.width >= 2 * _MIN_TEXT_WIDTH * line.size and (
        line.text[0].islower() or is_sentence(line.text)
    )
