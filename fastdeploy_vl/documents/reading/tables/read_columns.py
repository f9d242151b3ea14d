"""Takes the model's columns where it has read the same rows, and its columns suit the print.

Gaps alone cannot always tell whose a value is, as when a header is centred and its numbers are flush right.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from fastdeploy_vl.core.tables import Rows, with_slots
from fastdeploy_vl.documents.reading.letters import cell_stretches, letters_of, shown_text
from fastdeploy_vl.documents.reading.lines import Line, box_of
from fastdeploy_vl.documents.reading.tables.rules import Rules
from fastdeploy_vl.documents.reading.tables.spans import PlacedCell


def read_columns(
    cells: Sequence[PlacedCell], read: Rows, rules: Rules
) -> tuple[dict[PlacedCell, range], list[float]] | None:
    """Gives each cell's columns and the cuts between them, or None if the model's do not suit the print."""
    in_order = sorted(cells, key=lambda cell: (cell.rows.start, box_of(cell.lines)[0]))
    filled = [(cell, rows, columns) for cell, rows, columns in with_slots(read) if cell.text.strip()]
    printed = [(letters_of(cell.text), cell.rows) for cell in in_order]
    if printed != [(letters_of(shown_text(cell_stretches(cell.text))), rows) for cell, rows, _ in filled]:
        return None

    columns = {cell: slots for cell, (_, _, slots) in zip(in_order, filled, strict=True)}
    lines_by_column: dict[int, list[Line]] = defaultdict(list)
    for cell, slots in columns.items():
        if len(slots) == 1:
            lines_by_column[slots.start] += cell.lines
    if len(lines_by_column) != max(slots.stop for slots in columns.values()):
        return None

    boxes = [box_of(lines_by_column[column]) for column in sorted(lines_by_column)]
    overlap = any(left[2] > right[0] for left, right in itertools.pairwise(boxes))
    is_ruled_through = any(box[0] < rule[0] and rule[2] < box[2] for box in boxes for rule in rules.upright)
    if overlap or is_ruled_through:
        return None
    return columns, [_cut_between(left[2], right[0], rules) for left, right in itertools.pairwise(boxes)]


def _cut_between(start: int, end: int, rules: Rules) -> float:
    ruled = [(rule[0] + rule[2]) / 2 for rule in rules.upright if start <= rule[0] and rule[2] <= end]
    return ruled[0] if ruled else (start + end) / 2
