"""Finds each element by its words, and writes it again from them.

Only the categories, the order, the math and the text without sound words remain the model's.
"""

from collections.abc import Sequence
from dataclasses import replace

from fastdeploy_vl.core.elements import (
    CHART,
    FOOTNOTE,
    FORMULA,
    MARGINS,
    PICTURE,
    TABLE,
    TEXT,
    Box,
    Element,
    area,
    around,
    expand,
    intersection,
)
from fastdeploy_vl.documents.reading.draft import Draft
from fastdeploy_vl.documents.reading.flow import is_lone_marker
from fastdeploy_vl.documents.reading.ink.finding import extent
from fastdeploy_vl.documents.reading.letters import element_letters, letters_of, repeats
from fastdeploy_vl.documents.reading.lines import (
    Line,
    box_of,
    in_row_order,
    letter_count,
    lies_in,
    shared_width,
    text_rows,
    words_in,
)
from fastdeploy_vl.documents.reading.merging.corrections import corrections_between
from fastdeploy_vl.documents.reading.merging.joining import with_parts_joined
from fastdeploy_vl.documents.reading.merging.leftovers import Placed, leftover_paragraphs, with_inserted
from fastdeploy_vl.documents.reading.merging.ordering import in_reading_order
from fastdeploy_vl.documents.reading.merging.placing import EQUATION_NUMBER, Placement
from fastdeploy_vl.documents.reading.merging.prose_writing import ProseWriter
from fastdeploy_vl.documents.reading.merging.spare_ink import SpareInk
from fastdeploy_vl.documents.reading.merging.table_writing import written_table
from fastdeploy_vl.documents.records import Cause, Check, Doubt

_MAX_SPARE_INK_SHARE = 0.25  # A table with more ink than this that is no word of the PDF stays the model's.
_MAX_LEFTOVER_SHARE = 0.5  # If the model left out more of the letters, its order says little.
_MAX_SPLIT_ROWS = 3  # A page in one column may still have this many rows in two parts, such as its header.
_NOTHING_IN_COMMON = "the model wrote this, but none of it is among the PDF's words"
_MIN_REPEATED_LETTERS = 10
_BOX_SLACK = 4  # A box may miss its ink by this many pixels.


def write_from_print(draft: Draft) -> Draft:
    if draft.lines:
        draft.elements = _Merger(draft).run()
    return draft


