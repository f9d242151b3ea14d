"""Takes hints from the model's reading of a table about words that stand next to each other."""

import itertools
from collections.abc import Sequence

from rapidfuzz import fuzz, process

from fastdeploy_vl.core.tables import Cell, Rows
from fastdeploy_vl.documents.reading.letters import cell_stretches, letters_of, shown_text, tokens_of

_CONTEXT = 2  # This many tokens on each side of a gap are compared.
_MIN_SIMILARITY = 70  # A cell that shares this percentage of its letters with a text is that text, misread.


class Hints:
    """The model's cells, looked up by their text, since their places are often wrong."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self._cells: dict[str, Cell] = {}
        self._inside: set[tuple[str, ...]] = set()
        self._starts: set[tuple[str, ...]] = set()
        self._ends: set[tuple[str, ...]] = set()
        for cell in itertools.chain.from_iterable(rows):
            tokens = tokens_of(shown_text(cell_stretches(cell.text)))
            self._cells.setdefault("".join(tokens), cell)
            for length in range(1, 2 * _CONTEXT + 1):
                self._inside.update(zip(*(tokens[offset:] for offset in range(length)), strict=False))
                self._starts.add(tuple(tokens[:length]))
                self._ends.add(tuple(tokens[-length:]))

    def joins(self, first: str, second: str) -> bool:
        """Tells whether some cell has the end of one text, and then the start of the other."""
        end, start = _sides(first, second)
        if not (end and start):
            return False
        closed_up = (*end[:-1], end[-1] + start[0], *start[1:])
        return (*end, *start) in self._inside or (first.endswith("-") and closed_up in self._inside)

    def parts(self, first: str, second: str) -> bool:
        """Tells whether one text ends a cell and the other starts one, and no cell has both."""
        end, start = _sides(first, second)
        if not (end and start) or self.joins(first, second):
            return False
        return _has_edge(self._ends, end, -1) and _has_edge(self._starts, start, 0)

    def cell_with(self, text: str) -> Cell | None:
        letters = letters_of(text)
        return self._cells.get(letters) if letters else None

    def cell_like(self, text: str) -> Cell | None:
        best = process.extractOne(
            letters_of(text), list(self._cells), scorer=fuzz.ratio, score_cutoff=_MIN_SIMILARITY
        )
        return self._cells[best[0]] if best else None


def _sides(first: str, second: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return tuple(tokens_of(first)[-_CONTEXT:]), tuple(tokens_of(second)[:_CONTEXT])


def _has_edge(edges: set[tuple[str, ...]], tokens: Sequence[str], outermost: int) -> bool:
    return tuple(tokens) in edges or (tokens[outermost],) in edges
