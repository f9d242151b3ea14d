"""Gives headings their levels, from the PDF's outline, their numbering and their font.

A heading closes each open section that cannot contain it, and lies one level below the first that can.
So no level is skipped.

Each `_by_*` function tells by one kind of evidence whether the heading `inner` begins a subsection of
`outer`. None means that this evidence does not decide. A numbering's scheme is its style, such as roman
numerals, its rank is that style's customary level, and its depth counts its numbers: "2.1" has two.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fastdeploy_vl.core.elements import HEADINGS, MAX_HEADING_LEVEL, TITLE, Element, Typeset
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.documents.structure.markup import HEADING_MARKER, plain_line
from fastdeploy_vl.documents.structure.numbering import DECIMAL, LETTER, Numbering, read_numbering

_TITLE_LEVEL = 1
_SECTION_LEVEL = 2  # The outermost sections have this level, whether or not the document has a title.
# Type is larger if it has this many times the size. The closest common sizes, 13 and 14 points, differ more.
_MIN_SIZE_RATIO = 1.05
_MAX_ABBREVIATION_LETTERS = 4  # So few capitals, as in "FAQ", are no style of heading.

_Position = tuple[int, int]  # A page number, and an element's index there.


@dataclass
class _Heading:
    """A heading, with the clues to its level."""

    text: str  # This is without markup.
    model_level: int  # This is the level as the page was read: its count of "#", or else its category's.
    numbering: Numbering | None
    typeset: Typeset | None  # This has its font and its depth in the PDF's outline, if a PDF tells them.
    is_title: bool = False
    # An unnumbered heading before "2.1.3" has 3 here, since it must lie within "2" and "2.1".
    next_depth: int = 0
    level: int = 0  # This is set once the heading has its place in the outline.


class HeadingSurvey:
    """Gathers what later headings tell about earlier ones."""

    def __init__(self) -> None:
        self.next_depths: dict[_Position, int] = {}
        self._unnumbered: list[_Position] = []  # These came after the last numbered heading.
        self._chapter = ""  # This is the first of that heading's numbers.
        self._first_page: int | None = None  # This is the first page that has a heading.
        self._two_largest: list[tuple[float, _Position]] = []

    def add(self, page: PageResult) -> None:
        """Takes note of the next page's headings."""
        for index, element in _headings_of(page):
            position = (page.number, index)
            self._first_page = self._first_page or page.number
            if element.typeset:
                self._two_largest = heapq.nlargest(2, [*self._two_largest, (element.typeset.size, position)])

            numbering = read_numbering(plain_line(element.text))
            if numbering is None:
                self._unnumbered.append(position)
                continue
            if numbering.depth > 1 and numbering.numbers[0] == self._chapter:
                self.next_depths.update(dict.fromkeys(self._unnumbered, numbering.depth))
            self._unnumbered = []
            self._chapter = numbering.numbers[0]

    def is_title(self, position: _Position) -> bool:
        """Tells whether a heading is on the first page, and is larger than all the others."""
        if len(self._two_largest) < 2:
            return False
        (size, largest), (next_size, _) = self._two_largest
        page_number, _ = position
        return position == largest and page_number == self._first_page and size > next_size * _MIN_SIZE_RATIO


class Outline:
    """The sections that are open at some point of a document, from the outermost."""

    def __init__(self) -> None:
        self._open: list[_Heading] = []

    def with_levels(self, page: PageResult, survey: HeadingSurvey) -> PageResult:
        """Returns the next page, with each heading's level in its text."""
        elements = list(page.elements)
        for index, element in _headings_of(page):
            heading = self._read(element)
            if heading.numbering is None:
                heading.is_title = survey.is_title((page.number, index))
                heading.next_depth = survey.next_depths.get((page.number, index), 0)
            self._enter(heading)
            elements[index] = _with_level(element, heading.level)
        return replace(page, elements=elements)

    def _read(self, element: Element) -> _Heading:
        previous_letter = ""
        for section in self._open:
            if section.numbering and section.numbering.scheme == LETTER:
                previous_letter = section.numbering.numbers[0]
        text = plain_line(element.text)
        return _Heading(text, _model_level(element), read_numbering(text, previous_letter), element.typeset)

    def _enter(self, heading: _Heading) -> None:
        while self._open and not self._contains(self._open[-1], heading):
            self._open.pop()

        if self._open:
            heading.level = min(self._open[-1].level + 1, MAX_HEADING_LEVEL)
        elif heading.is_title:
            heading.level = _TITLE_LEVEL
        elif heading.numbering or heading.typeset:
            heading.level = min(heading.model_level, _SECTION_LEVEL)
        else:
            heading.level = heading.model_level
        if heading.level < MAX_HEADING_LEVEL:
            self._open.append(heading)

    def _contains(self, outer: _Heading, inner: _Heading) -> bool:
        """Tells whether `inner` begins a subsection of `outer`. The best evidence that they have decides."""
        if outer.is_title or inner.is_title:
            return outer.is_title
        verdicts = (
            _by_depth_of_numbers(outer, inner),
            _by_pdf_outline(outer, inner),
            self._by_schemes(outer, inner),
            _by_next_number(outer, inner),
            _by_font(outer, inner),
        )
        for verdict in verdicts:
            if verdict is not None:
                return verdict
        return _by_model_levels(outer, inner)

    def _by_schemes(self, outer: _Heading, inner: _Heading) -> bool | None:
        if outer.numbering is None or inner.numbering is None:
            return None
        if outer.numbering.scheme == inner.numbering.scheme:
            return _is_numbered_step(outer, inner)
        if outer.numbering.rank != inner.numbering.rank:
            return outer.numbering.rank < inner.numbering.rank
        if _is_larger(inner, outer):
            return False
        # Custom does not order these two schemes, so the one that came first is the outer one.
        open_schemes = {section.numbering.scheme for section in self._open if section.numbering}
        return inner.numbering.scheme not in open_schemes


