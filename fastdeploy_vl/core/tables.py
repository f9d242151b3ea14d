"""Tables as rows of cells, and as HTML."""

import html
import re
from collections.abc import Callable
from dataclasses import dataclass

INLINE_TAGS = ("sub", "sup", "b", "i", "u", "s", "em", "strong", "br")

_INLINE = re.compile(rf"(</?(?:{'|'.join(INLINE_TAGS)})>)")


@dataclass
class Cell:
    text: str = ""  # unescaped, with any inline tags
    rows: int = 1
    columns: int = 1
    header: bool = False


Rows = list[list[Cell]]


def one_line(text: str) -> str:
    return "<br>".join(" ".join(line.split()) for line in text.splitlines() if line.strip())


def as_html(rows: Rows, finish: Callable[[str], str] = str) -> str:
    """On one line, since Markdown ends HTML at a blank one. `finish` gets each cell's escaped text."""

    def written(cell: Cell) -> str:
        pieces = _INLINE.split(one_line(cell.text))
        text = "".join(piece if i % 2 else html.escape(piece, quote=False) for i, piece in enumerate(pieces))
        spans = {"rowspan": cell.rows, "colspan": cell.columns}
        name, attributes = "th" if cell.header else "td", [f' {k}="{n}"' for k, n in spans.items() if n > 1]
        return f"<{name}{''.join(attributes)}>{finish(text)}</{name}>"

    return f"<table>{''.join('<tr>' + ''.join(map(written, row)) + '</tr>' for row in rows)}</table>"
