"""Makes elements of the printed lines that the model left out, and finds their place in the reading order."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fastdeploy_vl.core.elements import (
    FOOTER,
    HEADER,
    LIST_ITEM,
    MARGINS,
    SECTION_HEADER,
    TABLE,
    TEXT,
    Box,
    Element,
    area,
    expand,
    intersection,
    size_of,
)
from fastdeploy_vl.documents.reading.draft import Sheet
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
from fastdeploy_vl.documents.reading.lines import (
    Line,
    body_size_of,
    box_of,
    letter_count,
    looks_like_math,
    shared_width,
)
from fastdeploy_vl.documents.reading.markers import is_bullet_of

_MARGIN = 0.09  # Headers and footers lie within this share of the page from its edge.
_SMALL_PRINT_MARGIN = 0.13  # They may lie this far in if their type has less than
_SMALL_PRINT = 0.8  # this share of the body's size.
_MAX_HEADING_LINES = 2
_MIN_HEADING_SIZE = 1.15  # A heading that is not bold is this much larger than the page's body.
_MAX_HEADING_SHARE = 0.25  # A style with more of the page's letters is that of its body.
_MAX_HEADING_WIDTH = 35  # A wider line, in ems, is part of a paragraph.
_MIN_HEADING_LETTERS = 3  # Fewer are a label or a number.
_MAX_STROKE_GAP = 0.3  # Strokes within this many ems are one mark. Two items' bullets are further apart.
_RULE_SLACK = 3  # A rule's ink may stand out of its box by this many pixels.
_MATH_LETTER = re.compile("[\U0001d400-\U0001d7ff]")  # Formulas are set in these italic and bold letters.


class Placed(NamedTuple):
    """An element of the model's, or a blank one with a category, and its printed lines."""

    element: Element
    lines: Sequence[Line]
    box: Box | None = None  # This is the model's box, if it can be trusted.

    @property
    def bounds(self) -> Box | None:
        """Gives the element's box. Of a paragraph in several columns, it gives that of the first part."""
        if not self.lines:
            return self.element.box
        if self.element.category == TABLE:
            return box_of(self.lines)
        return box_of(line for line in self.lines if shared_width(line.box, self.lines[0].box) >= 0)


def drawn_marks(sheet: Sheet) -> list[Box]:
    """Gives the patches of ink that are no words, checkboxes or parts of rules. Some may be bullets."""
    printed = sheet.page.printed
    explained = [word.box for word in printed.words]
    explained += [checkbox.box for checkbox in printed.checkboxes]
    patches = sheet.ink.patches(explained, _MAX_STROKE_GAP * sheet.body_size)
    # Where rules meet, their corners look like marks.
    rules = [expand(rule, _RULE_SLACK) for rule in printed.rules]
    patches = [box for box in patches if size_of(box)[0] > _RULE_SLACK]
    return [box for box in patches if not any(area(intersection(box, rule)) for rule in rules)]


def leftover_paragraphs(
    leftovers: Sequence[Line], all_lines: Sequence[Line], flow: Flow, page: Box, marks: Sequence[Box]
) -> list[Placed]:
    """`marks` are the boxes of small drawn things, some of which are bullets."""
    body_size = body_size_of(all_lines)
    placed = []
    paragraphs = flow.paragraphs([line for line in leftovers if not is_lone_marker(line)])
    for paragraph in _with_markers(paragraphs, leftovers):
        category = _margin_of(paragraph, all_lines, page, body_size) or _category_of(
            paragraph, all_lines, body_size, marks
        )
        placed.append(Placed(Element(category, "", box_of(paragraph)), paragraph))
    return placed


def with_inserted(placed: Sequence[Placed], new: Placed) -> list[Placed]:
    """Puts an element after the one that the PDF draws before it, or else where its box suits best."""
    assert new.bounds
    if new.element.category == HEADER:
        place = 0
    elif new.element.category == FOOTER:
        place = len(placed)
    else:
        place = geometry.best_place(
            [replace(each.element, box=each.bounds) for each in placed],
            new.bounds,
            _place_as_drawn(placed, new),
        )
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


def _category_of(
    paragraph: Sequence[Line], all_lines: Sequence[Line], body_size: float, marks: Sequence[Box]
) -> str:
    first = paragraph[0]
    if has_bullet(first) or any(is_bullet_of(mark, first) for mark in marks):
        return LIST_ITEM
    if _is_heading(paragraph, all_lines, body_size):
        return SECTION_HEADER
    return LIST_ITEM if ENUMERATOR.fullmatch(first.words[0].text) else TEXT


def _is_heading(paragraph: Sequence[Line], all_lines: Sequence[Line], body_size: float) -> bool:
    """Tells a heading by a few words in one style that stands out, and that little else on the page has."""
    if len(paragraph) > _MAX_HEADING_LINES or ends_sentence(paragraph[-1]) or looks_like_math(paragraph):
        return False
    if paragraph[-1].width > _MAX_HEADING_WIDTH * paragraph[-1].size:
        return False
    line = max(paragraph, key=lambda line: len(line.letters))
    if sum(map(str.isalpha, line.letters)) < _MIN_HEADING_LETTERS:
        return False
    if 2 * len(_MATH_LETTER.findall(line.text)) > sum(map(str.isalpha, line.text)):
        return False  # It is a part of a formula.

    has_one_font = len({word.font for word in line.words if letters_of(word.text)}) == 1
    is_large = has_one_font and line.size >= _MIN_HEADING_SIZE * body_size
    is_bold = line.is_bold and line.size >= body_size
    alike = [
        other
        for other in all_lines
        if round(other.size) == round(line.size) and other.is_bold == line.is_bold
    ]
    return (is_large or is_bold) and letter_count(alike) < _MAX_HEADING_SHARE * letter_count(all_lines)
