"""Decides which lines are running heads and page numbers, whatever the model called them.

Only those keep or get the category of a header or footer, which the Markdown leaves out. In doubt a line
is text, since losing text is worse than keeping a header.

A running head is a line that a book or report repeats in its margins, such as a chapter's title. A stamp is a
publisher's line, such as a copyright notice. An element's `typeset` has its font size, which only a PDF
tells. On a batch of like forms the content recurs too, so recurrence proves nothing there.
"""

import re
from collections import Counter
from dataclasses import replace

from fastdeploy_vl.core.elements import (
    FOOTER,
    HEADER,
    HEADINGS,
    LIST_ITEM,
    MARGINS,
    PICTURE,
    SECTION_HEADER,
    TEXT,
    Box,
    Element,
    area,
    expand,
    intersection,
    size_of,
)
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.documents.structure import margin_text
from fastdeploy_vl.documents.structure.edges import edge_lines, share_a_row
from fastdeploy_vl.documents.structure.markup import HEADING_MARKER, plain_line
from fastdeploy_vl.documents.structure.numbering import Rank, read_numbering
from fastdeploy_vl.documents.structure.recurrence import Recurrence

_MIN_HEADER_PAGES = 2  # A header recurs if it is on this many pages, as a short chapter's is.
_MIN_TEXT_PAGES = 3  # Overruling the model takes more pages, unless the document has only two.
_MAX_STAMP_CHARACTERS = 250  # A longer text is a note, even if it cites a journal.
_MAX_TITLE_CHARACTERS = 100  # A title fits on one line.
_MAX_LOGO_WORDS = 8  # A logo has a name, and perhaps a motto.
_MAX_LOGO_HEIGHT_SHARE = 0.12  # A picture with a larger share of the page's height is no logo.
_MIN_TITLE_SIZE_RATIO = 1.25  # Running heads are never this many times the size of the body's type.
_MAX_SMALL_SIZE_RATIO = 0.95  # Type of this many times the body's size is visibly smaller.
# A few words in type of at most this many times the body's size are a label, such as a slide's event.
_MAX_TINY_SIZE_RATIO = 0.5
_MAX_TINY_WORDS = 4
# A stamp along the side of a page is at least this many times as tall as it is wide.
_MIN_SIDEWAYS_RATIO = 5
# A character is about half a line's height wide. At this many heights, the line has a wide gap in it.
_MIN_GAPPED_CHARACTER_WIDTH = 0.9

_LABEL_AND_NUMBER = re.compile(r"[^\W\d]+ \d+")


def with_running_heads(page: PageResult, recurrence: Recurrence) -> PageResult:
    """Returns the page with only its running heads and page numbers as headers and footers."""
    judge = _Judge(page, recurrence)
    at_edge = edge_lines(page)
    elements = list(page.elements)
    for index, element in enumerate(page.elements):
        if element.category in MARGINS:
            if not judge.confirms_header(element):
                elements[index] = judge.as_content(element)
        elif index in at_edge and judge.overrules_text(element):
            elements[index] = _as_margin(element, page)
    return replace(page, elements=elements)