class _Merger:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._lines = draft.lines
        self._page = draft.page
        self._ink = draft.ink
        self._placement = Placement(draft.elements, draft.lines, draft.page, draft.ink)
        self._prose = ProseWriter(draft.page.printed, draft.lines, self._placement.flow, draft.ink)

    def run(self) -> list[Element]:
        elements = []
        for placed in with_parts_joined(self._in_order(), self._placement.flow):
            written = self._write(placed)
            elements += written
            self._draft.checks += corrections_between(placed.element, written)
        return _with_asides_outside(elements, self._page.box)

    def _in_order(self) -> list[Placed]:
        """Lists the model's elements in its order, and among them what it has missed."""
        placement = self._placement
        placed = []
        for index, element in enumerate(placement.elements):
            lines = placement.lines_of(index)
            if lines and element.category not in (TABLE, FORMULA, PICTURE, CHART):
                lines = in_reading_order(lines, element, placement.matches.positions, placement.flow)
            placed.append(Placed(element, lines, placement.box_of(index)))

        read_count = len(self._draft.elements)
        ordered = []
        for each in placed[:read_count]:
            if each.lines or self._stands_on_ink(each.element):
                ordered.append(each)
            elif each.element.box is None and not placement.matches.readers:
                # With no word in common, nothing shows which side is right, so both stay.
                ordered.append(each._replace(element=replace(each.element, doubt=_NOTHING_IN_COMMON)))
            elif each.element.text:
                self._draft.checks.append(Check("dropped", each.element.box, each.element.text, ""))

        self._doubt_order(placement.leftovers)
        missed = placed[read_count:]
        missed += leftover_paragraphs(placement.leftovers, self._lines, placement.flow, self._page.box)
        for each in missed:
            ordered = with_inserted(ordered, each)
        return ordered

    def _doubt_order(self, leftovers: Sequence[Line]) -> None:
        """Flags a page that the model mostly left out, unless it is one column, whose order is plain."""
        is_most = letter_count(leftovers) > _MAX_LEFTOVER_SHARE * letter_count(self._lines)
        rows = text_rows(line for line in leftovers if not is_lone_marker(line))
        if is_most and sum(len(row) > 1 for row in rows) > _MAX_SPLIT_ROWS:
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
        room = self._ink.room_in(box)
        # A reply that ran away is kept for now, so that its ink is read again.
        if not room or (len(letters) > room and not element.doubt):
            return False

        nearby = "".join(line.letters for line in self._lines if lies_in(line.box, box))
        overlays = letters_of("".join(word.text for word in self._page.printed.overlays))
        # A longer text that is printed anywhere was read twice, though its box may lie on some drawing.
        if len(letters) >= _MIN_REPEATED_LETTERS:
            nearby = "".join(line.letters for line in self._lines)
        return not (repeats(letters, nearby) or repeats(letters, overlays))

    def _write(self, placed: Placed) -> list[Element]:
        element = placed.element
        if not placed.lines or element.category in (PICTURE, CHART):
            return self._keep(element)
        if element.category == FORMULA:
            return self._keep(_with_equation_number(placed))
        if element.category == TABLE:
            return self._write_table(placed)
        return self._write_prose(placed)

    def _keep(self, element: Element) -> list[Element]:
        return [replace(element, box=element.box or self._page.box)]

    def _write_table(self, placed: Placed) -> list[Element]:
        box = around([box_of(placed.lines), placed.box or box_of(placed.lines)])
        if placed.element.box is None and letter_count(placed.lines) < len(element_letters(placed.element)):
            # The PDF has only a part of this table, so the rest may be ink anywhere in its rows.
            box = (0, box[1], self._page.image.width, box[3])
        worded = sum(line.width / line.size for line in placed.lines)
        if placed.element.text and extent(self._ink.lines_in(box)) > _MAX_SPARE_INK_SHARE * worded:
            return self._keep(replace(placed.element, box=box) if placed.element.box else placed.element)
        # Where rules and shades meet, their corners look like marks.
        rules = [expand(rule, _BOX_SLACK) for rule in self._page.printed.rules]
        marks = SpareInk(self._ink, placed.lines, None).boxes
        marks = [mark for mark in marks if not any(area(intersection(mark, rule)) for rule in rules)]
        marks += [word.box for word in self._page.words if not word.sound and lies_in(word.box, box)]
        table = written_table(placed.element, placed.lines, self._page.printed, marks)
        if table:
            return [table]
        return self._write_prose(Placed(Element(TEXT, "", box), in_row_order(placed.lines)))

    def _write_prose(self, placed: Placed) -> list[Element]:
        spare_ink = SpareInk(self._ink, placed.lines, placed.box if placed.element.box else self._page.box)
        written = self._prose.write(placed.element, placed.lines, spare_ink)
        self._draft.read_ink += spare_ink.used
        return written


def _with_asides_outside(elements: Sequence[Element], page_box: Box) -> list[Element]:
    """Puts headers first, and then the body, the footnotes at the foot of a column, and the footers."""
    body = [each.box for each in elements if each.box and each.category not in (*MARGINS, FOOTNOTE)]

    def rank(element: Element) -> int:
        box = element.box or page_box
        if element.category in MARGINS:
            is_at_top = box[1] + box[3] < page_box[3]
            return 0 if is_at_top else 3
        has_body_below = any(other[1] >= box[3] and shared_width(other, box) > 0 for other in body)
        return 2 if element.category == FOOTNOTE and not has_body_below else 1

    return sorted(elements, key=rank)


def _with_equation_number(formula: Placed) -> Element:
    """Adds a formula's number if the model left it out, and takes in all its printed parts."""
    element = formula.element
    last = max(
        words_in(formula.lines), key=lambda word: (bool(EQUATION_NUMBER.fullmatch(word.text)), word.box[2])
    )
    is_at_margin = last.box[2] >= box_of(formula.lines)[2] - last.size and not last.attached
    text = element.text
    is_number = is_at_margin and EQUATION_NUMBER.fullmatch(last.text)
    if is_number and not element_letters(element).endswith(letters_of(last.text)):
        latex = text.rstrip("$ \n")
        text = f"{latex} \\qquad {last.text}{text[len(latex) :]}"
    box = box_of(formula.lines)
    return replace(element, text=text, box=around([box, element.box or box]))
