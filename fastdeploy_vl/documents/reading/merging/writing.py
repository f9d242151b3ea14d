"""Writes an element of any category from its printed lines."""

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
from fastdeploy_vl.documents.reading.draft import Sheet
from fastdeploy_vl.documents.reading.flow import Flow
from fastdeploy_vl.documents.reading.ink.finding import extent
from fastdeploy_vl.documents.reading.letters import element_letters, letters_of
from fastdeploy_vl.documents.reading.lines import (
    box_of,
    in_row_order,
    letter_count,
    lies_in,
    shared_width,
    words_in,
)
from fastdeploy_vl.documents.reading.merging.leftovers import Placed
from fastdeploy_vl.documents.reading.merging.placing import EQUATION_NUMBER
from fastdeploy_vl.documents.reading.merging.prose_writing import ProseWriter
from fastdeploy_vl.documents.reading.merging.spare_ink import SpareInk
from fastdeploy_vl.documents.reading.merging.table_writing import written_table

_MAX_SPARE_INK_SHARE = 0.25  # A table with more ink than this that is no word of the PDF stays the model's.
_BOX_SLACK = 4  # A box may miss its ink by this many pixels.


class ElementWriter:
    """Writes the elements of one page."""

    def __init__(self, sheet: Sheet, flow: Flow) -> None:
        self._page = sheet.page
        self._ink = sheet.ink
        self._prose = ProseWriter(sheet.page.printed, sheet.lines, flow, sheet.ink)
        self.read_ink: list[Box] = []  # The model's text for the ink in these boxes was kept.

    def write(self, placed: Placed) -> list[Element]:
        """Gives one element, or several if the lines turn out to be several paragraphs."""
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
        self.read_ink += spare_ink.used
        return written


def with_asides_outside(elements: Sequence[Element], page_box: Box) -> list[Element]:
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
