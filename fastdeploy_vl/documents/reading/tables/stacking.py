"""Decides which phrases, one above the other, are the lines of one cell.

A band is the space between two neighbouring horizontal rules, given as the y of each.
"""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from fastdeploy_vl.documents.reading.lines import Line, are_level, text_rows
from fastdeploy_vl.documents.reading.tables.hints import Hints
from fastdeploy_vl.documents.reading.tables.rules import Rules

_MAX_PITCH = 1.75  # Without rules, a cell's lines are at most this many ems apart.
_MAX_SIZE_RATIO = 1.1  # A line in type that is larger by more than this factor begins a cell.
_MIN_RULED_ROWS = 3  # A table with fewer rules between its texts has them only around its header or its sums.


class Stacking:
    """The phrases of one table, with the columns that each reaches into."""

    def __init__(self, columns: Mapping[Line, range], rules: Rules, hints: Hints) -> None:
        self._columns = columns
        self._rules = rules
        self._hints = hints
        self._row_of = {phrase: row for row in text_rows(columns) for phrase in row}
        self._by_order = {phrase.order: phrase for phrase in columns}
        self._rule_ys = {phrase: rules.level_along(phrase.box[0], phrase.box[2]) for phrase in columns}
        self._neighbours = self._find_neighbours()
        self._is_ruled_row = self._find_ruled_rows()

    def cells(self) -> list[list[Line]]:
        """Gives the phrases of each cell, from top to bottom."""
        cell_of = {phrase: [phrase] for phrase in self._columns}
        for upper, lower in self._neighbours:
            cell = cell_of[upper]
            if cell[-1] is upper and len(cell_of[lower]) == 1 and self._goes_on(cell, lower):
                cell.append(lower)
                cell_of[lower] = cell
        return [cell for phrase, cell in cell_of.items() if cell[0] is phrase]

    def _find_neighbours(self) -> list[tuple[Line, Line]]:
        """Pairs each phrase with the next below, unless a rule parts them or one stands over several."""
        by_column = defaultdict(list)
        for phrase in sorted(self._columns, key=lambda phrase: phrase.middle):
            for column in self._columns[phrase]:
                by_column[column].append(phrase)
        pairs = dict.fromkeys(pair for phrases in by_column.values() for pair in itertools.pairwise(phrases))

        below = defaultdict(list)
        above = defaultdict(list)
        for upper, lower in pairs:
            if not self._has_rule_between(upper, lower):
                below[upper].append(lower)
                above[lower].append(upper)

        def is_alone(nearest: Line, others: Sequence[Line]) -> bool:
            return not any(other is not nearest and are_level(other, nearest) for other in others)

        neighbours = []
        for upper, lowers in below.items():
            lower = min(lowers, key=lambda phrase: phrase.middle)
            is_nearest = upper is max(above[lower], key=lambda phrase: phrase.middle)
            if is_nearest and is_alone(lower, lowers) and is_alone(upper, above[lower]):
                neighbours.append((upper, lower))
        return sorted(neighbours, key=lambda pair: pair[0].middle)

    def _has_rule_between(self, upper: Line, lower: Line) -> bool:
        rule_ys = [*self._rule_ys[upper], *self._rule_ys[lower]]
        return any(upper.middle < y < lower.middle for y in rule_ys)

    def _band_of(self, phrase: Line) -> tuple[int, int]:
        """Gives the y of the rules above and below a phrase, or -1 where there is none."""
        rule_ys = [-1.0, *self._rule_ys[phrase], -1.0]
        index = bisect.bisect(self._rule_ys[phrase], phrase.middle)
        return round(rule_ys[index]), round(rule_ys[index + 1])

    def _find_ruled_rows(self) -> dict[tuple[int, int], bool]:
        """Tells for each band between two rules whether it is one row, and no group of rows."""
        bands = defaultdict(list)
        for phrase in self._columns:
            bands[self._band_of(phrase)].append(phrase)
        enclosed = [band for band in bands if -1 not in band]
        if len({top for top, _ in enclosed}) < _MIN_RULED_ROWS:
            return {}

        pairs = defaultdict(list)
        for upper, lower in self._neighbours:
            pairs[self._band_of(upper)].append((upper, lower))
        return {band: not self._has_several_rows(bands[band], pairs[band]) for band in enclosed}

    def _has_several_rows(self, phrases: Sequence[Line], pairs: Sequence[tuple[Line, Line]]) -> bool:
        """Tells whether some line of a band begins new values in most of its cells."""
        new_values = Counter[Line]()
        for upper, lower in pairs:
            are_numbers = upper.is_number and lower.is_number
            if are_numbers or (self._hints.parts(upper.text, lower.text) and not _reads_on(upper, lower)):
                new_values[self._row_of[lower][0]] += 1
        column_count = len({self._columns[phrase].start for phrase in phrases})
        return any(count > 1 and 2 * count > column_count for count in new_values.values())

    def _goes_on(self, cell: Sequence[Line], lower: Line) -> bool:
        """Tells whether a phrase is the next line of the cell above it."""
        upper = cell[-1]
        is_close = lower.middle - upper.middle <= _MAX_PITCH * max(upper.size, lower.size)
        has_upright_rules = bool(self._rules.upright_at(upper.middle))
        if are_level(upper, lower) or (
            self._is_ruled_row.get(self._band_of(upper)) and (is_close or has_upright_rules)
        ):
            return True
        if not is_close or (upper.is_number and lower.is_number):
            return False
        if self._has_values_beside(lower) and any(map(self._has_values_beside, cell)):
            return False
        if self._hints.joins(upper.text, lower.text):
            return True
        if self._has_row_end_between(upper, lower) and not _reads_on(upper, lower):
            return False
        # A row with a label of its own begins new cells, even in lower case.
        label = self._row_of[lower][0]
        has_label = self._columns[label].start == 0
        if has_label and label is not lower and not label.text[0].islower():
            return False
        if self._hints.parts(upper.text, lower.text):
            is_full_row = 1 < len(self._row_of[upper]) <= len(self._row_of[lower])
            return _reads_on(upper, lower) and not is_full_row
        return not lower.is_number and (_reads_on(upper, lower) or not has_label)

    def _has_row_end_between(self, upper: Line, lower: Line) -> bool:
        """Tells whether the PDF draws one row's end and another's label between two phrases."""
        after = self._by_order.get(upper.order + 1)
        before = self._by_order.get(lower.order - 1)
        if after is None or before is None or after.order >= before.order:
            return False
        goes_right = self._columns[after].start >= self._columns[upper].stop
        comes_from_left = self._columns[before].stop <= self._columns[lower].start
        return goes_right and comes_from_left

    def _has_values_beside(self, phrase: Line) -> bool:
        """Tells whether another phrase in the same row is a number."""
        return any(other.is_number and other is not phrase for other in self._row_of[phrase])


def _reads_on(upper: Line, lower: Line) -> bool:
    """Tells whether the texts themselves suggest that the second goes on from the first."""
    is_open = upper.words[-1].hyphenated or upper.text.endswith((",", "/", "&"))
    if lower.size > _MAX_SIZE_RATIO * upper.size:
        return False
    return is_open or (not upper.text.endswith(":") and (lower.text[0].islower() or lower.text[0] == "("))
