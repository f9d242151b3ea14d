"""Finds the ink that looks like text, and that neither an element nor a PDF's word accounts for."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.elements import FOOTER, HEADER, MARGINS, PICTURE, Box, Element, area, around
from fastdeploy_vl.documents.reading.draft import Draft
from fastdeploy_vl.documents.reading.ink import geometry
from fastdeploy_vl.documents.reading.ink.crops import with_margin
from fastdeploy_vl.documents.reading.ink.finding import Ink, extent, long_lines

MIN_EXTENT = 3  # Ink shorter than this many line heights, about six letters, is a speck or an ornament.
PROSE_ASPECT = 15  # A line that is this many times as long as it is high is running text.
_MAX_WORD_REACH = 3  # A short word of a line has its middle within this many line heights of the rest.

# Headers and footers lie within these shares of the page's side.
# The wider one is for those that the model named.
_MARGIN = 0.09
_WIDE_MARGIN = 0.13
_MAX_MARGIN_TYPE = 1.4  # Their letters are at most this much higher than the body's.
_MAX_MARGIN_LINES = 3
_MAX_NEARBY_INK = 1.2  # With its surroundings, a header has at most this much of its own ink.

# A picture hides text if it is most of the page, or if several lines of prose fill much of it.
_MAX_PICTURE_SHARE = 0.75
_MIN_PROSE_LINES = 4
_MIN_PROSE_SHARE = 0.25


class Block(NamedTuple):
    """Lines of ink that are read together."""

    lines: Array
    box: Box  # This has a margin around the lines.
    in_picture: bool


def uncovered(draft: Draft, max_area: float) -> list[Block]:
    """Groups the uncovered lines into blocks of at most this area."""
    if any(element.text and not element.box for element in draft.elements):
        return []  # That element's text could be anywhere.

    ink = draft.ink
    covering = [element for element in draft.elements if not may_hide_text(element, ink, draft.page.box)]
    obstacles = [element.box for element in covering if element.box]
    # An element from the PDF's words says nothing about other ink in its box.
    read = [element.box for element in covering if element.box and element.typeset is None]
    lines = ink.lines[~geometry.covered(ink.lines, [*read, *draft.read_ink])]

    pictures = [element.box for element in draft.elements if element.category == PICTURE and element.box]
    is_pictured = geometry.covered(lines, pictures)
    lines = np.concatenate([lines[~is_pictured], _lettering(lines[is_pictured], ink)])
    strays = ink.strays[~geometry.centred_in(ink.strays, [*obstacles, *pictures]).any(1)]

    blocks = []
    for group in geometry.blocks(lines, obstacles, max_area):
        if extent(group) >= MIN_EXTENT:
            height = geometry.line_height(group)
            box = geometry.with_neighbours(geometry.bounds(group), strays, height)
            in_picture = bool(geometry.covered(group, pictures).all())
            blocks.append(Block(group, with_margin(box, height, draft.page.box), in_picture))
    return blocks


def _lettering(lines: Array, ink: Ink) -> Array:
    """Gives those of a picture's lines that are plainly text, and the short words right beside them."""
    plain = lines[ink.is_surely_text(lines)]
    heights = plain[:, 3] - plain[:, 1]
    reach = plain + np.outer(heights, [-_MAX_WORD_REACH, 0, _MAX_WORD_REACH, 0])
    lettering: Array = lines[geometry.centred_in(lines, reach).any(1)]
    return lettering


def may_hide_text(element: Element, ink: Ink, page_box: Box) -> bool:
    """Tells whether a picture's lettering is the page's text, and not mere labels."""
    if element.category != PICTURE or not element.box:
        return False
    if area(element.box) > _MAX_PICTURE_SHARE * area(page_box):
        return True
    prose = long_lines(ink.lines_in(element.box), PROSE_ASPECT)
    prose_area = (prose[:, 2:] - prose[:, :2]).prod(1).sum()
    return bool(len(prose) >= _MIN_PROSE_LINES and prose_area > _MIN_PROSE_SHARE * area(element.box))


def margin_of(draft: Draft, block: Block, *, suspected: bool = False) -> str | None:
    """Gives `HEADER` or `FOOTER` if a block is one, and otherwise None.

    Such a block has small type, and stands at the page's edge apart from all other text. One in the left or
    right margin counts as a header. `suspected` says that the model took it for a header or footer, and lets
    it lie further from the edge.
    """
    body = _body_of(draft.elements)
    if not (body and draft.recipe.has_layout):
        return None
    width, height = draft.page.image.size
    left, top, right, bottom = block.box
    if right < min(body[0], _MARGIN * width) or left > max(body[2], (1 - _MARGIN) * width):
        return HEADER

    line_height = geometry.line_height(draft.ink.lines)
    # On a PDF the body is no ink, so its letters cannot be compared.
    is_small = bool(draft.lines) or (
        draft.ink.letter_height(block.box) <= _MAX_MARGIN_TYPE * draft.ink.letter_height(body)
    )
    is_short = bottom - top <= _MAX_MARGIN_LINES * geometry.line_height(block.lines)
    nearby = draft.ink.lines_in((left, round(top - line_height), right, round(bottom + line_height)))
    if not (is_small and is_short and extent(nearby) <= _MAX_NEARBY_INK * extent(block.lines)):
        return None

    margin = _WIDE_MARGIN if suspected else _MARGIN
    if bottom < body[1] - line_height / 2 and top < margin * height:
        return HEADER
    if top > body[3] + line_height / 2 and bottom > (1 - margin) * height:
        return FOOTER
    return None


def _body_of(elements: Sequence[Element]) -> Box | None:
    boxes = [each.box for each in elements if each.box and each.text and each.category not in MARGINS]
    return around(boxes) if boxes else None
