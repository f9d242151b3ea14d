"""Finds row spans and column spans, by widening cells over the empty slots beside them.

A short text does not show its span by itself, so the rules, its position and the model's reading do.
"""

import bisect
import itertools
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fastdeploy_vl.core.tables import with_slots
from fastdeploy_vl.documents.reading.lines import Line, box_of
from fastdeploy_vl.documents.reading.tables.cuts import slots_of
from fastdeploy_vl.documents.reading.tables.hints import Hints
from fastdeploy_vl.documents.reading.tables.rules import Rules

_MAX_HEADER_ROWS = 3
_HALFWAY_TOLERANCE = 0.2  # This is a share of the distance between two rows.
_RULE_TOLERANCE = 4  # A cut lies on a rule if it is within this many pixels of it.


@dataclass(eq=False)
class PlacedCell:
    """A cell's printed lines, and the slots of the grid that it takes."""

    lines: list[Line]
    rows: range
    columns: range

    @property
    def slots(self) -> list[tuple[int, int]]:
        return list(itertools.product(self.rows, self.columns))

    @property
    def text(self) -> str:
        return " ".join(line.text for line in self.lines)


def widen_cells(
    cells: Sequence[PlacedCell],
    column_cuts: Sequence[float],
    row_cuts: Sequence[float],
    rules: Rules,
    hints: Hints,
) -> None:
    """Extends the `rows` and `columns` of each cell, in place, over the empty slots that it spans."""
    widening = _Widening(cells, column_cuts, row_cuts, rules)
    for cell in cells:
        widening.by_missing_rules(cell)
        widening.between_rules(cell)
    widening.between_rows(cells)

    # The model's spans mean nothing if it counts other columns, as when a currency sign has one of its own.
    read_width = max((columns.stop for _, _, columns in with_slots(hints.rows)), default=0)
    if read_width != len(column_cuts) + 1:
        return
    for cell in cells:
        read = hints.cell_with(cell.text)
        if read and read.columns > len(cell.columns):
            widening.to_width(cell, read.columns)


