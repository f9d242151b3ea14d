"""Checks that a table's texts are printed in the rows and columns that the table gives them."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fastdeploy_vl.core.elements import Box, Element
from fastdeploy_vl.core.tables import with_slots
from fastdeploy_vl.documents.reading.letters import cell_stretches, letters_of, rows_of, shown_text
from fastdeploy_vl.documents.reading.lines import Line, lies_in


class _Located(NamedTuple):
    """A cell whose text is printed only once in its table."""

    text: str
    rows: range
    columns: range
    box: Box


def misplaced_cell(table: Element, lines: Sequence[Line]) -> str | None:
    """Gives the text of a cell that is not printed beside or below its neighbour, if there is one."""
    printed = defaultdict(list)
    for line in lines:
        if table.box and lies_in(line.box, table.box):
            printed[line.letters].append(line.box)
    cells = defaultdict(list)
    for cell, rows, columns in with_slots(rows_of(table)):
        cells[letters_of(shown_text(cell_stretches(cell.text)))].append((cell, rows, columns))

    # A cell can be located only if exactly one cell and one printed line have its letters.
    located = []
    for letters, occurrences in cells.items():
        if letters and len(occurrences) == 1 and len(printed[letters]) == 1:
            [(cell, rows, columns)] = occurrences
            located.append(_Located(cell.text, rows, columns, printed[letters][0]))
    return _out_of_line(located, axis=0) or _out_of_line(located, axis=1)


def _out_of_line(cells: Sequence[_Located], axis: int) -> str | None:
    """Finds a cell that is printed among those of another column (axis 0) or row (axis 1)."""
    # A slot is the index of a column or row. Cells that span several are left out.
    by_slot = defaultdict(list)
    for cell in cells:
        slots = cell.rows if axis else cell.columns
        if len(slots) == 1:
            by_slot[slots.start].append(cell)
    groups = [by_slot[slot] for slot in sorted(by_slot)]

    def middle(cell: _Located) -> float:
        return (cell.box[axis] + cell.box[axis + 2]) / 2

    # The columns of a table in a right-to-left script run backwards.
    if axis == 0 and groups and middle(groups[0][0]) > middle(groups[-1][0]):
        groups.reverse()
    for earlier, later in itertools.pairwise(groups):
        last = max(earlier, key=middle)
        first = min(later, key=middle)
        if middle(last) >= middle(first):
            return first.text
    return None
