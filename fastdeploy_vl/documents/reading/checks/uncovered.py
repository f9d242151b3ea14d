"""Finds the ink and the PDF words that no element accounts for."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.elements import FOOTER, HEADER, MARGINS, PICTURE, Box, Element, area, around
from fastdeploy_vl.documents.reading.checks import layout
from fastdeploy_vl.documents.reading.checks.alignment import Alignment
from fastdeploy_vl.documents.reading.checks.draft import Draft
from fastdeploy_vl.documents.reading.checks.ink import extent, long_lines

LEAST_EXTENT = 3  # of ink that counts: about six letters
_MARGIN, _WIDE_MARGIN = 0.09, 0.13  # of the page's side


class Block(NamedTuple):
    lines: Array
    box: Box  # with a margin
    has_words: bool  # of the PDF, that the reading lacks
    in_picture: bool


def uncovered(draft: Draft, settled: Sequence[Box], doubted: Sequence[Box], most_area: float) -> list[Block]:
    """Ink in the `settled` boxes is accounted for."""
    if any(each.text and not each.box for each in draft.elements):  # it could be anywhere
        return []
    covering = [each for each in draft.elements if not may_hide_text(draft, each)]
    boxes = [each.box for each in covering if each.box]
    alignment = draft.aligned() if covering == draft.elements else Alignment(covering, draft.page.words)
    words = draft.boxes_of(alignment.unplaced)
    lines, words = draft.ink.lines, words[~layout.covered(words, settled)]
    lines = lines[~layout.covered(lines, [*boxes, *settled])]
    # A line whose words are all in the reply lies beside a box that is a little off.
    has_any, lacks_some = (layout.centred_in(own, lines).any(0) for own in (draft.word_boxes, words))
    lines = lines[~has_any | lacks_some | layout.covered(lines, doubted)]
    pictures = [each.box for each in draft.elements if each.category == PICTURE and each.box]
    pictured = lines[inside := layout.covered(lines, pictures)]
    plain = draft.ink.plainly_text(pictured) | layout.centred_in(words, pictured).any(0)
    lines = np.concatenate([lines[~inside], pictured[plain]])
    lines = np.concatenate([lines, words[~layout.centred_in(words, lines).any(1)]])
    strays = draft.ink.strays[~layout.centred_in(draft.ink.strays, [*boxes, *pictures]).any(1)]
    blocks = []
    for group in layout.blocks(lines, boxes, most_area):
        has_words, height = bool(layout.centred_in(words, group).any()), layout.line_height(group)
        in_picture = bool(layout.covered(group, pictures).all())
        if has_words or extent(group) >= LEAST_EXTENT:
            box = layout.with_neighbours(layout.bounds(group), strays, height)
            blocks.append(Block(group, draft.with_margin(box, height), has_words, in_picture))
    return blocks


def may_hide_text(draft: Draft, element: Element) -> bool:
    """A picture's labels belong to it, unless it is most of the page or mostly prose."""
    if element.category != PICTURE or not element.box:
        return False
    prose = long_lines(draft.lines_in(element.box), 15)
    filled = (prose[:, 2:] - prose[:, :2]).prod(1).sum() > 0.25 * area(element.box)
    return area(element.box) > 0.75 * area(draft.page.box) or bool(len(prose) >= 4 and filled)


def margin_of(draft: Draft, block: Block, *, suspected: bool = False) -> str | None:
    """Small type at the page's edge, and apart from all other text, is a header or a footer."""
    (width, height), (left, top, right, bottom) = draft.page.image.size, block.box
    body = [each.box for each in draft.elements if each.box and each.text and each.category not in MARGINS]
    if not (body and len(draft.ink.lines) and draft.recipe.has_layout):
        return None
    text, usual, margin = (
        around(body),
        layout.line_height(draft.ink.lines),
        _WIDE_MARGIN if suspected else _MARGIN,
    )
    if right < min(text[0], _MARGIN * width) or left > max(text[2], (1 - _MARGIN) * width):
        return HEADER
    small = draft.ink.letter_height(block.box) <= 1.4 * draft.ink.letter_height(text)
    near = draft.lines_in((left, round(top - usual), right, round(bottom + usual)))
    if (
        not small
        or bottom - top > 3 * layout.line_height(block.lines)
        or extent(near) > 1.2 * extent(block.lines)
    ):
        return None
    if bottom < text[1] - usual / 2 and top < margin * height:
        return HEADER
    return FOOTER if top > text[3] + usual / 2 and bottom > (1 - margin) * height else None