class _Widening:
    """The ways to widen a cell. It keeps track of the slots that are taken."""

    def __init__(
        self,
        cells: Sequence[PlacedCell],
        column_cuts: Sequence[float],
        row_cuts: Sequence[float],
        rules: Rules,
    ) -> None:
        self._column_cuts = column_cuts
        self._row_cuts = row_cuts
        self._rules = rules
        self._taken = {slot for cell in cells for slot in cell.slots}
        left, _, right, _ = box_of(line for cell in cells for line in cell.lines)
        self._column_edges = [left, *column_cuts, right]
        upright_places = sorted((box[0] + box[2]) / 2 for box in rules.upright)
        level_places = sorted((box[1] + box[3]) / 2 for box in rules.level)
        self._ruled_columns = _ruled(column_cuts, upright_places)
        self._ruled_rows = _ruled(row_cuts, level_places)

    def by_missing_rules(self, cell: PlacedCell) -> None:
        """Widens a cell across each cut that is ruled elsewhere, but not beside this cell."""
        left, top, right, bottom = box_of(cell.lines)
        upright_here = self._rules.upright_at((top + bottom) / 2)
        if not upright_here:
            return
        level_here = self._rules.level_along(left, right)

        for direction in (1, -1):
            while _lacks_rule(_cut_beside(cell.columns, direction), self._ruled_columns, upright_here):
                if not self._take(cell, cell.rows, _longer(cell.columns, direction)):
                    break
        for direction in (1, -1):
            while _lacks_rule(_cut_beside(cell.rows, direction), self._ruled_rows, level_here):
                if not self._take(cell, _longer(cell.rows, direction), cell.columns):
                    break

    def between_rules(self, cell: PlacedCell) -> None:
        """Widens a header that is centred between two upright rules over all the columns between them."""
        left, top, right, bottom = box_of(cell.lines)
        places = self._rules.upright_at((top + bottom) / 2)
        start = max((x for x in places if x < left), default=None)
        end = min((x for x in places if x > right), default=self._column_edges[-1])
        if start is None or cell.rows.start >= _MAX_HEADER_ROWS:
            return
        if abs(start + end - left - right) / 2 <= cell.lines[0].size:
            inside = (start + _RULE_TOLERANCE, end - _RULE_TOLERANCE)
            columns = slots_of(inside, self._column_cuts)
            if len(columns) > len(cell.columns):
                self._take(cell, cell.rows, columns)

    def between_rows(self, cells: Sequence[PlacedCell]) -> None:
        """Widens over two rows each cell that is set halfway between them."""
        middles = defaultdict(list)
        for cell in cells:
            if len(cell.rows) == len(cell.lines) == 1:
                middles[cell.rows.start].append(cell.lines[0].middle)
        usual = {row: statistics.median(own) for row, own in middles.items()}

        for cell in cells:
            row = cell.rows.start
            for other in (row - 1, row + 1):
                if len(cell.rows) == len(cell.lines) == 1 and other in usual:
                    halfway = (usual[row] + usual[other]) / 2
                    row_distance = abs(usual[row] - usual[other])
                    if abs(cell.lines[0].middle - halfway) < _HALFWAY_TOLERANCE * row_distance:
                        self._take(cell, _longer(cell.rows, other - row), cell.columns)

    def to_width(self, cell: PlacedCell, width: int) -> None:
        """Widens a cell to as many columns as the model gave it, where its text is then best centred."""
        left, _, right, _ = box_of(cell.lines)
        upright_here = self._rules.upright_at(cell.lines[0].middle)

        def distance_from_middle(columns: range) -> float:
            return abs(self._column_edges[columns.start] + self._column_edges[columns.stop] - left - right)

        def is_unruled(columns: range) -> bool:
            return not any(
                _is_near(cut, upright_here) for cut in self._column_cuts[columns.start : columns.stop - 1]
            )

        first = max(cell.columns.stop - width, 0)
        last = min(cell.columns.start, len(self._column_cuts) + 1 - width)
        choices = [range(start, start + width) for start in range(first, last + 1)]
        for columns in sorted(filter(is_unruled, choices), key=distance_from_middle):
            if self._take(cell, cell.rows, columns):
                return

    def _take(self, cell: PlacedCell, rows: range, columns: range) -> bool:
        """Gives the cell these slots if the new ones are empty, and tells whether they were."""
        new_slots = set(itertools.product(rows, columns)) - set(cell.slots)
        if new_slots & self._taken:
            return False
        self._taken |= new_slots
        cell.rows = rows
        cell.columns = columns
        return True


def _ruled(cuts: Sequence[float], places: Sequence[float]) -> dict[int, float]:
    """Gives the cuts that lie on a rule, by their index."""
    return {index: cut for index, cut in enumerate(cuts) if _is_near(cut, places)}


def _lacks_rule(index: int, ruled: Mapping[int, float], here: Sequence[float]) -> bool:
    """Tells whether the cut at this index is ruled somewhere, but lies on none of the rules `here`."""
    return index in ruled and not _is_near(ruled[index], here)


def _is_near(cut: float, places: Sequence[float]) -> bool:
    """Tells whether a cut lies on one of the rules whose coordinates are `places`, in ascending order."""
    return bisect.bisect_left(places, cut - _RULE_TOLERANCE) < bisect.bisect_right(
        places, cut + _RULE_TOLERANCE
    )


def _cut_beside(slots: range, direction: int) -> int:
    """Gives the index of the cut just after some slots (direction 1) or just before them (-1)."""
    return slots.stop - 1 if direction > 0 else slots.start - 1


def _longer(slots: range, direction: int) -> range:
    if direction > 0:
        return range(slots.start, slots.stop + 1)
    return range(slots.start - 1, slots.stop)
