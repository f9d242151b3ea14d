"""Judges the reading of a crop by its ink, since a model invents more for a crop than for a page."""

from collections.abc import Sequence
from dataclasses import replace

from fastdeploy_vl.core.elements import FORMULA, PICTURE, Element, area, intersection
from fastdeploy_vl.documents.backends.asking import RegionReading
from fastdeploy_vl.documents.reading.draft import Draft
from fastdeploy_vl.documents.reading.ink import geometry
from fastdeploy_vl.documents.reading.ink.finding import MAX_LETTERS_PER_EXTENT, extent, long_lines
from fastdeploy_vl.documents.reading.letters import element_letters, latin_width
from fastdeploy_vl.documents.reading.scans.suspicion import MIN_DENSITY, min_density
from fastdeploy_vl.documents.reading.scans.uncovered import Block, may_hide_text
from fastdeploy_vl.documents.records import Cause

MIN_CONFIDENCE = 0.6  # Below this, the model was unsure.

_MIN_LINE_ASPECT = 3  # Shorter lines say little about their letters.
_MIN_PARAGRAPH_LINES = 3
# A text may have this many letters less or more than its ink suggests.
_LETTERS_SHORT = 2
_LETTERS_OVER = 10
_MIN_PHRASE_LETTERS = 30  # A page has no two elements with the same text of this length.


def believable_elements(
    reading: RegionReading, block: Block, draft: Draft, earlier: Sequence[Element]
) -> list[Element]:
    """Gives the elements that suit the block's ink. `earlier` are those from the page's other crops."""
    inked = []
    for element in reading.elements:
        box = intersection(element.box or block.box, block.box)
        if area(box) and not draft.ink.is_bare(box):
            inked.append(replace(element, box=box))

    ran_away = reading.unfinished is not None and reading.unfinished.cause is Cause.RUNAWAY
    has_lost_its_way = (ran_away and any(each.doubt for each in inked)) or _has_repeats(inked, earlier)

    believable: list[Element] = []
    for element in inked:
        is_twin = any(_are_twins(element, other) for other in believable)
        if not (element.doubt or is_twin) and _suits_ink(element, block, draft, has_lost_its_way):
            believable.append(element)
    return believable


def _suits_ink(element: Element, block: Block, draft: Draft, has_lost_its_way: bool) -> bool:
    if element.category == PICTURE:
        has_text = len(long_lines(block.lines)) > 0 or may_hide_text(element, draft.ink, draft.page.box)
        return not (block.in_picture or has_text)
    if element.category == FORMULA:
        return not block.in_picture
    if has_lost_its_way or (block.in_picture and (element.confidence or 1) < MIN_CONFIDENCE):
        return False

    lines = block.lines[geometry.covered(block.lines, [element.box or block.box])]
    long = long_lines(lines, _MIN_LINE_ASPECT)
    density = (
        min_density(element, draft.elements, draft.ink) if len(long) >= _MIN_PARAGRAPH_LINES else MIN_DENSITY
    )
    min_letters = density * extent(long) - _LETTERS_SHORT
    max_letters = MAX_LETTERS_PER_EXTENT * extent(lines) + _LETTERS_OVER
    return min_letters <= latin_width(element_letters(element)) <= max_letters


def _has_repeats(elements: Sequence[Element], earlier: Sequence[Element]) -> bool:
    phrases = [letters for letters in map(element_letters, elements) if len(letters) > _MIN_PHRASE_LETTERS]
    return len(set(phrases)) < len(phrases) or any(element_letters(each) in phrases for each in earlier)


def _are_twins(one: Element, other: Element) -> bool:
    if one.text != other.text or not (one.box and other.box):
        return False
    return area(intersection(one.box, other.box)) > area(one.box) / 2
