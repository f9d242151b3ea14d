"""A document's text as phrases that know their places, and so their neighbours."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from fastdeploy_vl.core.elements import Box, around
from fastdeploy_vl.documents.reading.lines import shared_width

# These lengths are in ems.
_MAX_ROW_OFFSET = 0.5  # Phrases are in one row if their middles differ by less.
_MAX_BESIDE_OFFSET = 0.75  # A value may stand this much higher or lower than its label.
_MAX_LINE_GAP = 2.5  # The next line of a block begins within this distance.
_MAX_EDGE_OFFSET = 1.8  # The lines of a block have an edge, or their middles, this close together.

_MIN_SENTENCE_WORDS = 2  # A sentence has this many words in lower case, as "The total is 5." has.


class Source(Enum):
    """The origin of a phrase's characters. The surest comes first."""

    PRINT = auto()  # They are a PDF's own.
    READING = auto()  # A page model read them, and gave their element a box.
    TRANSCRIPT = auto()  # A chat model wrote them. It may have skipped, moved or made up anything.


class Token(NamedTuple):
    """A word of a phrase."""

    start: int
    end: int
    box: Box


@dataclass(frozen=True, eq=False)
class Phrase:
    """Words that stand together on one line, such as a label with its value, or a line of a cell.

    Where the source is not the print, the tokens' boxes are estimates that only keep their arrangement.
    """

    page: int
    text: str
    tokens: Sequence[Token]
    size: float
    source: Source = Source.PRINT
    element_box: Box | None = None
    doubt: str = ""

    @functools.cached_property
    def box(self) -> Box:
        return around(token.box for token in self.tokens)

    @property
    def middle(self) -> float:
        return (self.box[1] + self.box[3]) / 2

    @property
    def is_models_prose(self) -> bool:
        """Tells whether a chat model wrote a sentence here, which may describe the page and not copy it."""
        lower_case_words = sum(word.islower() for word in self.text.split())
        is_sentence = lower_case_words >= _MIN_SENTENCE_WORDS and self.text.endswith(".")
        return self.source is Source.TRANSCRIPT and is_sentence

    @property
    def whole(self) -> "Span":
        return Span(self, 0, len(self.text))


@dataclass(frozen=True)
class Span:
    """Some characters of a phrase."""

    phrase: Phrase
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.phrase.text[self.start : self.end]

    @property
    def box(self) -> Box:
        boxes = [
            token.box for token in self.phrase.tokens if token.start < self.end and token.end > self.start
        ]
        return around(boxes) if boxes else self.phrase.box

    def part(self, start: int, end: int | None = None) -> "Span":
        """Gives the span between two offsets into this one's text."""
        return Span(self.phrase, self.start + start, self.end if end is None else self.start + end)

    def stripped(self, characters: str = " ") -> "Span":
        start = len(self.text) - len(self.text.lstrip(characters))
        return self.part(start, start + len(self.text.strip(characters)))

    def overlaps(self, other: "Span") -> bool:
        return self.phrase is other.phrase and self.start < other.end and other.start < self.end


Row = Sequence[Phrase]


def bare_span(text: str) -> Span:
    """Gives a span of a text that stands on no page, such as a model's answer."""
    return Phrase(0, text, [Token(0, len(text), (0, 0, 1, 1))], 1).whole


class Text:
    """All phrases of a document, in rows from the top of its first page."""

    def __init__(self, phrases: Iterable[Phrase]) -> None:
        by_page = defaultdict(list)
        for phrase in phrases:
            by_page[phrase.page].append(phrase)
        self.pages = {page: _rows_of(own) for page, own in sorted(by_page.items())}
        self.phrases = [phrase for rows in self.pages.values() for row in rows for phrase in row]
        self._row_index = {
            phrase: index for rows in self.pages.values() for index, row in enumerate(rows) for phrase in row
        }

    def plain_pages(self) -> dict[int, str]:
        """Gives each page as lines of text, with a tab between the phrases of a row."""
        return {
            page: "\n".join("\t".join(phrase.text for phrase in row) for row in rows)
            for page, rows in self.pages.items()
        }

    def row_of(self, phrase: Phrase) -> Row:
        return self.pages[phrase.page][self._row_index[phrase]]

    def right_of(self, phrase: Phrase) -> Row:
        """Gives the phrases beside one, from left to right. They need not share its baseline."""
        index = self._row_index[phrase]
        near = [other for row in self.pages[phrase.page][max(index - 1, 0) : index + 2] for other in row]
        beside = [
            other
            for other in near
            if other.box[0] >= phrase.box[2]
            and abs(other.middle - phrase.middle) < _MAX_BESIDE_OFFSET * max(phrase.size, other.size)
        ]
        return sorted(beside, key=lambda other: other.box[0])

    def below(self, span: Span) -> Phrase | None:
        """Gives the phrase right under a span, unless they are far apart."""
        phrase = span.phrase
        rows = self.pages[phrase.page]
        for index in range(self._row_index[phrase] + 1, len(rows)):
            if min(other.box[1] for other in rows[index]) - phrase.box[3] > _MAX_LINE_GAP * phrase.size:
                return None
            nearest = max(rows[index], key=lambda other: shared_width(other.box, span.box))
            if shared_width(nearest.box, span.box) > 0:
                return nearest
        return None

    def block_under(self, span: Span) -> Iterator[Phrase]:
        """Yields the lines that stand in line under a span, as those of an address do."""
        while (lower := self.below(span)) and (
            are_aligned(span.box, lower) or are_aligned(span.phrase.box, lower)
        ):
            yield lower
            span = lower.whole


def are_aligned(box: Box, phrase: Phrase) -> bool:
    """Tells whether a phrase is flush with a box on either side, or is centred like it."""
    left = phrase.box[0] - box[0]
    right = phrase.box[2] - box[2]
    return min(abs(left), abs(right), abs(left + right) / 2) <= _MAX_EDGE_OFFSET * phrase.size


def _rows_of(phrases: Sequence[Phrase]) -> list[Row]:
    rows: list[list[Phrase]] = []
    for phrase in sorted(phrases, key=lambda phrase: phrase.middle):
        first = rows[-1][0] if rows else None
        if first and phrase.middle - first.middle < _MAX_ROW_OFFSET * min(first.size, phrase.size):
            rows[-1].append(phrase)
        else:
            rows.append([phrase])
    return [sorted(row, key=lambda phrase: phrase.box[0]) for row in rows]