def _by_depth_of_numbers(outer: _Heading, inner: _Heading) -> bool | None:
    if inner.numbering is None or inner.numbering.depth == 1:
        return None
    if outer.numbering is None:
        # In "A Proofs", only a later "A.1" shows that the letter is a number.
        return True if outer.text.startswith(f"{inner.numbering.numbers[0]} ") else None
    if outer.numbering.scheme == inner.numbering.scheme:
        return outer.numbering.depth < inner.numbering.depth
    return True if outer.numbering.numbers == inner.numbering.numbers[:-1] else None


def _by_pdf_outline(outer: _Heading, inner: _Heading) -> bool | None:
    if outer.typeset is None or outer.typeset.outline_depth is None:
        return None
    if inner.typeset is None or inner.typeset.outline_depth is None:
        return None
    return outer.typeset.outline_depth < inner.typeset.outline_depth


def _is_numbered_step(outer: _Heading, inner: _Heading) -> bool:
    """Tells whether a heading in smaller type counts on its own, as "1. Drain" does under "3.2 Repairs"."""
    if outer.numbering is None or inner.numbering is None or inner.numbering.scheme != DECIMAL:
        return False
    chapter = outer.numbering.numbers[0]
    is_next_chapter = chapter.isdecimal() and inner.numbering.numbers[0] == str(int(chapter) + 1)
    return _is_larger(outer, inner) and not is_next_chapter


def _by_next_number(outer: _Heading, inner: _Heading) -> bool | None:
    if outer.numbering is None or not inner.next_depth:
        return None
    is_still_open = outer.numbering.depth < inner.next_depth
    return True if is_still_open or inner.typeset is None else None


def _by_font(outer: _Heading, inner: _Heading) -> bool | None:
    if outer.typeset is None or inner.typeset is None:
        return None
    if _is_larger(outer, inner):
        return True
    if _is_larger(inner, outer):
        return False
    if outer.typeset.bold != inner.typeset.bold:
        return outer.typeset.bold
    if _is_in_capitals(outer) != _is_in_capitals(inner):
        return _is_in_capitals(outer)
    return inner.typeset.italic and not outer.typeset.italic


def _is_in_capitals(heading: _Heading) -> bool:
    capital_count = sum(1 for character in heading.text if character.isupper())
    return heading.text.isupper() and capital_count > _MAX_ABBREVIATION_LETTERS


def _by_model_levels(outer: _Heading, inner: _Heading) -> bool:
    inner_level = inner.model_level
    if inner.numbering and inner.numbering.depth > 1:
        inner_level = max(inner_level, _TITLE_LEVEL + inner.numbering.depth)
    return max(outer.model_level, outer.level) < inner_level


def _is_larger(one: _Heading, other: _Heading) -> bool:
    if one.typeset is None or other.typeset is None:
        return False
    return one.typeset.size > other.typeset.size * _MIN_SIZE_RATIO


def _headings_of(page: PageResult) -> Iterator[tuple[int, Element]]:
    for index, element in enumerate(page.elements):
        if element.category in HEADINGS and element.text.strip("# \n"):
            yield index, element


def _model_level(element: Element) -> int:
    marker = HEADING_MARKER.match(element.text)
    if marker:
        return len(marker["hashes"])
    return _TITLE_LEVEL if element.category == TITLE else _SECTION_LEVEL


def _with_level(element: Element, level: int) -> Element:
    marker = HEADING_MARKER.match(element.text)
    text = element.text[marker.end() :] if marker else " ".join(element.text.split())
    return replace(element, text=f"{'#' * level} {text}")
