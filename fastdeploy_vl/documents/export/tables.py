"""Tables from models' HTML or rows of values, written again as plain HTML or pipe tables."""

import html
import re

from fastdeploy_vl.core.tables import INLINE_TAGS, Cell, Rows, as_html, one_line
from fastdeploy_vl.documents.export.prose import with_dollar_math, with_plain_signs
from fastdeploy_vl.documents.export.safety import safe_inline, safe_text

_MAX_SPAN, _MAX_PADDED = 1000, 100
_STRUCTURE = ("table", "thead", "tbody", "tfoot", "tr", "td", "th", "caption")
_DROPPED = (
    "html",
    "body",
    "div",
    "span",
    "p",
    "font",
    "center",
    "colgroup",
    "col",
    "a",
    "img",
    "ul",
    "ol",
    "li",
)
# Known tags alone: an HTML parser would take the `<b$ ...` of a formula for a tag, and lose text.
_TAG = re.compile(rf"<(/?)({'|'.join(_STRUCTURE + _DROPPED + INLINE_TAGS)})(\s[^<>$]*)?/?>", re.IGNORECASE)


def table_markdown(source: str) -> str | None:
    """From HTML, which may lack its end. None if it has no cell."""
    tables = read_tables(source)
    blocks = [
        block
        for before, rows, after in tables
        for block in (_inline(before), rows_markdown(rows), _inline(after))
    ]
    return "\n\n".join(filter(None, blocks)) if tables else None


def read_tables(source: str) -> list[tuple[str, Rows, str]]:
    """Each that has a cell, with the text before its cells, such as a caption, and any other outside them."""
    tables = map(_read_html, re.split(r"(?i)(?<=</table>)(?=\s*<table)", source))
    return [table for table in tables if any(table[1])]


def rows_markdown(rows: Rows) -> str:
    spans = any(cell.rows > 1 or cell.columns > 1 for row in rows for cell in row)
    more_headers = any(len(row) > 1 and all(cell.header for cell in row) for row in rows[1:])
    return (
        as_html(rows, lambda text: safe_text(with_dollar_math(text)))
        if spans or more_headers
        else _as_pipes(rows)
    )


def chart_markdown(source: str) -> str | None:
    return _as_pipes(rows) if (rows := chart_rows(source)) else None


def chart_rows(source: str) -> Rows | None:
    """From lines of values with `|` between them. None if it is something else."""
    lines = [line.strip() for line in source.splitlines() if not re.fullmatch(r"[\s|:-]*", line)]
    if not lines or not all("|" in line for line in lines):
        return None
    if all(line.startswith("|") and line.endswith("|") for line in lines):
        lines = [line[1:-1] for line in lines]
    return [[Cell(value.strip()) for value in line.split("|")] for line in lines]


def _read_html(source: str) -> tuple[str, Rows, str]:
    rows: Rows = []
    before, after = Cell(), Cell()
    cell, depth = before, 0
    first, *rest = _TAG.split(re.sub(r"</?[a-z]*(\s[^<>$]*)?\Z", "", source))
    before.text = html.unescape(first)
    for index in range(0, len(rest), 4):
        closing, name, attributes, text = rest[index], rest[index + 1].lower(), *rest[index + 2 : index + 4]
        depth += (-1 if closing else 1) * (name == "table")
        if name in INLINE_TAGS:
            cell.text += f"<{closing}{name}>"
        elif name in _DROPPED or depth > 1 or (name == "table" and closing and depth == 1):
            cell.text += " " * (name not in ("span", "font", "a"))  # a nested table becomes its cell's text
        elif name in ("td", "th") and not closing:
            cell = Cell("", _span("rowspan", attributes), _span("colspan", attributes), name == "th")
            rows = rows or [[]]
            rows[-1].append(cell)
        else:
            rows += [[]] * (name == "tr" and not closing)
            cell = after if any(rows) else before
            cell.text += " "
        cell.text += html.unescape(text)
    return " ".join(before.text.split()), rows, " ".join(after.text.split())


def _span(name: str, attributes: str | None) -> int:
    found = re.search(rf"(?i)\b{name}\s*=\s*[\"']?([0-9]{{1,9}})", attributes or "")
    return min(max(int(found[1]), 1), _MAX_SPAN) if found else 1


def _inline(text: str) -> str:
    return safe_inline(with_plain_signs(text))


def _as_pipes(rows: Rows) -> str:
    """The first row is the header, which a pipe table must have."""
    texts = [[_inline(one_line(cell.text)).replace("|", "\\|") for cell in row] for row in rows if row]
    width = max(map(len, texts))
    texts.insert(1, ["---"] * width)
    # Only the first two rows must be full, so a huge width is not repeated in every row.
    padded = (
        row + [""] * (width - len(row)) * (index < 2 or width <= _MAX_PADDED)
        for index, row in enumerate(texts)
    )
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)
