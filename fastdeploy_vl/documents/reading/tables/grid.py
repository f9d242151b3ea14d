"""Lays a table's printed lines out as a grid: first the columns, then the cells, and then the rows."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fastdeploy_vl.core.elements import Box, area, intersection
from fastdeploy_vl.documents.reading.lines import Line, box_of, in_row_order
from fastdeploy_vl.documents.reading.tables import cuts
from fastdeploy_vl.documents.reading.tables.cuts import Interval, slots_of
from fastdeploy_vl.documents.reading.tables.hints import Hints
from fastdeploy_vl.documents.reading.tables.phrases import phrases_of, split_at_cuts
from fastdeploy_vl.documents.reading.tables.read_columns import read_columns
from fastdeploy_vl.documents.reading.tables.rules import Rules
from fastdeploy_vl.documents.reading.tables.spans import PlacedCell, widen_cells
from fastdeploy_vl.documents.reading.tables.stacking import Stacking

_MAX_UNDERLINE_OFFSET = 0.35  # An underline keeps within this many ems of its text.
_CORE_HEIGHT = 0.3  # A line counts as this many ems above and below its middle, so that none touch.
_MAX_RULE_DISTANCE = 12  # A table's outer rules lie within this many ems of its text.


class Grid(NamedTuple):
    """The filled cells of a table, and the places at which its columns and rows part."""

    cells: list[PlacedCell]
    column_cuts: list[float]
    row_cuts: list[float]


def grid_of(lines: Sequence[Line], page_rules: Sequence[Box], hints: Hints) -> Grid:
    rules = _own_rules(lines, Rules(page_rules))
    phrases = phrases_of(lines, rules, hints)
    if not phrases:
        return Grid([], [], [])

    column_cuts = _column_cuts(phrases, rules)
    phrases = split_at_cuts(phrases, column_cuts, hints)
    columns = {phrase: slots_of(_width_of([phrase]), column_cuts) for phrase in phrases}
    stacks = Stacking(columns, rules, hints).cells()
    cells = [PlacedCell(stack, range(0), slots_of(_width_of(stack), column_cuts)) for stack in stacks]

    row_cuts = _needed(_row_cuts(cells, rules), [_height_of(cell.lines) for cell in cells])
    for cell in cells:
        cell.rows = slots_of(_height_of(cell.lines), row_cuts)
    as_read = read_columns(cells, hints.rows, rules)
    if as_read:
        columns_as_read, column_cuts = as_read
        for cell in cells:
            cell.columns = columns_as_read[cell]
    cells = _without_overlaps(cells)
    widen_cells(cells, column_cuts, row_cuts, rules, hints)
    return Grid(cells, column_cuts, row_cuts)


def _own_rules(lines: Sequence[Line], rules: Rules) -> Rules:
    """Gives the rules of this table, without those of its neighbours and without underlines."""
    left, top, right, bottom = box_of(lines)
    reach = round(_MAX_RULE_DISTANCE * lines[0].size)
    upright = [
        rule for rule in rules.upright if area(intersection(rule, (left - reach, top, right + reach, bottom)))
    ]
    level = [
        rule for rule in rules.level if area(intersection(rule, (left, top - reach, right, bottom + reach)))
    ]
    return Rules([*upright, *(rule for rule in level if not any(_underlines(rule, line) for line in lines))])


def _underlines(rule: Box, line: Line) -> bool:
    """Tells whether a rule merely underlines some words, as a link's does."""
    left, top, right, _ = rule
    slack = _MAX_UNDERLINE_OFFSET * line.size
    is_within = line.box[0] - slack <= left and right <= line.box[2] + slack
    return is_within and abs(top - line.baseline) <= slack


def _needed(all_cuts: Sequence[float], texts: Sequence[Interval]) -> list[float]:
    """Drops each cut after which no text begins, as it would only make an empty row."""
    first_slots = {slots_of(text, all_cuts).start for text in texts}
    return [cut for index, cut in enumerate(all_cuts) if index + 1 in first_slots]


def _width_of(lines: Sequence[Line]) -> Interval:
    left, _, right, _ = box_of(lines)
    return left + 1, max(right - 1, left + 1)


def _height_of(lines: Sequence[Line]) -> Interval:
    if lines[0].is_turned:
        _, top, _, bottom = box_of(lines)
        return top, bottom
    top_line = min(lines, key=lambda line: line.middle)
    bottom_line = max(lines, key=lambda line: line.middle)
    return (
        top_line.middle - _CORE_HEIGHT * top_line.size,
        bottom_line.middle + _CORE_HEIGHT * bottom_line.size,
    )


def _column_cuts(phrases: Sequence[Line], rules: Rules) -> list[float]:
    """Cuts through the gap between each phrase and the next one to its right."""
    by_height = sorted(phrases, key=lambda phrase: phrase.middle)
    middles = [phrase.middle for phrase in by_height]
    gaps = []
    has_neighbour = set()
    for phrase in phrases:
        reach = max(phrase.size, (phrase.box[3] - phrase.box[1]) / 2)
        level = by_height[
            bisect.bisect(middles, phrase.middle - reach) : bisect.bisect(middles, phrase.middle + reach)
        ]
        to_the_right = [
            other for other in level if other.box[0] >= phrase.box[2] and _are_side_by_side(phrase, other)
        ]
        if to_the_right:
            nearest = min(to_the_right, key=lambda other: other.box[0])
            gaps.append((phrase.box[2] - 1, nearest.box[0] + 1))
            has_neighbour |= {phrase, nearest}

    # A phrase with a row to itself, such as a section's label, says nothing about the columns.
    texts = [_width_of([phrase]) for phrase in has_neighbour]
    ruled = [(left + right) / 2 for left, _, right, _ in rules.upright]
    return cuts.column_cuts(gaps, texts, ruled)


def _are_side_by_side(one: Line, other: Line) -> bool:
    return (
        min(one.box[3], other.box[3]) > max(one.box[1], other.box[1])
        or abs(one.middle - other.middle) < one.size / 2
    )


def _row_cuts(cells: Sequence[PlacedCell], rules: Rules) -> list[float]:
    """Cuts through the gap between each cell and the next one below it."""
    heights_by_column = defaultdict(list)
    for cell in cells:
        for column in cell.columns:
            heights_by_column[column].append(_height_of(cell.lines))
    gaps = [
        (upper[1], lower[0])
        for heights in heights_by_column.values()
        for upper, lower in itertools.pairwise(sorted(heights))
    ]
    texts = [_height_of(cell.lines) for cell in cells]
    return cuts.row_cuts(gaps, texts, [(top + bottom) / 2 for _, top, _, bottom in rules.level])


def _without_overlaps(cells: Sequence[PlacedCell]) -> list[PlacedCell]:
    """Settles who has a slot that several cells reach into. The smaller cell has it."""
    holders: dict[tuple[int, int], PlacedCell] = {}
    kept = []
    for cell in sorted(cells, key=lambda cell: len(cell.rows) * len(cell.columns)):
        free = [slot for slot in cell.slots if slot not in holders]
        if not free:
            holder = holders[cell.slots[0]]
            holder.lines = in_row_order([*holder.lines, *cell.lines])
            continue
        if len(free) < len(cell.slots):
            row, column = free[0]
            width = next(count for count in itertools.count() if (row, column + count) not in free)
            cell.rows = range(row, row + 1)
            cell.columns = range(column, column + width)
        holders.update(dict.fromkeys(cell.slots, cell))
        kept.append(cell)
    return kept
