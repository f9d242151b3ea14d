"""Finds the lines that stand apart at a page's edges. The whole document decides if they are left out."""

import itertools
import re
from collections.abc import Sequence

from fastdeploy_vl.core.elements import FOOTER, HEADER
from fastdeploy_vl.documents.reading.captions import is_caption
from fastdeploy_vl.documents.reading.draft import Sheet
from fastdeploy_vl.documents.reading.flow import ends_sentence, has_bullet, stands_before
from fastdeploy_vl.documents.reading.layout.block import Block
from fastdeploy_vl.documents.reading.layout.code import is_typed
from fastdeploy_vl.documents.reading.lines import Line, are_level, box_of, shared_width, text_rows
from fastdeploy_vl.documents.reading.markers import is_marker
from fastdeploy_vl.documents.sources.printed import Shift
from fastdeploy_vl.documents.structure.margin_text import is_page_number, is_stamp
from fastdeploy_vl.documents.structure.numbering import read_numbering

# These are shares of the page's side.
_NARROW_MARGIN = 0.07  # No text of the body lies this close to the edge.
_MARGIN = 0.1  # Headers and footers lie this close to the edge.
_WIDE_MARGIN = 0.2  # A book may have them this far in, but then one row has the page's number or small type.

_SIDE_MARGIN = 0.14  # Stamps and marks lie this close to a side.
_SIDE_MARK = re.compile(r"\(?[A-H]\)?")  # Law reports and parliaments letter the parts of a page.

# The body is at least this many ems away.
_MIN_GAP = 1.2
_MIN_GAP_OF_SMALL_TYPE = 0.7
_MIN_GAP_AT_EDGE = 0.3
_MAX_ROW_PITCH = 4  # A table's rows are at most this many ems apart.

_MAX_ROWS = 4
_MAX_PARTS = 3  # A row has a left, a middle and a right part at most. One with more is a table's.
_MAX_SIZE = 1.15  # Their type has at most this many times the body's size.
_MAX_OUTER_SIZE = 1.6  # In the narrow margin it may have this many.
_MAX_SMALL_SIZE = 0.95


def margin_blocks(free: Sequence[Line], sheet: Sheet, tables: Sequence[Block]) -> list[Block]:
    """Gives a block for each line of the header and the footer, and for each stamp or mark along a side."""
    at_side = _side_lines(free, sheet)
    upright = [line for line in free if not line.is_turned and line not in at_side]
    rows = text_rows(upright)
    header = _outer_rows(rows, sheet, tables, at_top=True)
    footer = _outer_rows(rows[len(header) :][::-1], sheet, tables, at_top=False)[::-1]
    footer = footer or [_number_in_gutter(upright, sheet)]

    blocks = [Block.of(HEADER, [line]) for row in [*header, at_side] for line in row]
    return blocks + [Block.of(FOOTER, [line]) for row in footer for line in row]


def _side_lines(free: Sequence[Line], sheet: Sheet) -> list[Line]:
    """Gives the turned lines at the page's sides, and the marks there that are drawn apart from the text."""
    _, _, width, _ = sheet.page.box
    by_order = {line.order: line for line in sheet.lines}

    def is_lone_mark(line: Line) -> bool:
        neighbours = [by_order.get(line.order - 1), by_order.get(line.order + 1)]
        is_in_row = any(
            other and are_level(line, other) and not _SIDE_MARK.fullmatch(other.text) for other in neighbours
        )
        return bool(_SIDE_MARK.fullmatch(line.text)) and not is_in_row

    at_side = [
        line
        for line in free
        if line.box[2] < _SIDE_MARGIN * width or line.box[0] > (1 - _SIDE_MARGIN) * width
    ]
    return [line for line in at_side if line.is_turned or is_lone_mark(line)]


def _number_in_gutter(lines: Sequence[Line], sheet: Sheet) -> list[Line]:
    """Gives the page's number if it stands between two columns, which may reach as far down as it does."""
    if not lines:
        return []
    lowest = max(lines, key=lambda line: line.baseline)
    left, _, right, _ = box_of(lines)
    _, _, _, height = sheet.page.box
    is_centred = lowest.box[0] - lowest.size < (left + right) / 2 < lowest.box[2] + lowest.size
    is_at_foot = lowest.box[1] > (1 - _WIDE_MARGIN) * height
    is_between_columns = sheet.flow.line_above(lowest) is None
    return (
        [lowest] if is_page_number(lowest.text) and is_centred and is_at_foot and is_between_columns else []
    )


