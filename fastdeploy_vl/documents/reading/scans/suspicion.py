"""Compares the model's own text with the ink under it. Text from a PDF's words needs none of this.

An element is thin if it has far fewer letters than its ink has room for, which suggests that the model
skipped some of the text.
"""

import statistics
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastdeploy_vl.core.elements import FORMULA, PICTURE, TEXT, Element, area, expand, intersection
from fastdeploy_vl.documents.reading.draft import Draft
from fastdeploy_vl.documents.reading.ink import geometry
from fastdeploy_vl.documents.reading.ink.finding import Ink, extent, long_lines
from fastdeploy_vl.documents.reading.letters import element_letters, latin_width
from fastdeploy_vl.documents.records import Check

# A density counts the letters in a length of line that equals its height.
MIN_DENSITY = 0.4  # Any text has this density.
_MIN_SHARE_OF_USUAL_DENSITY = 0.55  # A paragraph has this share of the density of the page's others.
_MIN_PARAGRAPH_LINES = 3
_MIN_PARAGRAPHS = 3  # Fewer paragraphs do not tell a page's usual density.
_MIN_LINE_ASPECT = 3  # Shorter lines say little about their letters.

# Text is judged as too thin only with this many lines. A whole page's transcription has pictures in it too.
_MIN_LINES_OF_ELEMENT = 4
_MIN_LINES_OF_PAGE = 8
_LETTER_ALLOWANCE = 20  # An element may fall short of its least density by this many letters.
_BOX_SLACK = 4  # A box may miss its ink by this many pixels.
_MAX_PICTURE_SHARE = 0.5  # A larger shape is the page's frame or its ground.


def quality_of(draft: Draft) -> float:
    """Scores a first reading from 0 to 1: the share of ink in undoubted elements, times their confidence."""
    lines = draft.ink.lines
    undoubted = [element for element in draft.elements if element.text and not _doubt_about(element, draft)]
    covered = lines[geometry.covered(lines, [element.box or draft.page.box for element in undoubted])]
    confidences = [element.confidence for element in undoubted if element.confidence is not None]
    return extent(covered) / max(extent(lines), 1) * statistics.fmean(confidences or [1])


def fit_boxes(draft: Draft) -> Draft:
    """Scales boxes in pixels back to the page, if a server has resized it."""
    if draft.recipe.boxes_in_pixels and len(draft.first) == 1:
        printed = np.array([line.box for line in draft.lines], int).reshape(-1, 4)
        lines = np.vstack([draft.ink.lines, printed])
        draft.elements, scale = geometry.fitted_to_ink(draft.elements, lines, draft.page.box)
        if scale != 1:
            draft.checks.append(Check("boxes scaled", None, "", str(scale)))
    return draft


def drop_text_on_bare_paper(draft: Draft) -> Draft:
    """Drops the elements of a scan that have text, but no ink in their box."""
    if not draft.recipe.has_layout or draft.lines:
        return draft
    kept = []
    for element in draft.elements:
        if element.text and element.box and draft.ink.is_bare(expand(element.box, _BOX_SLACK)):
            draft.checks.append(Check("dropped", element.box, element.text, ""))
        else:
            kept.append(element)
    draft.elements = kept
    return draft


def doubt_thin_text(draft: Draft) -> Draft:
    """Marks the elements that have far less text than ink, so that they are read again."""
    draft.elements = [replace(element, doubt=_doubt_about(element, draft)) for element in draft.elements]
    return draft


def add_missed_pictures(draft: Draft) -> Draft:
    """Adds the large shapes that no element touches."""
    if not draft.recipe.has_layout:
        return draft
    for left, top, right, bottom in draft.ink.shapes.tolist():
        box = (left, top, right, bottom)
        is_taken = any(area(intersection(box, element.box or box)) for element in draft.elements)
        if not is_taken and area(box) < _MAX_PICTURE_SHARE * area(draft.page.box):
            draft.insert([Element(PICTURE, "", box)])
    return draft


def min_density(element: Element, neighbours: Sequence[Element], ink: Ink) -> float:
    """Gives the least density that an element can have if the model skipped none of its text."""
    if element.category != TEXT:
        return MIN_DENSITY
    densities = []
    for other in neighbours:
        if other.category == TEXT and other.box and other.typeset is None:
            lines = long_lines(ink.lines_in(other.box), _MIN_LINE_ASPECT)
            if len(lines) >= _MIN_PARAGRAPH_LINES:
                densities.append(latin_width(element_letters(other)) / extent(lines))
    if len(densities) < _MIN_PARAGRAPHS:
        return MIN_DENSITY
    return max(MIN_DENSITY, _MIN_SHARE_OF_USUAL_DENSITY * statistics.median(densities))


def _doubt_about(element: Element, draft: Draft) -> str:
    if element.doubt or not _is_thin(element, draft):
        return element.doubt
    return "it has far less text than ink"


def _is_thin(element: Element, draft: Draft) -> bool:
    box = element.box
    if not box or element.typeset or element.category in (PICTURE, FORMULA) or not draft.recipe.transcribes:
        return False
    lines = long_lines(draft.ink.lines_in(box), _MIN_LINE_ASPECT)
    if len(lines) < (_MIN_LINES_OF_ELEMENT if draft.recipe.has_layout else _MIN_LINES_OF_PAGE):
        return False

    within = [
        each for each in draft.elements if each.box and area(intersection(each.box, box)) > area(each.box) / 2
    ]
    letters = sum(latin_width(element_letters(each)) for each in within)
    return letters + _LETTER_ALLOWANCE < min_density(element, draft.elements, draft.ink) * extent(lines)
