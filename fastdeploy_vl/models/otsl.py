"""Reads tables in OTSL, a notation that has one token for each slot of a table's grid.

| Token | Meaning |
|---|---|
| `<fcel>`, `<ecel>` | A full cell, which its text follows, and an empty cell |
| `<ched>`, `<rhed>`, `<srow>` | A column header, a row header and a section row |
| `<lcel>`, `<ucel>`, `<xcel>` | A slot merged with the cell to its left, the cell above it, or both |
| `<nl>` | The end of a row |
"""

import re
from typing import NamedTuple

from fastdeploy_vl.core.tables import Cell, Rows, as_html

_TOKEN = re.compile(r"<(fcel|ecel|lcel|ucel|xcel|nl|ched|rhed|srow)>")
_TRUNCATED_TOKEN = re.compile(r"<[a-z]{0,4}\Z")
_HEADER_TOKENS = ("ched", "rhed", "srow")

# Padding may multiply the number of slots by this much. Rows more ragged than that are no real table,
# and their padded grid could be huge.
_MAX_PADDING_FACTOR = 20


class _Slot(NamedTuple):
    """One position of the grid."""

    token: str
    text: str = ""


_Grid = list[list[_Slot]]


def split_otsl(reply: str) -> tuple[str, str, str] | None:
    """Returns the text before a table, the table and the text after it, or None if there is no table."""
    tokens = list(_TOKEN.finditer(reply))
    if len(tokens) < 2 or tokens[0][1] == "nl":
        return None
    start = tokens[0].start()
    last_row_is_closed = tokens[-1][1] == "nl"
    end = tokens[-1].end() if last_row_is_closed else len(reply)
    return reply[:start].strip(), reply[start:end], reply[end:].strip()


def otsl_to_html(reply: str) -> str:
    """Converts an OTSL table to HTML. A reply without OTSL tokens is returned as it is."""
    if not _TOKEN.search(reply):
        return reply
    grid = _read_grid(reply)
    width = _best_width(grid)
    slot_count = sum(len(row) for row in grid)
    if width * len(grid) > _MAX_PADDING_FACTOR * slot_count:
        return as_html([[Cell(slot.text) for slot in row] for row in grid])
    rectangle = [_resize_row(row, width) for row in grid]
    return as_html(_merge_spans(rectangle))


def _read_grid(reply: str) -> _Grid:
    """Reads the slots of each row. Text makes a cell wherever it stands, so that none is lost."""
    leading_text, *tokens_and_texts = _TOKEN.split(_TRUNCATED_TOKEN.sub("", reply))
    tokens = tokens_and_texts[0::2]
    texts = [text.strip() for text in tokens_and_texts[1::2]]

    grid: _Grid = [[]]
    if leading_text.strip():
        grid[0].append(_Slot("fcel", leading_text.strip()))
    for token, text in zip(tokens, texts, strict=True):
        if token == "nl":
            grid.append([])
        if text and token not in _HEADER_TOKENS:
            grid[-1].append(_Slot("fcel", text))
        elif token != "nl":
            grid[-1].append(_Slot(token, text))
    return [row for row in grid if row]


def _best_width(grid: _Grid) -> int:
    """Chooses the width for ragged rows that adds or removes the fewest slots, and cuts off no text."""
    min_width = 1
    for row in grid:
        for column, slot in enumerate(row):
            if slot.text:
                min_width = max(min_width, column + 1)

    def changed_slots(width: int) -> int:
        return sum(abs(len(row) - width) for row in grid)

    larger_widths = {len(row) for row in grid if len(row) > min_width}
    return min([min_width, *sorted(larger_widths)], key=changed_slots)


def _resize_row(row: list[_Slot], width: int) -> list[_Slot]:
    padding = [_Slot("ecel")] * max(width - len(row), 0)
    return row[:width] + padding


def _merge_spans(grid: _Grid) -> Rows:
    """Turns a rectangular grid into cells, each of which spans the slots that are merged with it."""
    covered: set[tuple[int, int]] = set()

    def is_free(y: int, x: int, tokens: tuple[str, ...]) -> bool:
        """Tells whether a slot exists, belongs to no cell yet, and has one of the tokens."""
        if y >= len(grid) or x >= len(grid[y]):
            return False
        return (y, x) not in covered and grid[y][x].token in tokens

    def continues_cell_above(y: int, x: int, columns: int) -> bool:
        if not is_free(y, x, ("ucel", "xcel")):
            return False
        return all(is_free(y, x + offset, ("lcel", "ucel", "xcel")) for offset in range(1, columns))

    rows: Rows = []
    for y, slots in enumerate(grid):
        row = []
        for x, slot in enumerate(slots):
            if (y, x) in covered:
                continue
            cell = Cell(slot.text, header=slot.token in _HEADER_TOKENS)
            while is_free(y, x + cell.columns, ("lcel", "xcel")):
                cell.columns += 1
            while continues_cell_above(y + cell.rows, x, cell.columns):
                cell.rows += 1
            covered.update((y + dy, x + dx) for dy in range(cell.rows) for dx in range(cell.columns))
            row.append(cell)
        rows.append(row)
    return rows
