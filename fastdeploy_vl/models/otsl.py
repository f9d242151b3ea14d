"""Reads tables in OTSL, the notation that has a token for each place of the grid."""

import re

from fastdeploy_vl.core.tables import Cell, Rows, as_html

_OTSL = re.compile(r"<(fcel|ecel|lcel|ucel|xcel|nl|ched|rhed|srow)>")
_HEADERS = ("ched", "rhed", "srow")
_MOST_PADDING = 20  # times a table's own cells


def split_otsl(reply: str) -> tuple[str, str, str] | None:
    """The text before a table, the table, and the text after it. None if there is no table."""
    tokens = list(_OTSL.finditer(reply))
    if len(tokens) < 2 or tokens[0][1] == "nl":
        return None
    start, end = tokens[0].start(), tokens[-1].end() if tokens[-1][1] == "nl" else len(reply)
    return reply[:start].strip(), reply[start:end], reply[end:].strip()


def otsl_to_html(reply: str) -> str:
    """A reply without any of OTSL's tokens is returned as it is."""
    if not _OTSL.search(reply):
        return reply
    before, *rest = _OTSL.split(re.sub(r"<[a-z]{0,4}\Z", "", reply))
    grid: list[list[tuple[str, str]]] = [[("fcel", before.strip())] if before.strip() else []]
    for token, text in zip(rest[::2], map(str.strip, rest[1::2]), strict=True):
        if token == "nl":
            grid.append([])
        if text or token != "nl":  # text makes a cell wherever it stands
            grid[-1].append(("fcel" if text and token not in _HEADERS else token, text))
    return as_html(_merged([row for row in grid if row]))


def _merged(grid: list[list[tuple[str, str]]]) -> Rows:
    """Ragged rows get the width that changes the fewest places, and loses no text."""
    least = max((index + 1 for row in grid for index, (_, text) in enumerate(row) if text), default=1)
    widths = sorted({least, *(len(row) for row in grid if len(row) > least)})
    width = min(widths, key=lambda width: sum(abs(len(row) - width) for row in grid))
    if width * len(grid) > _MOST_PADDING * sum(map(len, grid)):  # no table, and its grid would be huge
        return [[Cell(text) for _, text in row] for row in grid]
    grid = [(row + [("ecel", "")] * width)[:width] for row in grid]
    covered: set[tuple[int, int]] = set()

    def extends(y: int, x: int, *tokens: str) -> bool:
        return y < len(grid) and x < width and grid[y][x][0] in tokens and (y, x) not in covered

    rows: Rows = [[] for _ in grid]
    for y, row in enumerate(grid):
        for x, (token, text) in enumerate(row):
            if (y, x) in covered:
                continue
            cell = Cell(text, header=token in _HEADERS)
            while extends(y, x + cell.columns, "lcel", "xcel"):
                cell.columns += 1
            while extends(y + cell.rows, x, "ucel", "xcel") and all(
                extends(y + cell.rows, x + dx, "xcel", "ucel", "lcel") for dx in range(1, cell.columns)
            ):
                cell.rows += 1
            covered.update((y + dy, x + dx) for dy in range(cell.rows) for dx in range(cell.columns))
            rows[y].append(cell)
    return rows
