"""Writes a table's element from its printed lines."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fastdeploy_vl.core.elements import Box, Element
from fastdeploy_vl.core.tables import Cell, Rows, as_html
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.documents.reading.letters import UNKNOWN_CHARACTER, cell_stretches, rows_of
from fastdeploy_vl.documents.reading.lines import Line, box_of, is_mostly_right_to_left, words_in
from fastdeploy_vl.documents.reading.merging.inline import cell_text_of
from fastdeploy_vl.documents.reading.merging.spans import Span
from fastdeploy_vl.documents.reading.merging.spelling import spelled
from fastdeploy_vl.documents.reading.merging.typeset import typeset_of
from fastdeploy_vl.documents.reading.tables.grid import Grid, grid_of
from fastdeploy_vl.documents.reading.tables.hints import Hints
from fastdeploy_vl.documents.reading.tables.spans import PlacedCell
from fastdeploy_vl.documents.sources.printed import Printed, Word

Slot = tuple[int, int]  # This is a row and a column.


def written_table(
    read: Element, lines: Sequence[Line], printed: Printed, marks: Sequence[Box]
) -> Element | None:
    """Returns None if the lines make no table. `marks` are the boxes of its ink that is no sound word."""
    hints = Hints(rows_of(read))
    grid = grid_of(lines, printed.rules, hints)
    if not grid.cells or not (grid.column_cuts or grid.row_cuts):
        return None

    spans = {cell: _spans_of(cell, hints) for cell in grid.cells}
    marked = _marked_slots(grid, marks, hints.rows)
    rows = _rows_of(grid, spans, hints, marked)
    _mark_header(rows)
    if is_mostly_right_to_left(lines):
        rows = [row[::-1] for row in rows]

    all_spans = [span for own in spans.values() for span in own]
    column_edges = tuple(round(cut) for cut in grid.column_cuts)
    typeset = replace(typeset_of(all_spans, printed), column_edges=column_edges)
    return replace(
        read, text=as_html(rows), box=box_of(lines), doubt=_doubt_about(spans, marked), typeset=typeset
    )


def _doubt_about(spans: Mapping[PlacedCell, Sequence[Span]], marked: Mapping[Slot, str]) -> str:
    for cell, own in spans.items():
        is_sound = all(word.sound for word in words_in(cell.lines))
        if is_sound and any(slot in marked for slot in cell.slots):
            return f"the cell {brief(cell.text)} also has a drawn mark or picture, which is not in its text"
        if any(span.is_doubted for span in own):
            return f"the math in the cell {brief(cell.text)} differs from the printed characters"
    return ""


def _mark_header(rows: Rows) -> None:
    """Takes the first two rows for the header if a cell of the first stands over several of the second."""
    has_group = any(cell.columns > 1 for cell in rows[0]) and len(rows[0]) > 1
    if has_group and len(rows) > 2 and not _groups_only_labels(rows[0]):
        for cell in [*rows[0], *rows[1]]:
            cell.header = True


def _groups_only_labels(header: Sequence[Cell]) -> bool:
    """Tells whether just the first header spans columns, and so stands over labels and not over headers."""
    return all(cell.columns == cell.rows == 1 for cell in header[1:])


def _marked_slots(grid: Grid, marks: Sequence[Box], read: Rows) -> dict[Slot, str]:
    """Gives the text of each slot with a mark such as a drawn tick. Only the model can tell what it is."""
    has_same_shape = len(read) == len(grid.row_cuts) + 1
    texts = {}
    for left, top, right, bottom in marks:
        row = bisect.bisect(grid.row_cuts, (top + bottom) / 2)
        column = bisect.bisect(grid.column_cuts, (left + right) / 2)
        is_known = has_same_shape and len(read[row]) == len(grid.column_cuts) + 1
        texts[row, column] = (read[row][column].text if is_known else "") or UNKNOWN_CHARACTER
    return texts


def _spans_of(cell: PlacedCell, hints: Hints) -> list[Span]:
    read = hints.cell_with(cell.text)
    if read is None and not all(word.sound for line in cell.lines for word in line.words):
        read = hints.cell_like(cell.text)
    stretches = cell_stretches(read.text) if read else []
    spans = spelled(cell.lines, stretches, _no_ink)
    # A cell's lines break only for lack of room.
    return [replace(span, space=span.space.replace("\n", " ")) for span in spans]


def _no_ink(before: Word | None, after: Word | None, letters: int) -> bool:
    return False


def _rows_of(
    grid: Grid, spans: Mapping[PlacedCell, Sequence[Span]], hints: Hints, marked: Mapping[Slot, str]
) -> Rows:
    holders = {slot: cell for cell in grid.cells for slot in cell.slots}
    rows: Rows = []
    for row in range(len(grid.row_cuts) + 1):
        cells = []
        for column in range(len(grid.column_cuts) + 1):
            holder = holders.get((row, column))
            if holder is None:
                cells.append(Cell(marked.get((row, column), "")))
            elif holder.slots[0] == (row, column):
                read = hints.cell_with(holder.text)
                is_header = read is not None and read.header
                cells.append(
                    Cell(cell_text_of(spans[holder]), len(holder.rows), len(holder.columns), is_header)
                )
        rows.append(cells)
    return rows
