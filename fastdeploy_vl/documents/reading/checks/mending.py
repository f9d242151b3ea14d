"""Mends elements by the PDF's words under them."""

from dataclasses import replace

import numpy as np

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.elements import TABLE, TEXT, Box, Element, expand, intersection
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.documents.reading.checks import layout
from fastdeploy_vl.documents.reading.checks.alignment import Aligned, Alignment, Difference, words_of
from fastdeploy_vl.documents.reading.checks.corrections import GRIDS, are_whole_words, corrected, drawn_text
from fastdeploy_vl.documents.reading.checks.draft import Draft
from fastdeploy_vl.documents.reading.checks.ink import extent, long_lines
from fastdeploy_vl.documents.records import Check
from fastdeploy_vl.models.recipe import Crop

UNSURE = 0.6  # a confidence
_FEW_WORDS = 8  # that are taken from the PDF without asking the model again
_LACKS = "it lacks words of the PDF"


def crop_of(box: Box, lines: Array) -> Crop:
    """Its tokens suffice for any script and any family's markup, and end a runaway soon."""
    smallest = np.diff(long_lines(lines)[:, 1::2]).min(initial=box[3] - box[1])
    height = min(layout.line_height(lines), 1.5 * max(smallest, 1))
    return Crop(box, height, max_tokens=round(100 + 30 * len(lines) + 5 * extent(lines)))


def table_again(draft: Draft, table: Element, reason: str) -> Element | None:
    assert table.box
    height = layout.line_height(lines) if len(lines := draft.lines_in(table.box)) else 20
    box = intersection(expand(table.box, height / 2), draft.page.box)
    for read in draft.read_again([draft.recipe.second_question(draft.page, Crop(box, height, TABLE))]):
        draft.checks.append(Check("second reading", box, reason, ""))
        tables = [each for each in read.elements if each.category == TABLE]
        if len(tables) == 1 and not read.unfinished:
            return replace(tables[0], box=table.box)
    return None


def mend_by_printed_words(draft: Draft) -> Draft:
    """Corrects and completes elements from the PDF. What one still lacks afterwards becomes its doubt."""
    for index, aligned in enumerate(draft.aligned().each):
        if draft.elements[index].category == TABLE and aligned.lack and not draft.elements[index].doubt:
            _choose_table(draft, index, aligned)
    alignment, words = draft.aligned(), draft.page.words
    for index, (element, aligned) in enumerate(zip(draft.elements, alignment.each, strict=True)):
        gaps = [gap for gap in aligned.lacking if sum(len(token.key) for token in gap.drawn) > 1]
        gaps = [] if element.category in GRIDS else gaps
        fillings = [(gap, text) for gap in gaps if (text := _filling(draft, gap, element, alignment))]
        draft.elements[index], checks = corrected(element, aligned, words, fillings)
        draft.checks += checks
    for index, (element, aligned) in enumerate(zip(draft.elements, draft.aligned().each, strict=True)):
        strict = element.category in GRIDS  # elsewhere a lone sign or word is mostly a mark or a bullet
        lacking = [token for gap in aligned.lacking for token in gap.drawn if strict or len(token.key) > 1]
        if len(lacking) > (not strict) and not element.doubt:
            sample = drawn_text(words_of(lacking[:8], words), TEXT)
            draft.elements[index] = replace(element, doubt=f"it lacks the PDF's words {brief(sample)}")
    return draft


def _choose_table(draft: Draft, index: int, aligned: Aligned) -> None:
    if other := table_again(draft, draft.elements[index], _LACKS):
        rivals = [*draft.elements[:index], other, *draft.elements[index + 1 :]]
        rival = Alignment(rivals, draft.page.words).each[index]
        if rival.lack + rival.surplus < aligned.lack + aligned.surplus:
            draft.elements[index], draft.checks[-1] = other, replace(draft.checks[-1], after=other.text)


def _filling(draft: Draft, gap: Difference, element: Element, alignment: Alignment) -> str:
    """The model's reading of a long gap, if it agrees with the PDF. Else the PDF's, if that is trusted."""
    if gap.read or not are_whole_words(gap.drawn, draft.page.words):
        return ""
    words, boxes = words_of(gap.drawn, draft.page.words), draft.boxes_of(gap.drawn)
    drawn = drawn_text(words, element.category) if alignment.trusts(words) else ""
    if len(words) <= _FEW_WORDS:
        return drawn
    crop = crop_of(box := draft.with_margin(layout.bounds(boxes), layout.line_height(boxes)), boxes)
    for read in draft.read_again([draft.recipe.second_question(draft.page, crop)]):
        text = " ".join(each.text.lstrip("# ") for each in read.elements if each.category not in GRIDS)
        again = Alignment([whole := Element(TEXT, text, draft.page.box)], words)
        [aligned] = again.each
        agrees = not (read.unfinished or aligned.lack or aligned.surplus or again.doubted_fonts)
        text = corrected(whole, aligned, words, [])[0].text if agrees else ""
        draft.checks.append(Check("second reading", box, _LACKS, text))
        if text:
            return text
    return drawn
