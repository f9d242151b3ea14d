"""Judges whether a table's grid follows from its rules and alignments alone."""

import re
from collections import defaultdict
from collections.abc import Sequence

from fastdeploy_vl.core.elements import Box
from fastdeploy_vl.core.tables import Cell
from fastdeploy_vl.documents.reading.lines import Line, body_size_of, box_of
from fastdeploy_vl.documents.reading.tables.extent import MAX_LABEL_SIZE
from fastdeploy_vl.documents.reading.tables.grid import Grid, grid_of
from fastdeploy_vl.documents.reading.tables.hints import Hints
from fastdeploy_vl.documents.reading.tables.rules import Rules
from fastdeploy_vl.documents.reading.tables.spans import PlacedCell
from fastdeploy_vl.documents.structure.margin_text import is_sentence

_RULE_TOLERANCE = 4  # A cut lies on a rule if it is within this many pixels of it.
_MAX_HEADER_ROWS = 2  # Only this many rows at the top may have cells over several unruled columns.
_YEAR = re.compile(r"(?:19|20)\d\d")
_MIN_COLUMN_FILL = 0.4  # An unruled column has a cell in this share of the rows.


def doubt_about_table(lines: Sequence[Line], page_rules: Sequence[Box], cells: Sequence[str]) -> str:
    """Says what the model must settle, or gives an empty string if the table adds up."""
    grid = grid_of(lines, page_rules, Hints([[Cell(text) for text in cells]]))
    if not (grid.column_cuts and grid.row_cuts):
        return "some lines may be a table"
    rules = Rules(page_rules)
    if any(_is_intruder(row, lines, rules) for row in _cells_by_row(grid).values()):
        return "a table has text between its rows"
    if not _has_plain_columns(grid, rules):
        return "a table's columns are not plain"
    if not _has_plain_rows(grid, rules):
        return "a table's rows are not plain"
    return ""


def _is_intruder(row: Sequence[PlacedCell], table: Sequence[Line], rules: Rules) -> bool:
    """Tells whether a row's only cell may be a heading or a sentence between two tables."""
    line = row[0].lines[0]
    if len(row) > 1 or rules.upright_at(line.middle):
        return False
    is_large = line.size > MAX_LABEL_SIZE * body_size_of(table)
    return is_large or (is_sentence(row[0].text) and len(row[0].columns) > 1)


def _has_plain_columns(grid: Grid, rules: Rules) -> bool:
    """Tells whether each two columns have a rule between them, or else a gutter that no cell crosses."""
    places = [(left + right) / 2 for left, _, right, _ in rules.upright]
    unruled = {index for index, cut in enumerate(grid.column_cuts) if not _is_near(cut, places)}
    rows = _cells_by_row(grid)
    full_rows = [row for row in rows.values() if len(row) > 1]
    # Only a header with another row of headers under it may stand over several columns.
    first_body_row = next((place for place, row in enumerate(full_rows) if place and _has_value(row)), 1)
    header_count = min(first_body_row - 1 + _has_years(full_rows, first_body_row), _MAX_HEADER_ROWS)
    body = [cell for row in full_rows[header_count:] for cell in row]
    body += [cell for row in full_rows[:header_count] for cell in row if len(cell.rows) > 1]
    for index in unruled:
        if any(index in cell.columns and index + 1 in cell.columns for cell in body):
            return False
        for column in (index, index + 1):
            count = sum(cell.columns == range(column, column + 1) for row in full_rows for cell in row)
            if count < max(_MIN_COLUMN_FILL * len(full_rows), 2):
                return False
    # A header over a single one of its columns leaves a gap that only the model can fill.
    return not (unruled and header_count and _has_gap_in_first_row(full_rows[0], full_rows[1]))


def _has_gap_in_first_row(first: Sequence[PlacedCell], second: Sequence[PlacedCell]) -> bool:
    headed = {column for cell in first for column in cell.columns}
    return any(cell.columns.start not in headed for cell in second if cell.columns.start)


def _has_plain_rows(grid: Grid, rules: Rules) -> bool:
    """Tells whether each two rows have a rule between them, or else each has values of its own."""
    left, _, right, _ = box_of(line for cell in grid.cells for line in cell.lines)
    places = [(rule[1] + rule[3]) / 2 for rule in rules.level if rule[0] < right and rule[2] > left]
    rows = _cells_by_row(grid)
    for index, cut in enumerate(grid.row_cuts):
        if _is_near(cut, places):
            continue
        if not _are_two_rows(rows[index], rows[index + 1]):
            return False
        # Without a rule, a cell over two rows may well be two cells.
        if any(index + 1 in cell.rows and cell.columns.start for cell in rows[index]):
            return False
    return True


def _are_two_rows(upper: Sequence[PlacedCell], lower: Sequence[PlacedCell]) -> bool:
    """Tells whether neither is a part of the other, as the second line of a header or of an address is."""
    if _has_value(upper) and _has_value(lower):
        return True
    if not all(row and (_has_value(row) or row[0].columns.start == 0) for row in (upper, lower)):
        return False
    last_drawn = max(line.order for cell in upper for line in cell.lines)
    return all(line.order > last_drawn for cell in lower for line in cell.lines)


def _has_value(row: Sequence[PlacedCell]) -> bool:
    return any(line.is_number for cell in row[1:] for line in cell.lines)


def _has_years(rows: Sequence[Sequence[PlacedCell]], place: int) -> bool:
    """Tells whether the values of a row are years, which head their columns."""
    return place < len(rows) and all(_YEAR.fullmatch(cell.text) for cell in rows[place][1:])


def _cells_by_row(grid: Grid) -> dict[int, list[PlacedCell]]:
    rows = defaultdict(list)
    for cell in sorted(grid.cells, key=lambda cell: (cell.rows.start, cell.columns.start)):
        rows[cell.rows.start].append(cell)
    return rows


def _is_near(cut: float, places: Sequence[float]) -> bool:
    return any(abs(cut - place) <= _RULE_TOLERANCE for place in places)
