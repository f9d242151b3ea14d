"""Scores the structure of tables by adjacency relations, as the ICDAR 2013 table competition did.

A relation joins a filled cell to the next filled one on its right, or below it. NAME.cells.json is a list of
tables, in which a cell is [first row, first column, last row, last column, text].
"""

import statistics
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from tools.accuracy.folders import parsed_markdown, truths
from tools.accuracy.grids import DOWN, RIGHT, Cell, Direction, Grid
from tools.accuracy.rendering import render

SUFFIX = ".cells.json"

LabelledCell = tuple[int, int, int, int, str]
_Relation = tuple[str, str, Direction]


def report(pages: Path, output: Path) -> Iterator[str]:
    """Yields a line for each document with its F1, and then their mean."""
    scores = []
    for name, labelled in truths(pages, SUFFIX):
        score = adjacency_f1(labelled, parsed_markdown(output, name) or "")
        scores.append(score)
        yield f"{name}: {score:.2f}"
    yield f"Tables: mean F1 {statistics.fmean(scores):.3f} over {len(scores)} documents"


def adjacency_f1(labelled: Iterable[Iterable[LabelledCell]], markdown: str) -> float:
    """Compares the relations of all the tables in the Markdown with those of the labelled ones."""
    expected = Counter(_relations(map(_grid_of, labelled)))
    found = Counter(_relations(render(markdown).tables))
    if not expected and not found:
        return 1.0
    matched = expected & found
    return 2 * matched.total() / (expected.total() + found.total())


def _grid_of(cells: Iterable[LabelledCell]) -> Grid:
    grid = Grid()
    for top, left, bottom, right, text in cells:
        grid.add(Cell(text), range(top, bottom + 1), range(left, right + 1))
    return grid


def _relations(tables: Iterable[Grid]) -> Iterator[_Relation]:
    for table in tables:
        for direction in (RIGHT, DOWN):
            # Two spanning cells can meet at several places, which is one relation.
            for cell, neighbour in set(_adjacent_cells(table, direction)):
                yield _content(cell), _content(neighbour), direction


def _adjacent_cells(table: Grid, direction: Direction) -> Iterator[tuple[Cell, Cell]]:
    for place, cell in table.cells.items():
        filled = filter(_content, table.cells_from(place, direction))
        neighbour = next(filled, None)
        if neighbour and _content(cell):
            yield cell, neighbour


def _content(cell: Cell) -> str:
    """Gives what is compared of a cell: its letters and digits, in lower case."""
    text = unicodedata.normalize("NFKC", cell.text)
    return "".join(character for character in text if character.isalnum()).lower()
