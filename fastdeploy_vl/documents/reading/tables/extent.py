"""Finds all lines of a table that the model has read in part, since it drops rows and columns."""

import statistics
from collections.abc import Sequence

from fastdeploy_vl.core.elements import Box, around, expand, size_of
from fastdeploy_vl.documents.reading.lines import Line, are_level, box_of, letter_count, lies_in, text_rows

_MAX_ROW_GAP = 3  # A further row lies within this many ems of the table.
_MAX_INNER_GAP = 6  # A line further than this many ems from the others may be no part of it,
_MIN_PART_SHARE = 0.15  # if it also has less than this share of the letters.
_SIDE_SLACK = 2  # Its cells may stand out by this many ems.
_MAX_CELL_WIDTH = 18  # A wider line beside the table, in ems, is prose.
_MAX_LONE_ROWS = 2  # This many rows of one cell, such as a section's label, may stand between full rows.


def stray_lines(found: Sequence[Line]) -> list[Line]:
    """Gives the lines that lie far above or below the bulk of a table. They only repeat some cell's text."""
    groups: list[list[Line]] = []
    for line in sorted(found, key=lambda line: line.middle):
        if not groups or line.middle - groups[-1][-1].middle > _MAX_INNER_GAP * line.size:
            groups.append([])
        groups[-1].append(line)
    min_letters = _MIN_PART_SHARE * letter_count(found)
    return [
        line for group in groups if letter_count(group) < min_letters and _is_one_row(group) for line in group
    ]


def _is_one_row(lines: Sequence[Line]) -> bool:
    return len(text_rows(lines)) == 1


def table_lines(found: Sequence[Line], free: Sequence[Line], box: Box | None) -> list[Line]:
    """Gives the table's lines: those that were `found`, and the `free` ones among and next to them."""
    boxes = [line.box for line in found]
    if box:
        boxes.append(box)
    if not boxes:
        return []
    lines = [*found, *(line for line in free if lies_in(line.box, around(boxes)))]
    if not lines:
        return []

    for find_more in (_rows_below, _rows_above, _columns_beside):
        taken = set(lines)
        lines += find_more(lines, [line for line in free if line not in taken])
    return lines


def _rows_below(lines: Sequence[Line], free: Sequence[Line]) -> list[Line]:
    edge = max(line.middle for line in lines)
    rows = text_rows(line for line in _in_same_width(lines, free) if line.middle > edge)
    return _further_rows(rows, edge)


def _rows_above(lines: Sequence[Line], free: Sequence[Line]) -> list[Line]:
    edge = min(line.middle for line in lines)
    rows = text_rows(line for line in _in_same_width(lines, free) if line.middle < edge)
    return _further_rows(rows[::-1], edge)


def _in_same_width(lines: Sequence[Line], free: Sequence[Line]) -> list[Line]:
    size = statistics.median(line.size for line in lines)
    left, _, right, _ = expand(box_of(lines), _SIDE_SLACK * size)
    return [line for line in free if left <= (line.box[0] + line.box[2]) / 2 <= right]


def _further_rows(rows: Sequence[Sequence[Line]], edge: float) -> list[Line]:
    """Takes rows from the table's edge outwards, as far as the last one with several cells."""
    taken: list[Line] = []
    lone: list[Line] = []
    for row in rows:
        if abs(row[0].middle - edge) > _MAX_ROW_GAP * row[0].size or len(lone) > _MAX_LONE_ROWS:
            break
        edge = row[0].middle
        lone += row
        is_note = len(row) == 2 and len(row[0].letters) <= 1 and not row[1].is_number
        if len(row) > 1 and not is_note and min(line.width / line.size for line in row) < _MAX_CELL_WIDTH:
            taken += lone
            lone = []
    return taken


def _columns_beside(lines: Sequence[Line], free: Sequence[Line]) -> list[Line]:
    """Takes the short lines on either side, if they are level with most of the table's rows."""
    left, top, right, bottom = box_of(lines)
    reach = size_of(box_of(lines))[0]
    rows = text_rows(lines)
    taken = []
    for side in ((left - reach, top, left, bottom), (right, top, right + reach, bottom)):
        beside = [line for line in free if lies_in(line.box, side)]
        level_rows = sum(any(are_level(row[0], line) for line in beside) for row in rows)
        if 2 * level_rows <= len(rows):
            continue
        if statistics.median(line.width / line.size for line in beside) < _MAX_CELL_WIDTH:
            taken += beside
    return taken
