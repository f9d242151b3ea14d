"""Finds the tables that a grid of rules makes plain, with no help from the model."""

import bisect
from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.sparse.csgraph import connected_components

from fastdeploy_vl.core.elements import Box, around
from fastdeploy_vl.documents.reading.lines import Line, letter_count, lies_in
from fastdeploy_vl.documents.reading.tables.rules import Rules

_TOUCHING = 3  # Rules meet if they come within this many pixels.
_MAX_RULES = 3000  # More rules in one direction are a map or a drawing.
_MIN_FULL_ROWS = 2  # A table has at least this many rows with several filled cells.
_MIN_FILLED_CELLS = 6  # Fewer are a frame around a page's parts, or a letterhead.
_MAX_CELL_SHARE = 0.6  # A cell with more of the text than this is the page's body within a frame.


def ruled_tables(boxes: Sequence[Box], lines: Sequence[Line]) -> list[Box]:
    """Gives the box of each grid whose cells hold text."""
    frames = []
    for grid in _grids(Rules(boxes)):
        frame = around([*grid.level, *grid.upright])
        if _is_table(grid, [line for line in lines if lies_in(line.box, frame)]):
            frames.append(frame)
    return frames


def _grids(rules: Rules) -> list[Rules]:
    """Groups the rules that cross or touch."""
    if not (0 < len(rules.level) <= _MAX_RULES and 0 < len(rules.upright) <= _MAX_RULES):
        return []
    level = np.array(rules.level)[:, None]
    upright = np.array(rules.upright)
    starts_before_end = (level[..., :2] <= upright[:, 2:] + _TOUCHING).all(2)
    ends_after_start = (level[..., 2:] >= upright[:, :2] - _TOUCHING).all(2)

    boxes = [*rules.level, *rules.upright]
    meet = np.zeros((len(boxes), len(boxes)), bool)
    meet[: len(level), len(level) :] = starts_before_end & ends_after_start
    count, labels = connected_components(meet, directed=False)
    groups: list[list[Box]] = [[] for _ in range(count)]
    for box, label in zip(boxes, labels.tolist(), strict=True):
        groups[label].append(box)
    return [Rules(group) for group in groups if len(group) > 1]


def _is_table(grid: Rules, lines: Sequence[Line]) -> bool:
    letters_by_cell = Counter[tuple[float, int]]()
    for line in lines:
        heights = grid.level_along(line.box[0], line.box[2])
        top = max((y for y in heights if y < line.middle), default=0)
        column = bisect.bisect(grid.upright_at(line.middle), (line.box[0] + line.box[2]) / 2)
        letters_by_cell[top, column] += len(line.letters)

    cells_by_row = Counter(top for top, _ in letters_by_cell)
    full_rows = sum(count > 1 for count in cells_by_row.values())
    if full_rows < _MIN_FULL_ROWS or len(letters_by_cell) < _MIN_FILLED_CELLS:
        return False
    return 2 * full_rows >= len(cells_by_row) and max(
        letters_by_cell.values()
    ) <= _MAX_CELL_SHARE * letter_count(lines)