def _outer_rows(
    rows: Sequence[list[Line]], sheet: Sheet, tables: Sequence[Block], *, at_top: bool
) -> list[list[Line]]:
    """Takes rows from the page's edge inwards, as far as the last one that stands apart from the next."""
    _, _, _, height = sheet.page.box

    def depths(row: Sequence[Line]) -> tuple[int, int]:
        """Gives how far a row's outer and inner edges are from the page's edge."""
        _, top, _, bottom = box_of(row)
        return (top, bottom) if at_top else (height - bottom, height - top)

    count = 0
    for index, row in enumerate(rows[:_MAX_ROWS]):
        inner = rows[index + 1] if index + 1 < len(rows) else []
        _, depth = depths(row)
        if not _may_be_margin(row, depth / height, sheet, is_outermost=index == 0):
            break
        if _is_table_row(row, inner) or any(_heads_a_table(line, tables) for line in row):
            break
        has_page_number = any(is_page_number(line.text) for line in row)
        if not has_page_number and inner and all(map(is_typed, [*row, *inner])):
            break  # A listing of code runs on to here.
        if not has_page_number and any(_is_in_paragraph(line, sheet, at_top=at_top) for line in row):
            continue
        gap = (depths(inner)[0] if inner else height) - depth
        if gap >= _min_gap(row, depth / height, sheet.body_size) * sheet.body_size:
            count = index + 1
    return list(rows[:count])


def _may_be_margin(row: Sequence[Line], depth: float, sheet: Sheet, *, is_outermost: bool) -> bool:
    """`depth` is the share of the page's height between its edge and the row's inner edge."""
    if len(row) > _MAX_PARTS or depth > _WIDE_MARGIN:
        return False
    # A chapter's number before its title is no page number.
    is_heading = (
        depth > _NARROW_MARGIN and len(row) > 1 and is_marker(row[0]) and stands_before(row[0], row[1])
    )
    if any(is_page_number(line.text) for line in row) and not is_heading:
        return is_outermost or depth <= _MARGIN

    # A slide has its title where a page has its header.
    width, height = sheet.page.image.size
    is_beyond_text = depth <= _NARROW_MARGIN and width < height
    max_size = (_MAX_OUTER_SIZE if is_beyond_text else _MAX_SIZE) * sheet.body_size
    for line in row:
        is_note = line.words[0].shift is Shift.RAISED and not is_stamp(line.text)
        if line.size > max_size or is_note or is_caption(line) or has_bullet(line):
            return False
    if is_beyond_text:
        return True
    if is_heading or (row[0].is_bold and read_numbering(row[0].text)):
        return False
    if depth <= _MARGIN:
        return True
    is_sentence = any(ends_sentence(line) and not is_stamp(line.text) for line in row)
    return is_outermost and _is_small(row, sheet.body_size) and not is_sentence


def _is_table_row(row: Sequence[Line], inner: Sequence[Line]) -> bool:
    """Tells whether a number in a row has another one right above or below it, and so is a value."""
    pairs = itertools.product(row, inner)
    return any(
        one.is_number
        and other.is_number
        and shared_width(one.box, other.box) > 0
        and abs(one.middle - other.middle) < _MAX_ROW_PITCH * one.size
        for one, other in pairs
    )


def _heads_a_table(line: Line, tables: Sequence[Block]) -> bool:
    return line.is_bold and any(
        shared_width(line.box, table.box) > 0 and 0 <= table.box[1] - line.baseline < _MIN_GAP * line.size
        for table in tables
    )


def _is_in_paragraph(line: Line, sheet: Sheet, *, at_top: bool) -> bool:
    """Tells whether a line is as close to its inner neighbour as a paragraph's lines are, in like type."""
    upper = line if at_top else sheet.flow.line_above(line)
    lower = sheet.flow.line_below(line) if at_top else line
    if upper is None or lower is None:
        return False
    is_running_text = sheet.flow.is_full(upper, lower) or upper.text[0].islower()
    return is_running_text and sheet.flow.follows(upper, lower)


def _min_gap(row: Sequence[Line], depth: float, body_size: float) -> float:
    """Gives how many ems must part a row from the body. The more it looks like the body, the more."""
    is_lone_number = len(row) == 1 and is_page_number(row[0].text)
    if is_lone_number or depth <= _NARROW_MARGIN:
        return _MIN_GAP_AT_EDGE
    return _MIN_GAP_OF_SMALL_TYPE if _is_small(row, body_size) else _MIN_GAP


def _is_small(row: Sequence[Line], body_size: float) -> bool:
    return all(line.size <= _MAX_SMALL_SIZE * body_size for line in row)
