"""Finds each element by its words, and writes it again from them.

Only the categories, the order, the math and the text without sound words remain the model's.
"""

from collections.abc import Sequence
from dataclasses import replace

from fastdeploy_vl.core.elements import (
    CHART,
    FORMULA,
    PICTURE,
    TABLE,
    Element,
    expand,
)
from fastdeploy_vl.documents.reading.draft import Draft
from fastdeploy_vl.documents.reading.flow import is_lone_marker
from fastdeploy_vl.documents.reading.letters import element_letters, letters_of, repeats
from fastdeploy_vl.documents.reading.lines import (
    Line,
    letter_count,
    lies_in,
    text_rows,
)
from fastdeploy_vl.documents.reading.merging.corrections import corrections_between
from fastdeploy_vl.documents.reading.merging.joining import with_parts_joined
from fastdeploy_vl.documents.reading.merging.leftovers import (
    Placed,
    drawn_marks,
    leftover_paragraphs,
    with_inserted,
)
from fastdeploy_vl.documents.reading.merging.ordering import in_reading_order
from fastdeploy_vl.documents.reading.merging.placing import Placement
from fastdeploy_vl.documents.reading.merging.writing import ElementWriter, with_asides_outside
from fastdeploy_vl.documents.records import Cause, Check, Doubt

_MAX_LEFTOVER_SHARE = 0.5  # If the model left out more of the letters, its order says little.
_MAX_SPLIT_ROWS = 3  # A page in one column may still have this many rows in two parts, such as its header.
_NOTHING_IN_COMMON = "the model wrote this, but none of it is among the PDF's words"
_MIN_REPEATED_LETTERS = 10
_BOX_SLACK = 4  # A box may miss its ink by this many pixels.


def write_from_print(draft: Draft) -> Draft:
    if draft.lines:
        draft.elements = with_asides_outside(merged(draft.elements, draft.lines, draft), draft.page.box)
    return draft


def merged(read: Sequence[Element], lines: Sequence[Line], draft: Draft) -> list[Element]:
    """Writes the lines of a page, or of one of its regions, as the model's elements arrange them."""
    return _Merger(read, lines, draft).run()


class _Merger:
    def __init__(self, read: Sequence[Element], lines: Sequence[Line], draft: Draft) -> None:
        self._draft = draft
        self._lines = lines
        self._page = draft.page
        self._ink = draft.ink
        self._read_count = len(read)
        self._placement = Placement(read, lines, draft.page, draft.ink)

    def run(self) -> list[Element]:
        writer = ElementWriter(self._draft.sheet, self._placement.flow)
        elements = []
        for placed in with_parts_joined(self._in_order(), self._placement.flow):
            written = writer.write(placed)
            elements += written
            self._draft.checks += corrections_between(placed.element, written)
        self._draft.read_ink += writer.read_ink
        return elements

    def _in_order(self) -> list[Placed]:
        """Lists the model's elements in its order, and among them what it has missed."""
        placement = self._placement
        placed = []
        for index, element in enumerate(placement.elements):
            lines = placement.lines_of(index)
            if lines and element.category not in (TABLE, FORMULA, PICTURE, CHART):
                lines = in_reading_order(lines, element, placement.matches.positions, placement.flow)
            placed.append(Placed(element, lines, placement.box_of(index)))

        ordered = []
        for each in placed[: self._read_count]:
            if each.lines or self._stands_on_ink(each.element):
                ordered.append(each)
            elif each.element.box is None and not placement.matches.readers:
                # With no word in common, nothing shows which side is right, so both stay.
                ordered.append(each._replace(element=replace(each.element, doubt=_NOTHING_IN_COMMON)))
            elif each.element.text:
                self._draft.checks.append(Check("dropped", each.element.box, each.element.text, ""))

        self._doubt_order(placement.leftovers)
        missed = placed[self._read_count :]
        if placement.leftovers:
            marks = drawn_marks(self._draft.sheet)
            missed += leftover_paragraphs(
                placement.leftovers, self._draft.lines, placement.flow, self._page.box, marks
            )
        for each in missed:
            ordered = with_inserted(ordered, each)
        return ordered

    def _doubt_order(self, leftovers: Sequence[Line]) -> None:
        """Flags a page that the model mostly left out, unless it is one column, whose order is plain."""
        is_mostly_left_out = letter_count(leftovers) > _MAX_LEFTOVER_SHARE * letter_count(self._lines)
        rows = text_rows(line for line in leftovers if not is_lone_marker(line))
        if is_mostly_left_out and sum(len(row) > 1 for row in rows) > _MAX_SPLIT_ROWS:
            message = "the model left out most of the page, so the order of its parts is a guess"
            self._draft.doubts.append(Doubt(Cause.UNREAD, message))

    def _stands_on_ink(self, element: Element) -> bool:
        """Tells whether an element without printed words reads something that is there."""
        box = expand(element.box or self._page.box, _BOX_SLACK)
        if self._ink.is_bare(box):
            return False
        if element.category in (PICTURE, CHART):
            return True
        letters = element_letters(element)
        room = self._ink.max_letters_in(box)
        # A reply that ran away is kept for now, so that its ink is read again.
        if not room or (len(letters) > room and not element.doubt):
            return False

        nearby = "".join(line.letters for line in self._lines if lies_in(line.box, box))
        overlays = letters_of("".join(word.text for word in self._page.printed.overlays))
        # A longer text that is printed anywhere was read twice, though its box may lie on some drawing.
        if len(letters) >= _MIN_REPEATED_LETTERS:
            nearby = "".join(line.letters for line in self._lines)
        return not (repeats(letters, nearby) or repeats(letters, overlays))
