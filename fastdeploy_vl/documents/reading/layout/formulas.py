"""Finds the formulas that stand on lines of their own. Only the model can write their LaTeX."""

import unicodedata
from collections.abc import Sequence

from fastdeploy_vl.core.elements import FORMULA, around, expand, size_of
from fastdeploy_vl.documents.reading.draft import Sheet
from fastdeploy_vl.documents.reading.layout.block import Block
from fastdeploy_vl.documents.reading.layout.clusters import clusters_of
from fastdeploy_vl.documents.reading.letters import long_words_of
from fastdeploy_vl.documents.reading.lines import (
    Line,
    lies_in,
    looks_like_math,
    shared_width,
    words_in,
)
from fastdeploy_vl.documents.reading.merging.inline_math import is_math_font
from fastdeploy_vl.documents.reading.merging.placing import EQUATION_NUMBER
from fastdeploy_vl.documents.sources.printed import Word

_MAX_LONG_WORDS = 1  # A line with more words of prose is a sentence, unless it is mostly math.
_MAX_PART_GAP = 0.8  # A formula's parts are at most this many ems apart,
_MAX_PART_GAP_IN_ROW = 2  # or this many if they stand side by side.
_MIN_STACK_HEIGHT = 1.4  # A word that is this many ems high is a stacked fraction.
_MAX_NUMBER_GAP = 25  # Its number stands at most this many ems beside it.
_MAX_FLUSH_OFFSET = 0.5  # A line that begins within this many ems of the prose above it is part of that.
_RELATIONS = set("=≤≥≈≠≡∈⊂⊆∑∫∏<>→∝∼")  # noqa: RUF001


def formula_blocks(free: Sequence[Line], sheet: Sheet) -> list[Block]:
    prose = [line for line in free if _is_prose(line)]
    parts = [line for line in free if not (line.is_turned or line in prose or _is_inline(line, prose, sheet))]
    numbers = [line for line in parts if EQUATION_NUMBER.fullmatch(line.text)]
    parts = [line for line in parts if line not in numbers]

    # Large operators and brackets often have no known character, so they are in no line.
    signs = [word.box for word in sheet.page.words if not word.sound]
    signs = [box for box in signs if not any(lies_in(box, line.box) for line in prose)]
    boxes = [*(line.box for line in parts), *signs]

    slack = round((_MAX_PART_GAP_IN_ROW - _MAX_PART_GAP) * sheet.body_size / 2)
    widened = [(left - slack, top, right + slack, bottom) for left, top, right, bottom in boxes]

    blocks = []
    for cluster in clusters_of(widened, _MAX_PART_GAP * sheet.body_size):
        lines = [parts[index] for index in cluster if index < len(parts)]
        box = around(boxes[index] for index in cluster)
        reach = (box[0], box[1], round(box[2] + _MAX_NUMBER_GAP * sheet.body_size), box[3])
        own_numbers = [number for number in numbers if lies_in(number.box, reach)]
        if lines and _is_formula(lines, is_numbered=bool(own_numbers)):
            numbers = [number for number in numbers if number not in own_numbers]
            box = around([box, *(number.box for number in own_numbers)])
            blocks.append(Block(FORMULA, box, [*lines, *own_numbers], "the page has a formula"))
    return blocks


def has_math(lines: Sequence[Line]) -> bool:
    """Tells whether some lines have a variable in a font for math, or read like an equation."""
    has_variable = any(
        is_math_font(word.font) and any(map(str.isalpha, word.text)) for word in words_in(lines)
    )
    return has_variable or looks_like_math(lines)


def _is_prose(line: Line) -> bool:
    text = " ".join(word.text for word in line.words if not is_math_font(word.font))
    long_words = long_words_of(text)
    is_mostly_math = looks_like_math([line]) and 3 * sum(map(len, long_words)) < len(line.text)
    return len(long_words) > _MAX_LONG_WORDS and not is_mostly_math


def _is_inline(line: Line, prose: Sequence[Line], sheet: Sheet) -> bool:
    """Tells whether a line of few words belongs to a paragraph: as its last line, or as an index in it."""
    if any(lies_in(line.box, expand(other.box, other.size / 3)) for other in prose):
        return True
    upper = sheet.flow.line_above(line)
    if upper is None or shared_width(upper.box, line.box) <= 0 or not sheet.flow.follows(upper, line):
        return False
    is_flush = line.box[0] - upper.box[0] < _MAX_FLUSH_OFFSET * line.size
    return is_flush and upper in prose


def _is_formula(lines: Sequence[Line], *, is_numbered: bool) -> bool:
    text = "".join(line.text for line in lines)
    has_relation = not _RELATIONS.isdisjoint(text)
    has_operator = any(unicodedata.category(character) == "Sm" for character in text)
    if has_math(lines):
        return has_operator or is_numbered
    return has_relation and (is_numbered or any(map(_is_variable_or_fraction, words_in(lines))))


def _is_variable_or_fraction(word: Word) -> bool:
    is_fraction = "/" in word.text and size_of(word.box)[1] >= _MIN_STACK_HEIGHT * word.size
    return is_fraction or (word.italic and sum(map(str.isalpha, word.text)) == 1)
