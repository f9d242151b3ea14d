"""Puts a page's blocks in reading order by a recursive XY cut: into bands, and those into columns.

A strip is the blocks between two horizontal gaps that run all the way across. A band is one strip, or several
that continue the same columns. Where blocks stand side by side, the order in which the PDF draws them helps
to decide.
"""

import itertools
from collections.abc import Sequence

from fastdeploy_vl.core.elements import CAPTION, FOOTNOTE, PICTURE, SECTION_HEADER, TABLE, TEXT, Element
from fastdeploy_vl.documents.reading.draft import Sheet
from fastdeploy_vl.documents.reading.flow import ends_sentence
from fastdeploy_vl.documents.reading.ink.geometry import best_place
from fastdeploy_vl.documents.reading.layout.block import Block, NotPlain
from fastdeploy_vl.documents.reading.lines import Line, is_mostly_right_to_left

_ACROSS, _DOWN = 0, 1  # These index a box's left and top edges.

# These lengths are in ems of the page's body.
_MAX_OVERLAP = 0.3  # Boxes that overlap by less still stand apart.
_MIN_COLUMN_WIDTH = 9
_MIN_SECTION_GAP = 2.5  # A gap this high across all columns may end them.

_MAX_STRAY_SHARE = 0.05  # This share of a column's lines may be drawn too early, and as many too late.
_MAX_SHORT_COLUMNS = 3
_MAX_SHORT_LINES = 7
_FLOATS = (PICTURE, SECTION_HEADER, TABLE, CAPTION, FOOTNOTE)  # A PDF may draw these at any time.
_MISORDERED = "the order of its parts is not plain"


def in_page_order(blocks: Sequence[Block], sheet: Sheet) -> list[Block]:
    """Sorts the blocks into reading order. It raises `NotPlain` if they could be read in several ways."""
    if any(line.is_turned for block in blocks if block.category == TEXT for line in block.lines):
        raise NotPlain("some text runs sideways")
    is_right_to_left = is_mostly_right_to_left(sheet.lines)
    pictures = [block for block in blocks if block.is_bare_picture]
    others = [block for block in blocks if block not in pictures]
    ordered = _Ordering(sheet.body_size, is_right_to_left).ordered(others)
    for picture in sorted(pictures, key=lambda block: (block.box[1], block.box[0])):
        ordered.insert(_place_of(picture, ordered), picture)
    return ordered


def _place_of(picture: Block, ordered: Sequence[Block]) -> int:
    """Gives the index at which a picture goes among the ordered blocks.

    A logo above or below all the text belongs to no column, and must not interrupt one.
    """
    _, top, _, bottom = picture.box
    texts = [block for block in ordered if block.lines]
    if all(bottom <= block.box[1] for block in texts):
        return ordered.index(texts[0]) if texts else len(ordered)
    if all(top >= block.box[3] for block in texts):
        return len(ordered)
    return best_place([Element(block.category, "", block.box) for block in ordered], picture.box)