class _Judge:
    """Judges the lines in one page's margins."""

    def __init__(self, page: PageResult, recurrence: Recurrence) -> None:
        self._page = page
        self._recurrence = recurrence
        self._is_form = recurrence.is_form(page)
        self._body_size = _body_size(page)
        self._page_numbers = [
            element
            for element in page.elements
            if element.category in MARGINS and margin_text.is_page_number(plain_line(element.text))
        ]

    def confirms_header(self, element: Element) -> bool:
        """Tells whether what the model called a header or footer may be left out."""
        line = plain_line(element.text)
        if not line or margin_text.is_page_number(line):
            return True
        if self._is_large(element):
            # A chapter's title has the words of its running head, but not its size.
            page_count = self._recurrence.pages_with_same_size(self._page, element)
        else:
            page_count = self._recurrence.pages_with(self._page, element)
        if page_count >= _MIN_HEADER_PAGES and not self._is_form:
            return True
        return self._is_plainly_running_head(element, line)

    def overrules_text(self, element: Element) -> bool:
        """Tells whether a line at the page's edge is a running head, though the model called it otherwise."""
        line = plain_line(element.text)
        if self._is_large(element):
            return False
        if margin_text.is_unmistakable_page_number(line):
            return self._is_page_number(element, line)
        if self._is_form or margin_text.is_content(line):
            return False

        page_count = self._recurrence.pages_with_same_place(self._page, element)
        header_count = self._recurrence.pages_with_header(self._page, element)
        if element.category in HEADINGS:
            # Slides repeat their titles, so the model must have seen a header in this line elsewhere.
            return min(page_count, header_count) >= _MIN_HEADER_PAGES and self._is_small(element)
        if header_count:
            return page_count >= _MIN_HEADER_PAGES
        if _LABEL_AND_NUMBER.fullmatch(line):
            return False  # "Sample 1" and "Sample 2" count along with their pages, but name what is on them.
        return page_count >= max(min(_MIN_TEXT_PAGES, self._recurrence.page_count), _MIN_HEADER_PAGES)

    def as_content(self, element: Element) -> Element:
        """Turns a header that is no running head into a heading or text, and a footer into text."""
        line = plain_line(element.text)
        numbering = read_numbering(line)
        # The ranks up to this one are numbered with a word, such as "Part", "Chapter" or "Article".
        names_a_division = numbering is not None and numbering.rank <= Rank.CJK_ARTICLE
        may_be_title = len(line) <= _MAX_TITLE_CHARACTERS and not margin_text.is_sentence(line)
        if element.category == HEADER and may_be_title and (names_a_division or self._is_large(element)):
            return replace(element, category=SECTION_HEADER)
        return replace(element, category=TEXT)

    def _is_plainly_running_head(self, element: Element, line: str) -> bool:
        """Tells whether a line's wording, size or place shows it to be a running head without recurring."""
        if len(line) > _MAX_STAMP_CHARACTERS:
            return False
        if self._recurrence.repeats_a_heading(line):
            return True
        if margin_text.is_stamp(line) and not self._is_large(element):
            return True
        if margin_text.is_content(line):
            return False
        if element.box and self._is_logo_lettering(element.box, line):
            return True
        if self._is_large(element):
            return False
        if margin_text.names_its_page(line) or self._heads_an_excerpt(element, line):
            return True
        if self._is_tiny(element) and len(line.split()) <= _MAX_TINY_WORDS:
            return True
        if element.box is None:
            return False
        return _is_sideways(element.box) or self._is_in_line_with_page_number(element.box, line)

    def _is_page_number(self, element: Element, line: str) -> bool:
        """Tells a page number from a value that has its label beside it, or that numbers a form."""
        if not line.isdecimal() or int(line) == self._page.number:
            return True
        if self._is_form or self._page_numbers:
            return False
        if self._recurrence.pages_with_same_place(self._page, element) >= _MIN_TEXT_PAGES:
            return True
        for other in self._page.elements:
            is_beside = other.box and element.box and share_a_row(other.box, element.box)
            if is_beside and other is not element and other.category not in MARGINS:
                return False
        return True

    def _is_in_line_with_page_number(self, box: Box, line: str) -> bool:
        if any(number.box and share_a_row(number.box, box) for number in self._page_numbers):
            return True
        # The model may have read a title and the number at the other end of its line as one element.
        width, height = size_of(box)
        has_gap = width > _MIN_GAPPED_CHARACTER_WIDTH * height * len(line)
        return has_gap and line.isascii() and margin_text.without_outer_number(line) != line

    def _is_logo_lettering(self, box: Box, line: str) -> bool:
        if len(line.split()) > _MAX_LOGO_WORDS:
            return False
        _, page_height = self._page.size
        _, line_height = size_of(box)
        surroundings = expand(box, line_height / 2)
        for picture in self._page.elements:
            if picture.category != PICTURE or picture.box is None:
                continue
            is_small = size_of(picture.box)[1] <= _MAX_LOGO_HEIGHT_SHARE * page_height
            if is_small and area(intersection(surroundings, picture.box)):
                return True
        return False

    def _heads_an_excerpt(self, element: Element, line: str) -> bool:
        """Tells whether a line is small print on a lone page whose number shows that it is from a book."""
        if self._recurrence.page_count > 1 or element.typeset is None or read_numbering(line):
            return False
        numbers = [plain_line(number.text) for number in self._page_numbers]
        is_inner_page = any(number.isdecimal() and int(number) > 1 for number in numbers)
        return is_inner_page and self._is_small(element)

    def _is_large(self, element: Element) -> bool:
        if element.typeset is None or self._body_size is None:
            return False
        return element.typeset.size >= _MIN_TITLE_SIZE_RATIO * self._body_size

    def _is_tiny(self, element: Element) -> bool:
        if element.typeset is None or self._body_size is None:
            return False
        return element.typeset.size <= _MAX_TINY_SIZE_RATIO * self._body_size

    def _is_small(self, element: Element) -> bool:
        if element.typeset is None or self._body_size is None:
            return False
        return element.typeset.size <= _MAX_SMALL_SIZE_RATIO * self._body_size


def _body_size(page: PageResult) -> float | None:
    """Returns the size in points of the type that most of a page's text has, if the PDF tells it."""
    lengths: Counter[float] = Counter()
    for element in page.elements:
        if element.typeset and element.category in (TEXT, LIST_ITEM):
            lengths[element.typeset.size] += len(element.text)
    return max(lengths, key=lambda size: lengths[size], default=None)


def _is_sideways(box: Box) -> bool:
    width, height = size_of(box)
    return height >= _MIN_SIDEWAYS_RATIO * width


def _as_margin(element: Element, page: PageResult) -> Element:
    _, height = page.size
    is_at_top = element.box is not None and element.box[1] < height / 2
    return replace(
        element, category=HEADER if is_at_top else FOOTER, text=HEADING_MARKER.sub("", element.text)
    )
