"""Tables as rows of cells, and as HTML."""

import html
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

# The HTML tags that only format text. They are the only ones that a cell's text may contain.
INLINE_TAGS = ("sub", "sup", "b", "i", "u", "s", "em", "strong", "br")

INLINE_TAG = re.compile(rf"(</?(?:{'|'.join(INLINE_TAGS)})>)")


@dataclass
class Cell:
    """A table cell, which may span several rows and columns."""

    text: str = ""  # It is unescaped, and may contain inline tags.
    rows: int = 1
    columns: int = 1
    header: bool = False


Rows = list[list[Cell]]


def with_slots(rows: Rows) -> Iterator[tuple[Cell, range, range]]:
    """Yields each cell with the rows and columns that it takes."""
    taken_until: dict[int, int] = defaultdict(int)  # This gives the first free row of each column.
    for row, cells in enumerate(rows):
        column = 0
        for cell in cells:
            while taken_until[column] > row:
                column += 1
            columns = range(column, column + cell.columns)
            taken_until.update(dict.fromkeys(columns, row + cell.rows))
            yield cell, range(row, row + cell.rows), columns
            column = columns.stop


def one_line(text: str) -> str:
    """Joins the lines of a text with `<br>`, dropping blank lines and extra spaces."""
    lines = [" ".join(line.split()) for line in text.splitlines() if line.strip()]
    return "<br>".join(lines)


def as_html(rows: Rows, finish: Callable[[str], str] = str) -> str:
    """Writes a table as HTML on one line, since Markdown ends an HTML block at a blank line.

    `finish` is applied to each cell's text after it has been escaped.
    """
    html_rows = []
    for row in rows:
        cells = "".join(_cell_html(cell, finish) for cell in row)
        html_rows.append(f"<tr>{cells}</tr>")
    return f"<table>{''.join(html_rows)}</table>"


def _cell_html(cell: Cell, finish: Callable[[str], str]) -> str:
    tag = "th" if cell.header else "td"
    attributes = ""
    if cell.rows > 1:
        attributes += f' rowspan="{cell.rows}"'
    if cell.columns > 1:
        attributes += f' colspan="{cell.columns}"'
    text = finish(_escape_except_inline_tags(one_line(cell.text)))
    return f"<{tag}{attributes}>{text}</{tag}>"


def _escape_except_inline_tags(text: str) -> str:
    pieces = []
    for piece in INLINE_TAG.split(text):
        if INLINE_TAG.fullmatch(piece):
            pieces.append(piece)
        else:
            pieces.append(html.escape(piece, quote=False))
    return "".join(pieces)
