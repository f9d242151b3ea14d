"""A table as a grid, in which a spanning cell fills every place that it covers."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

Place = tuple[int, int]  # This is a row and a column.
Direction = tuple[int, int]  # This is one step, in rows and in columns.

UP: Direction = (-1, 0)
DOWN: Direction = (1, 0)
LEFT: Direction = (0, -1)
RIGHT: Direction = (0, 1)


@dataclass(eq=False)
class Cell:
    """A cell of a table. Two cells with the same text are still two cells."""

    text: str = ""


class Grid:
    """The cells of one table, by place. A place may be vacant."""

    def __init__(self) -> None:
        self.cells: dict[Place, Cell] = {}

    def add(self, cell: Cell, rows: range, columns: range) -> None:
        for place in itertools.product(rows, columns):
            self.cells[place] = cell

    def first_vacant_column(self, row: int) -> int:
        return next(column for column in itertools.count() if (row, column) not in self.cells)

    def cells_from(self, place: Place, direction: Direction) -> Iterator[Cell]:
        """Yields the other cells that lie in one direction from a place, the nearest first."""
        own = self.cells[place]
        row, column = place
        max_index = max(map(max, self.cells))  # of any row or column
        min_index = min(map(min, self.cells))
        for _ in range(max_index - min_index):
            row += direction[0]
            column += direction[1]
            cell = self.cells.get((row, column))
            if cell is not None and cell is not own:
                yield cell
