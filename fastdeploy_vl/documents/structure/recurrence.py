"""Counts on how many pages each line in a margin recurs."""

import re
from collections import Counter, deque
from collections.abc import Iterator

from fastdeploy_vl.core.elements import HEADINGS, MARGINS, TABLE, TEXT, Element
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.documents.structure.edges import edge_lines
from fastdeploy_vl.documents.structure.margin_text import possible_page_numbers, without_outer_number
from fastdeploy_vl.documents.structure.markup import plain_line
from fastdeploy_vl.documents.structure.numbering import read_numbering

# Places are compared in bands of this share of the page's height, which is about one line.
_BAND_SHARE = 0.015
# Only this many characters of a line are compared, which bounds the work for a huge one.
_MAX_COMPARED_CHARACTERS = 300
# A page is compared with this many before it, so that forms of two pages are recognised too.
_COMPARED_PAGES = 2
# Two pages are copies of one form if this many of their inner texts, and this share, are at the same places.
_MIN_FORM_TEXTS = 2
_MIN_FORM_SHARE = 0.3

_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")
_DIGITS = re.compile(r"\d+")


class Recurrence:
    """Keeps a few digests for each line in a margin and for each heading, and nothing of the body's text."""

    def __init__(self) -> None:
        self.page_count = 0
        # These count pages by a line's digest: alone, with its font size, or with its band (its height on
        # the page). `_margin_pages` counts only the lines that the model called a header or footer.
        self._margin_pages: Counter[int] = Counter()
        self._pages_by_size: Counter[tuple[int, int]] = Counter()
        self._pages_by_band: Counter[tuple[int, int]] = Counter()
        self._pages: Counter[int] = Counter()
        self._headings: set[int] = set()
        self._form_pages: set[int] = set()
        # For each recent page, this has its number and the digests of its body's labels with their bands.
        self._recent_bodies: deque[tuple[int, set[int]]] = deque(maxlen=_COMPARED_PAGES)

    def add(self, page: PageResult) -> None:
        """Takes note of the next page."""
        if not page.elements:
            return
        self.page_count += 1
        at_edge = edge_lines(page)
        lines = []
        body = []
        for index, element in enumerate(page.elements):
            if element.category in HEADINGS:
                self._headings.update(_title_digests(plain_line(element.text)))
            if element.category in MARGINS or index in at_edge:
                lines.append(element)
            elif element.category in (TEXT, TABLE, *HEADINGS) and element.box:
                body.append(element)
        self._count_lines(page, lines)
        self._compare_body(page, body)

    def pages_with(self, page: PageResult, line: Element) -> int:
        """Counts the pages that have this line in a margin, the given one included."""
        return max(self._pages[digest] for digest in _digests(page, line))

    def pages_with_header(self, page: PageResult, line: Element) -> int:
        """Counts the pages on which the model called this line a header or footer."""
        return max(self._margin_pages[digest] for digest in _digests(page, line))

    def pages_with_same_size(self, page: PageResult, line: Element) -> int:
        """Counts the pages that have this line in a margin, in type of the same size."""
        return max(self._pages_by_size[digest, _size(line)] for digest in _digests(page, line))

    def pages_with_same_place(self, page: PageResult, line: Element) -> int:
        """Counts the pages that have this line at the same height. It may change sides from page to page."""
        return max(self._pages_by_band[digest, _band(page, line)] for digest in _digests(page, line))

    def repeats_a_heading(self, line: str) -> bool:
        """Tells whether a line of plain text has the words of one of the document's headings."""
        digests = _title_digests(line) | _title_digests(without_outer_number(line).strip())
        return not digests.isdisjoint(self._headings)

    def is_form(self, page: PageResult) -> bool:
        """Tells whether a page is one of a batch of like forms, whose content recurs as a header does."""
        return page.number in self._form_pages

    def _count_lines(self, page: PageResult, lines: list[Element]) -> None:
        # These are sets, since a line that is twice on one page does not recur.
        digests = set()
        margin_digests = set()
        sizes = set()
        bands: set[tuple[int, int]] = set()
        for line in lines:
            for digest in _digests(page, line):
                digests.add(digest)
                sizes.add((digest, _size(line)))
                bands.update((digest, band) for band in _nearby_bands(page, line))
                if line.category in MARGINS:
                    margin_digests.add(digest)
        self._pages.update(digests)
        self._margin_pages.update(margin_digests)
        self._pages_by_size.update(sizes)
        self._pages_by_band.update(bands)

    def _compare_body(self, page: PageResult, body: list[Element]) -> None:
        """Marks this page and a recent one as forms if their bodies have like labels at like heights."""
        labels = [(_form_label(element), element) for element in body]
        placed = [hash((label, _band(page, element))) for label, element in labels if label]
        for number, earlier in self._recent_bodies:
            shared_count = len(earlier.intersection(placed))
            if shared_count >= max(_MIN_FORM_TEXTS, _MIN_FORM_SHARE * len(placed)):
                self._form_pages.update((number, page.number))
        nearby = {hash((label, band)) for label, element in labels for band in _nearby_bands(page, element)}
        self._recent_bodies.append((page.number, nearby))


def _digests(page: PageResult, line: Element) -> Iterator[int]:
    """Yields a digest of a line as it is, and one for each number in it that may count the pages.

    Such a number is replaced by its distance from the page's place in the file, which stays the same.
    A number that changes in any other way, such as an amount, makes another line.
    """
    text = plain_line(line.text)[:_MAX_COMPARED_CHARACTERS]
    yield hash(_letters_and_digits(text))
    for number in possible_page_numbers(text):
        rest = text[: number.start()] + text[number.end() :]
        yield hash((_letters_and_digits(rest), str(int(number[0]) - page.number)))


def _title_digests(line: str) -> set[int]:
    """Returns digests of a title with and without its number."""
    numbering = read_numbering(line)
    titles = [line, numbering.title] if numbering else [line]
    return {hash(title) for title in map(_letters_and_digits, titles) if title}


def _form_label(element: Element) -> str:
    """Returns what stays of a text when a form is filled in: its label, or else all but its digits."""
    if element.category == TABLE:
        first_row, _, _ = element.text.partition("</tr>")
        return _letters_and_digits(first_row)
    label, _, _ = plain_line(element.text).partition(":")
    return _DIGITS.sub("", _letters_and_digits(label))


def _letters_and_digits(text: str) -> str:
    return _NOT_ALPHANUMERIC.sub("", text.casefold())


def _size(line: Element) -> int:
    return round(line.typeset.size) if line.typeset else 0


def _band(page: PageResult, element: Element) -> int:
    _, height = page.size
    if element.box is None or not height:
        return 0
    return round(element.box[1] / height / _BAND_SHARE)


def _nearby_bands(page: PageResult, element: Element) -> range:
    band = _band(page, element)
    return range(band - 1, band + 2)
