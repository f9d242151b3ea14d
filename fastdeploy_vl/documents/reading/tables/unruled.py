"""Finds tables without rules among lines that no element has, by their rows of short cells."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from fastdeploy_vl.documents.reading.flow import is_lone_marker
from fastdeploy_vl.documents.reading.lines import Line, box_of, shared_width, text_rows

MAX_CELL_WIDTH = 18  # Two wider lines side by side, in ems, are two columns of prose.

_MIN_ROWS = 3  # Fewer rows with several cells are a letterhead or a pair of signatures.
_MAX_ROW_DISTANCE = 5.5  # A table's full rows are at most this many ems apart.
_MIN_WORDS_OF_PROSE = 4  # A column whose lines mostly have this many words is narrow prose.

Rows: TypeAlias = list[list[Line]]


def unruled_tables(free: Sequence[Line], all_lines: Sequence[Line]) -> list[list[Line]]:
    """Gives the full rows' lines of each table among the `free` lines."""
    stacks = stacked_rows(free, all_lines, are_columns_of_prose)
    return [list(itertools.chain.from_iterable(rows)) for rows in stacks if has_short_cells(rows)]


def stacked_rows(
    free: Sequence[Line], all_lines: Sequence[Line], are_apart: Callable[[Line, Line], bool]
) -> list[Rows]:
    """Gives the rows of cells that stand under each other. Two lines that `are_apart` share no row."""
    stacks: list[Rows] = []
    for row in _rows_of_cells(set(free), all_lines, are_apart):
        above = [stack for stack in stacks if _stands_under(row, stack)]
        joined = [each for stack in above for each in stack]
        stacks = [stack for stack in stacks if stack not in above]
        stacks.append(sorted([*joined, row], key=lambda each: each[0].middle))
    return stacks


def are_columns_of_prose(left: Line, right: Line) -> bool:
    return _is_wide(left) and _is_wide(right)


def _rows_of_cells(
    free: set[Line], all_lines: Sequence[Line], are_apart: Callable[[Line, Line], bool]
) -> Iterator[list[Line]]:
    """Yields each run of free lines side by side, from the top of the page down."""
    level = [line for line in all_lines if not line.is_turned]
    for row in text_rows(line for line in level if line.is_number or not is_lone_marker(line)):
        for is_free, group in itertools.groupby(row, key=free.__contains__):
            if not is_free:
                continue
            run: list[Line] = []
            for line in group:
                if run and are_apart(run[-1], line):
                    if len(run) > 1:
                        yield run
                    run = []
                run.append(line)
            if len(run) > 1:
                yield run


def _is_wide(line: Line) -> bool:
    return line.width > MAX_CELL_WIDTH * line.size


def _stands_under(row: Sequence[Line], table: Sequence[Sequence[Line]]) -> bool:
    last = table[-1]
    is_near = row[0].middle - last[0].middle <= _MAX_ROW_DISTANCE * row[0].size
    return is_near and shared_width(box_of(row), box_of(itertools.chain.from_iterable(table))) > 0


def has_short_cells(rows: Sequence[Sequence[Line]]) -> bool:
    """Tells a table from columns of prose, whose short last lines also stand beside others."""
    with_short_cell = [
        row for row in rows if min(len(line.text.split()) for line in row) < _MIN_WORDS_OF_PROSE
    ]
    pitches = [lower[0].middle - upper[0].middle for upper, lower in itertools.pairwise(rows)]
    is_dense = 2 * sum(pitch < _MAX_ROW_DISTANCE / 2 * rows[0][0].size for pitch in pitches) >= len(pitches)
    has_values = any(line.is_number for row in rows for line in row)
    return len(with_short_cell) >= max(_MIN_ROWS, len(rows) / 2) and (is_dense or has_values)