class _Ordering:
    def __init__(self, em: float, is_right_to_left: bool) -> None:
        self._em = em
        self._is_right_to_left = is_right_to_left

    def ordered(self, blocks: Sequence[Block]) -> list[Block]:
        if len(blocks) < 2:
            return list(blocks)
        bands = self._bands(blocks)
        if len(bands) > 1:
            return [block for band in bands for block in self.ordered(band)]

        columns = self._cut(blocks, _ACROSS)
        if len(columns) == 1:
            raise NotPlain(_MISORDERED)
        if self._is_right_to_left:
            columns.reverse()
        return self._side_by_side(columns)

    def _cut(self, blocks: Sequence[Block], axis: int) -> list[list[Block]]:
        """Cuts the blocks apart at each gap that runs all the way through them."""
        groups: list[list[Block]] = []
        end = 0
        for block in sorted(blocks, key=lambda block: block.box[axis]):
            if not groups or block.box[axis] > end - _MAX_OVERLAP * self._em:
                groups.append([])
            groups[-1].append(block)
            end = max(end, block.box[axis + 2])
        return groups

    def _bands(self, blocks: Sequence[Block]) -> list[list[Block]]:
        """Cuts the blocks from top to bottom, but not through columns whose gaps happen to be level."""
        bands: list[list[Block]] = []
        strips = self._cut(blocks, _DOWN)
        for strip, following in itertools.pairwise([*strips, []]):
            # Headings go where the text under them goes.
            are_headings = all(block.category == SECTION_HEADER for block in strip)
            is_parted = bands and are_headings and not self._goes_on(bands[-1], [*strip, *following])
            if bands and not is_parted and self._goes_on(bands[-1], strip):
                bands[-1] += strip
            else:
                bands.append(strip)
        return bands

    def _goes_on(self, band: Sequence[Block], strip: Sequence[Block]) -> bool:
        """Tells whether a strip continues the columns above it, or has columns that begin above it."""
        column_counts = [len(self._cut(part, _ACROSS)) for part in (band, strip)]
        columns = self._cut([*band, *strip], _ACROSS)
        if len(columns) < 2 or max(column_counts) < 2:
            return False
        gap = min(block.box[1] for block in strip) - max(block.box[3] for block in band)
        if gap < _MIN_SECTION_GAP * self._em:
            return True
        return _is_drawn_in_turn(self._in_reading_direction(columns))

    def _in_reading_direction(self, columns: list[list[Block]]) -> list[list[Block]]:
        return columns[::-1] if self._is_right_to_left else columns

    def _side_by_side(self, columns: list[list[Block]]) -> list[Block]:
        """Orders the blocks of neighbouring columns, or raises `NotPlain` if their order is uncertain."""
        texts = [_text_lines(column) for column in columns]
        texts = [lines for lines in texts if lines]
        if len(texts) < 2:
            return self._column_by_column(columns)

        strips = self._cut([block for column in columns for block in column], _DOWN)
        is_drawn_by_strips = len(strips) > 1 and _is_drawn_in_turn(strips)
        if _has_heading_in_sentence(columns):
            raise NotPlain(_MISORDERED)
        has_no_other_order = not is_drawn_by_strips and _reads_on(columns)
        if all(map(_is_prose, texts)) and (_is_drawn_in_turn(columns) or has_no_other_order):
            return self._column_by_column(columns)

        # A few short texts side by side, as in a letterhead, read well in any order.
        is_small = len(texts) <= _MAX_SHORT_COLUMNS and max(map(len, texts)) <= _MAX_SHORT_LINES
        if not is_small or any(map(_has_values, texts)):
            raise NotPlain(_MISORDERED)
        if is_drawn_by_strips and not _is_drawn_in_turn(columns):
            return [block for strip in strips for block in self.ordered(strip)]
        return self._column_by_column(columns)

    def _column_by_column(self, columns: Sequence[Sequence[Block]]) -> list[Block]:
        return [block for column in columns for block in self.ordered(column)]


def _text_lines(blocks: Sequence[Block]) -> list[Line]:
    """Gives the lines of the blocks that have a fixed place in the text's order."""
    return [line for block in blocks if block.category not in _FLOATS for line in block.lines]


def _is_prose(lines: Sequence[Line]) -> bool:
    """Tells whether at least half of the lines are as wide as a column of running text."""
    long_lines = [line for line in lines if line.width >= _MIN_COLUMN_WIDTH * line.size]
    return 2 * len(long_lines) >= len(lines)


def _has_values(lines: Sequence[Line]) -> bool:
    """Tells whether some lines look like a table's column, which must not be parted from its labels."""
    return len(lines) > 1 and 2 * sum(line.is_number for line in lines) >= len(lines)


def _is_drawn_in_turn(groups: Sequence[Sequence[Block]]) -> bool:
    """Tells whether the PDF draws nearly all the text of each group before any of the next."""
    orders = []
    for group in groups:
        own = sorted(line.order for line in _text_lines(group))
        stray_count = int(_MAX_STRAY_SHARE * len(own))
        orders.append(own[stray_count : len(own) - stray_count])
    return all(max(earlier) < min(later) for earlier, later in itertools.pairwise(filter(None, orders)))


def _has_heading_in_sentence(columns: Sequence[Sequence[Block]]) -> bool:
    """Tells whether a column has a heading above the rest of a sentence, where none belongs."""
    for column in columns[1:]:
        texts = [block for block in column if _text_lines([block])]
        if not texts:
            continue
        first = min(texts, key=lambda block: block.box[1])
        headings = [block for block in column if block.category == SECTION_HEADER]
        is_under_heading = any(heading.box[1] < first.box[1] for heading in headings)
        # A formula or code may well begin with a small letter.
        begins_in_sentence = first.category == TEXT and first.lines[0].text[0].islower()
        if is_under_heading and begins_in_sentence:
            return True
    return False


def _reads_on(columns: Sequence[Sequence[Block]]) -> bool:
    """Tells whether no column begins in mid-sentence after one that ends its sentence."""
    texts = [_text_lines(column) for column in columns]
    for earlier, later in itertools.pairwise(filter(None, texts)):
        last = max(earlier, key=lambda line: line.middle)
        first = min(later, key=lambda line: line.middle)
        if ends_sentence(last) and first.text[0].islower():
            return False
    return True
