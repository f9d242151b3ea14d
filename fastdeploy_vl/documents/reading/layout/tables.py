"""Finds tables by their rules, or by their rows of cells."""

import itertools
from collections.abc import Sequence

from fastdeploy_vl.core.elements import TABLE, Box, around
from fastdeploy_vl.documents.reading.captions import is_caption
from fastdeploy_vl.documents.reading.draft import Sheet
from fastdeploy_vl.documents.reading.flow import has_bullet
from fastdeploy_vl.documents.reading.layout.block import Block, lines_outside
from fastdeploy_vl.documents.reading.layout.figures import Graphics
from fastdeploy_vl.documents.reading.layout.ruled_cells import ruled_cells
from fastdeploy_vl.documents.reading.layout.table_check import doubt_about_table
from fastdeploy_vl.documents.reading.lines import Line, box_of, lies_in, text_rows
from fastdeploy_vl.documents.reading.markers import is_marker
from fastdeploy_vl.documents.reading.tables.extent import adjoining_rows, enclosed_lines, table_lines
from fastdeploy_vl.documents.reading.tables.frames import ruled_tables
from fastdeploy_vl.documents.reading.tables.rules import Rules
from fastdeploy_vl.documents.reading.tables.unruled import (
    Rows,
    are_columns_of_prose,
    has_short_cells,
    stacked_rows,
)

# A PDF draws a table row by row, so at most this many lines come between a cell and the next one.
# Between two columns of prose, a whole column's lines do.
_MAX_CELL_LINES = 8
_MAX_HEADER_LINES = 30  # A table's first or last rows are drawn within this many lines of the others.
_MAX_LOOSE_GAP = 0.9  # A line within this many ems of a table, and clear of its labels, belongs to it.

_MIN_PROSE_LINES = 4  # A paragraph with this many lines is no column of a table,
_MIN_PROSE_WIDTH = 12  # if it is this many ems wide,
_MIN_FULL_SHARE = 0.8  # and this share of its lines
_MIN_FULL_WIDTH = 0.75  # have this share of its width.


def ruled_table_blocks(free: Sequence[Line], sheet: Sheet, graphics: Graphics) -> list[Block]:
    """Gives the tables that have a grid of rules."""
    frames = ruled_tables(sheet.page.printed.rules, free)
    frames = [frame for frame in frames if not graphics.has_drawing_in(frame)]
    if not frames:
        return []
    unframed = [line for line in free if not any(lies_in(line.box, frame) for frame in frames)]
    cells = _possible_cells(unframed, sheet)

    blocks: list[Block] = []
    for frame in frames:
        inside = [line for line in lines_outside(blocks, free) if lies_in(line.box, frame)]
        if inside:
            lines = inside + adjoining_rows(frame, _drawn_near(inside, lines_outside(blocks, cells)))
            blocks.append(_table_block(lines, around([box_of(lines), frame]), sheet))
    return blocks


def aligned_table_blocks(free: Sequence[Line], sheet: Sheet) -> list[Block]:
    """Gives the tables that have at most some level rules, and whose columns only their alignment shows."""
    cells = _possible_cells(free, sheet)
    rules = Rules(sheet.page.printed.rules)
    blocks: list[Block] = []
    for rows in stacked_rows(cells, sheet.lines, _are_apart):
        found = lines_outside(blocks, list(itertools.chain.from_iterable(rows)))
        if not (found and _may_be_table(rows)) or _is_list(rows) or _is_form(rows, sheet):
            continue
        lines = table_lines(found, _drawn_near(found, lines_outside(blocks, cells)), None)
        lines += enclosed_lines(lines, _drawn_near(lines, lines_outside(blocks, free)), rules)
        lines += _loose_cells(lines, _drawn_near(lines, lines_outside(blocks, cells)))
        blocks.append(_table_block(lines, box_of(lines), sheet))
    return blocks


def _may_be_table(rows: Rows) -> bool:
    """Tells whether rows have short cells, or else are drawn one after the other, as a table's are."""
    if len(rows) < 2:
        return False
    are_drawn_in_turn = all(
        max(line.order for line in upper) < min(line.order for line in lower)
        for upper, lower in itertools.pairwise(rows)
    )
    return are_drawn_in_turn or has_short_cells(rows)


def _loose_cells(table: Sequence[Line], others: Sequence[Line]) -> list[Line]:
    """Gives the lines right above or below a table's later columns: headers, and the ends of cells."""
    taken: list[Line] = []
    _, top, right, bottom = box_of(table)
    second_column = min((row[1].box[0] for row in text_rows(table) if len(row) > 1), default=right)
    candidates = [
        line
        for line in others
        if line.box[0] >= second_column - line.size and line.box[2] <= right + line.size
    ]
    for line in sorted(candidates, key=lambda line: max(top - line.middle, line.middle - bottom)):
        if max(top - line.box[3], line.box[1] - bottom) <= _MAX_LOOSE_GAP * line.size:
            taken.append(line)
            top = min(top, line.box[1])
            bottom = max(bottom, line.box[3])
    return taken


def _table_block(lines: Sequence[Line], box: Box, sheet: Sheet) -> Block:
    rules = sheet.page.printed.rules
    cells = ruled_cells(lines, Rules(rules))
    return Block(TABLE, box, lines, doubt_about_table(lines, rules, cells), cells)


def _are_apart(left: Line, right: Line) -> bool:
    return abs(left.order - right.order) > _MAX_CELL_LINES or are_columns_of_prose(left, right)


def _drawn_near(table: Sequence[Line], lines: Sequence[Line]) -> list[Line]:
    """Gives the lines that are not in the table yet, and that the PDF draws among its own or next to them."""
    own = set(table)
    first = min(line.order for line in table) - _MAX_HEADER_LINES
    last = max(line.order for line in table) + _MAX_HEADER_LINES
    return [line for line in lines if line not in own and first <= line.order <= last]


def _possible_cells(lines: Sequence[Line], sheet: Sheet) -> list[Line]:
    """Leaves out the captions and the running text, which may stand right beside a table."""
    excluded: set[Line] = set()
    for paragraph in sheet.flow.column_paragraphs(lines):
        if _is_running_text(paragraph):
            excluded.update(paragraph)
    return [line for line in lines if line not in excluded and not is_caption(line)]


def _is_running_text(paragraph: Sequence[Line]) -> bool:
    width = max(line.width for line in paragraph)
    if len(paragraph) < _MIN_PROSE_LINES or width < _MIN_PROSE_WIDTH * paragraph[0].size:
        return False
    wrapped = paragraph[:-1]
    full = [line for line in wrapped if line.width >= _MIN_FULL_WIDTH * width]
    return len(full) >= _MIN_FULL_SHARE * len(wrapped)


def _is_list(rows: Rows) -> bool:
    """Tells whether the rows are a list's items with their numbers, or a form's choices."""
    if 2 * sum(any(map(has_bullet, row)) and not any(line.is_number for line in row) for row in rows) > len(
        rows
    ):
        return True
    return all(len(row) == 2 and is_marker(row[0]) and not row[1].is_number for row in rows)


def _is_form(rows: Rows, sheet: Sheet) -> bool:
    """Tells whether each row is one label that ends in a colon, and its value."""
    return all(len(row) == 2 and sheet.flow.label_or_choice_before(row[1]) is row[0] for row in rows)
