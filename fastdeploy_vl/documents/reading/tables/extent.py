"""Finds all lines of a table that the model has read in part, since it drops rows and columns."""

import statistics
from collections.abc import Sequence

from fastdeploy_vl.core.elements import Box, area, around, expand, intersection, size_of
from fastdeploy_vl.documents.reading.lines import (
    Line,
    are_level,
    body_size_of,
    box_of,
    letter_count,
    lies_in,
    looks_like_math,
    shared_width,
    text_rows,
)
from fastdeploy_vl.documents.reading.markers import is_marker
from fastdeploy_vl.documents.reading.tables.rules import Rules
from fastdeploy_vl.documents.reading.tables.unruled import MAX_CELL_WIDTH

MAX_LABEL_SIZE = 1.12  # The label of a table's section has at most this many times the size of its type.

_MAX_ADJOINING_PITCH = 1.8  # A row outside the rules has its middle within this many ems of the last.
_MAX_ROW_GAP = 3  # A further row lies within this many ems of the table.
_MAX_INNER_GAP = 6  # A line further than this many ems from the others may be no part of it,
_MIN_PART_SHARE = 0.15  # if it also has less than this share of the letters.
_SIDE_SLACK = 2  # Its cells may stand out by this many ems.
_MAX_ROW_PITCH = 1.9  # The middle of the row above lies within this many ems of a table's top.
_MAX_HEAD_HEIGHT = 6  # A header that the model missed is at most this many ems high.
_MIN_RULE_SHARE = 0.8  # A rule that runs along this share of a table's width is one of its own.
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
    """Gives the table's lines: those that were `found`, and the `free` ones among and next to them.

    The `found` lines are already known to be the table's, and the `free` ones belong to no element. The `box`
    is the table's, if it can be trusted.
    """
    boxes = [line.box for line in found]
    if box:
        boxes.append(box)
    if not boxes:
        return []
    bounds = around(boxes)
    lines = [*found, *(line for line in free if lies_in(line.box, bounds))]
    if not lines:
        return []

    for find_more in (_rows_below, _rows_above, _columns_beside):
        taken = set(lines)
        lines += find_more(lines, [line for line in free if line not in taken])
    return lines


def adjoining_rows(frame: Box, others: Sequence[Line]) -> list[Line]:
    """Gives the rows of several cells right above and below a grid of rules, such as headers and sums."""
    left, top, right, bottom = frame
    rows = text_rows(line for line in others if left <= (line.box[0] + line.box[2]) / 2 <= right)
    above = [row for row in reversed(rows) if row[0].middle < top]
    below = [row for row in rows if row[0].middle > bottom]

    taken: list[Line] = []
    for outwards, edge in ((above, top), (below, bottom)):
        for row in outwards:
            is_near = abs(row[0].middle - edge) <= _MAX_ADJOINING_PITCH * row[0].size
            is_note = len(row) == 2 and not row[1].is_number and outwards is below
            if len(row) < 2 or is_note or not is_near or is_marker(row[0]):
                break
            taken += row
            edge = round(row[0].middle)
    return taken


def enclosed_lines(lines: Sequence[Line], others: Sequence[Line], rules: Rules) -> list[Line]:
    """Gives the other lines that stand among a table's own, or between those and its top rule."""
    left, top, right, bottom = box_of(lines)
    size = statistics.median(line.size for line in lines)
    among = [line for line in others if lies_in(line.box, (left, top, right, bottom))]

    wide = [
        rule for rule in rules.level if shared_width(rule, box_of(lines)) > _MIN_RULE_SHARE * (right - left)
    ]
    # A wide rule above is the table's top rule if it ends where one within the table does,
    # and only headers stand under it.
    own = [rule for rule in wide if top - size < rule[1] < bottom + size]
    above = [rule for rule in wide if top - _MAX_HEAD_HEIGHT * size < rule[1] < top - size]
    for rule in sorted(above, key=lambda rule: rule[1]):
        head = [line for line in others if lies_in(line.box, (rule[0], rule[1], rule[2], top))]
        aligns_with_own_rule = any(abs(rule[0] - other[0]) + abs(rule[2] - other[2]) < size for other in own)
        if aligns_with_own_rule and all(_is_header_row(row, left, right) for row in text_rows(head)):
            return among + head
    head_box = (left, round(top - _MAX_ROW_PITCH * size), right, top)
    if any(area(intersection(expand(rule, 1), head_box)) for rule in rules.level):
        return among

    # Without a top rule, a header goes on in the row just above, if that is set like it.
    first_row = text_rows(lines)[0]
    row = [line for line in others if lies_in(line.box, head_box)]
    is_set_alike = all(
        round(line.size) == round(first_row[-1].size) and line.is_bold == first_row[-1].is_bold
        for line in row
    )
    if len(row) == 1 and is_set_alike and _is_header_row(row, left, right):
        return among + row
    return among


def _is_header_row(row: Sequence[Line], left: int, right: int) -> bool:
    """Tells a row of headers from a caption, which is one line at the left or one long line."""
    first = row[0]
    return len(row) > 1 or (first.box[0] > left + _SIDE_SLACK * first.size and 2 * first.width < right - left)


def _rows_below(lines: Sequence[Line], free: Sequence[Line]) -> list[Line]:
    edge = max(line.middle for line in lines)
    rows = text_rows(line for line in _in_same_width(lines, free) if line.middle > edge)
    return _further_rows(rows, edge, body_size_of(lines))


def _rows_above(lines: Sequence[Line], free: Sequence[Line]) -> list[Line]:
    edge = min(line.middle for line in lines)
    rows = text_rows(line for line in _in_same_width(lines, free) if line.middle < edge)
    return _further_rows(rows[::-1], edge, body_size_of(lines))


def _in_same_width(lines: Sequence[Line], free: Sequence[Line]) -> list[Line]:
    size = statistics.median(line.size for line in lines)
    left, _, right, _ = expand(box_of(lines), _SIDE_SLACK * size)
    return [line for line in free if left <= (line.box[0] + line.box[2]) / 2 <= right]


def _further_rows(rows: Sequence[Sequence[Line]], edge: float, type_size: float) -> list[Line]:
    """Takes rows from the table's edge outwards, as far as the last one with several cells."""
    taken: list[Line] = []
    lone: list[Line] = []  # These lines are taken only if a row of several cells follows them.
    for row in rows:
        if abs(row[0].middle - edge) > _MAX_ROW_GAP * row[0].size or len(lone) > _MAX_LONE_ROWS:
            break
        is_heading = len(row) == 1 and row[0].size > MAX_LABEL_SIZE * type_size
        follows_prose = any(line.width > MAX_CELL_WIDTH * line.size for line in lone)
        is_formula = follows_prose and looks_like_math(row) and not any(line.is_number for line in row)
        if is_heading or is_formula:
            break
        edge = row[0].middle
        lone += row
        # A mark of at most one letter, with text beside it, is a note on the table.
        is_note = len(row) == 2 and len(row[0].letters) <= 1 and not row[1].is_number
        if len(row) > 1 and not is_note and min(line.width / line.size for line in row) < MAX_CELL_WIDTH:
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
        if statistics.median(line.width / line.size for line in beside) < MAX_CELL_WIDTH:
            taken += beside
    return taken
