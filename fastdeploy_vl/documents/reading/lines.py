"""A PDF's words as printed lines. Lengths in ems are multiples of a line's type size."""

import re
import statistics
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from fastdeploy_vl.core.elements import Box, around, size_of
from fastdeploy_vl.documents.reading.letters import letters_of
from fastdeploy_vl.documents.sources.printed import Shift, Word

BULLETS = "•·∙◦▪▫■●○❍‣⁃∗*-–—−‐▶►▸➢➤➔◆◇♦❖✓✔・"  # noqa: RUF001
EMPTY_BOXES = "☐□❏❑◻"
TICKED_BOXES = "☒☑⊠🗹🗷"

_MAX_ROW_OFFSET = 0.5  # Lines are in one row if their middles differ by less than this many ems.
_LETTER_HEIGHT = 0.7  # A capital is about this many ems high.
_RELATIONS = "=≤≥≈≠≡∈⊂⊆∑∫"
_MAX_LETTERS_PER_SIGN = 5  # Prose that mentions a few signs has more letters for each.
MIN_LEADER_DOTS = 4  # Fewer dots are an ellipsis, or stand for a missing value.
_FILLER = re.compile(rf"([.·…_=-])(?: ?\1){{{MIN_LEADER_DOTS - 1},}}")
_NUMBER_LIKE = re.compile(r"[^\w]*\d[\d\W]*(?:[a-zA-Z]\W*)?|[-–—]")  # noqa: RUF001


@dataclass(frozen=True, eq=False)
class Line:
    """Words that stand together on one line, in reading order."""

    words: Sequence[Word]
    order: int  # The PDF draws its lines in this order. The parts of a line share its number.

    @cached_property
    def box(self) -> Box:
        return around(word.box for word in self.words)

    @cached_property
    def size(self) -> float:
        """Gives the size of most of its characters."""
        sizes = [word.size for word in self.words for _ in word.text]
        return max(statistics.median_high(sizes), 1)

    @cached_property
    def baseline(self) -> float:
        """Estimates the baseline from the words that reach least far down, as they have no descender."""
        level = [word for word in self.words if word.shift is Shift.NONE and letters_of(word.text)]
        bottoms = sorted(word.box[3] for word in level)
        if not bottoms:
            return (self.box[1] + self.box[3] + _LETTER_HEIGHT * self.size) / 2
        return bottoms[len(bottoms) // 4]

    @property
    def middle(self) -> float:
        if self.is_turned:
            return (self.box[1] + self.box[3]) / 2
        return self.baseline - _LETTER_HEIGHT * self.size / 2

    @cached_property
    def text(self) -> str:
        spaced = (word.text if word.attached else f" {word.text}" for word in self.words)
        return "".join(spaced).strip()

    @cached_property
    def letters(self) -> str:
        return letters_of(self.text)

    @property
    def width(self) -> int:
        return size_of(self.box)[0]

    @property
    def is_turned(self) -> bool:
        return self.words[0].turn != 0

    @cached_property
    def is_bold(self) -> bool:
        return all(word.bold for word in self.words if letters_of(word.text)) and bool(self.letters)

    @cached_property
    def is_right_to_left(self) -> bool:
        directions = [unicodedata.bidirectional(character) for character in self.text]
        return directions.count("R") + directions.count("AL") > directions.count("L")

    @property
    def is_number(self) -> bool:
        """Tells whether it is a value such as `-1,250.00` or `12%`, or the dash that stands for one."""
        return bool(_NUMBER_LIKE.fullmatch(self.text))

    def part(self, words: Iterable[Word]) -> "Line":
        return Line(list(words), self.order)


def is_filler(word: Word) -> bool:
    """Tells whether a word only leads the eye, as the dots in a table of contents do."""
    return bool(_FILLER.fullmatch(word.text))


def looks_like_math(lines: Sequence[Line]) -> bool:
    """Tells whether lines have a relation, and many signs and indices for their letters."""
    text = "".join(line.text for line in lines)
    signs = sum(unicodedata.category(character) == "Sm" for character in text)
    signs += sum(word.shift is not Shift.NONE for word in words_in(lines))
    has_relation = any(relation in text for relation in _RELATIONS)
    return has_relation and signs > 1 and letter_count(lines) <= _MAX_LETTERS_PER_SIGN * signs


def words_in(lines: Iterable[Line]) -> list[Word]:
    return [word for line in lines for word in line.words]


def box_of(lines: Iterable[Line]) -> Box:
    return around(line.box for line in lines)


def body_size_of(lines: Iterable[Line]) -> float:
    """Gives the size in which most of the text is set."""
    return statistics.median(line.size for line in lines for _ in line.text)


def letter_count(lines: Iterable[Line]) -> int:
    return sum(len(line.letters) for line in lines)


def is_mostly_right_to_left(lines: Sequence[Line]) -> bool:
    """Tells whether more than half of the letters are in lines that run from right to left."""
    right_to_left_letters = letter_count(line for line in lines if line.is_right_to_left)
    return 2 * right_to_left_letters > letter_count(lines)


def lies_in(inner: Box, outer: Box) -> bool:
    """Tells whether the middle of one box lies in another."""
    x = (inner[0] + inner[2]) / 2
    y = (inner[1] + inner[3]) / 2
    return outer[0] <= x <= outer[2] and outer[1] <= y <= outer[3]


def shared_width(one: Box, other: Box) -> int:
    """Gives the width over which two boxes stand above each other. It is negative if they do not."""
    return min(one[2], other[2]) - max(one[0], other[0])


def are_level(one: Line, other: Line) -> bool:
    return abs(one.middle - other.middle) < _MAX_ROW_OFFSET * max(one.size, other.size)


def text_rows(lines: Iterable[Line]) -> list[list[Line]]:
    """Groups the lines that stand side by side. The rows run from top to bottom, and each from the left."""
    rows: list[list[Line]] = []
    for line in sorted(lines, key=lambda line: line.middle):
        if rows and are_level(rows[-1][0], line):
            rows[-1].append(line)
        else:
            rows.append([line])
    return [sorted(row, key=lambda line: line.box[0]) for row in rows]


def in_row_order(lines: Sequence[Line]) -> list[Line]:
    """Sorts lines as one column is read."""
    rows = text_rows(lines)
    if is_mostly_right_to_left(lines):
        return [line for row in rows for line in reversed(row)]
    return [line for row in rows for line in row]
