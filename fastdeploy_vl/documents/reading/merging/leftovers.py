"""Makes elements of the printed lines that the model left out, and finds their place in the reading order."""

from collections.abc import Sequence
from typing import NamedTuple

from fastdeploy_vl.core.elements import FOOTER, HEADER, LIST_ITEM, MARGINS, SECTION_HEADER, TEXT, Box, Element
from fastdeploy_vl.documents.reading.flow import (
    ENUMERATOR,
    Flow,
    ends_sentence,
    has_bullet,
    is_lone_marker,
    stands_before,
)
from fastdeploy_vl.documents.reading.ink import geometry
from fastdeploy_vl.documents.reading.letters import letters_of
from fastdeploy_vl.documents.reading.lines import Line, body_size_of, box_of, looks_like_math

_MARGIN = 0.09  # Headers and footers lie within this share of the page from its edge.
_SMALL_PRINT_MARGIN = 0.13  # They may lie this far in if their type has less than
_SMALL_PRINT = 0.8  # this share of the body's size.
_MAX_HEADING_LINES = 2
_MIN_HEADING_SIZE = 1.15  # A heading that is not bold is this much larger than the page's body.
_MIN_HEADING_LETTERS = 3  # Fewer are a label or a number.


class Placed(NamedTuple):
    """An element of the model's, or a blank one with a category, and its printed lines."""

    element: Element
    lines: Sequence[Line]
    box: Box | None = None  # This is the model's box, if it can be trusted.

    @property
    def bounds(self) -> Box | None:
        return box_of(self.lines) if self.lines else self.element.box


def leftover_paragraphs(
    leftovers: Sequence[Line], all_lines: Sequence[Line], flow: Flow, page: Box
) -> list[Placed]:
    body_size = body_size_of(all_lines)
    placed = []
    paragraphs = flow.paragraphs([line for line in leftovers if not is_lone_marker(line)])
    for paragraph in _with_markers(paragraphs, leftovers):
        category = _margin_of(paragraph, all_lines, page, body_size) or _category_of(paragraph, body_size)
        placed.append(Placed(Element(category, "", box_of(paragraph)), paragraph))
    return placed


def with_inserted(placed: Sequence[Placed], new: Placed) -> list[Placed]:
    """Puts an element after the one that the PDF draws before it, or else where its box suits best."""
    assert new.bounds
    boxes = [None if each.element.category in MARGINS else each.bounds for each in placed]
    if new.element.category == HEADER:
        place = 0
    elif new.element.category == FOOTER:
        place = len(placed)
    else:
        place = geometry.best_place(boxes, new.bounds, _place_as_drawn(placed, new))
    return [*placed[:place], new, *placed[place:]]


def _place_as_drawn(placed: Sequence[Placed], new: Placed) -> int | None:
    if not new.lines:
        return None
    start = min(line.order for line in new.lines)
    earlier = [
        (line.order, index)
        for index, each in enumerate(placed)
        for line in each.lines
        if line.order <= start and each.element.category not in MARGINS
    ]
    return max(earlier)[1] + 1 if earlier else 0


def _with_markers(paragraphs: list[list[Line]], leftovers: Sequence[Line]) -> list[list[Line]]:
    """Puts each lone bullet or number at the start of the paragraph that it stands before."""
    for marker in filter(is_lone_marker, leftovers):
        beside = [paragraph for paragraph in paragraphs if stands_before(marker, paragraph[0])]
        if beside:
            beside[0].insert(0, marker)
        else:
            paragraphs.append([marker])
    return sorted(paragraphs, key=lambda paragraph: paragraph[0].order)


def _margin_of(
    paragraph: Sequence[Line], all_lines: Sequence[Line], page: Box, body_size: float
) -> str | None:
    """Tells a header or a footer by its place at the page's edge, apart from all other text."""
    left, top, right, bottom = box_of(paragraph)
    _, _, width, height = page
    if paragraph[0].is_turned and (right < _MARGIN * width or left > (1 - _MARGIN) * width):
        return HEADER
    size = paragraph[0].size
    others = [line for line in all_lines if line.box[1] > bottom or line.box[3] < top]
    if any(top - size < line.box[3] and line.box[1] < bottom + size for line in others):
        return None
    margin = _SMALL_PRINT_MARGIN if size < _SMALL_PRINT * body_size else _MARGIN
    if bottom < margin * height:
        return HEADER
    return FOOTER if top > (1 - margin) * height else None


def _category_of(paragraph: Sequence[Line], body_size: float) -> str:
    first = paragraph[0]
    stands_out = first.size >= _MIN_HEADING_SIZE * body_size or (first.is_bold and first.size >= body_size)
    has_words = sum(map(str.isalpha, first.letters)) >= _MIN_HEADING_LETTERS and not looks_like_math(
        paragraph
    )
    stands_out &= len({word.font for word in first.words if letters_of(word.text)}) == 1 or first.is_bold
    if stands_out and has_words and len(paragraph) <= _MAX_HEADING_LINES and not ends_sentence(paragraph[-1]):
        return TEXT if has_bullet(first) else SECTION_HEADER
    return LIST_ITEM if has_bullet(first) or ENUMERATOR.fullmatch(first.words[0].text) else TEXT
