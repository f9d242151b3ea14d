"""Tables from models' HTML, OTSL or rows of values, written again as plain HTML or pipe tables."""

import html
import re
from dataclasses import dataclass

from fastdeploy_vl.documents.safety import INLINE_TAGS, safe_inline, safe_text

_MAX_SPAN = 1000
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
_INLINE = re.compile(rf"(</?(?:{'|'.join(INLINE_TAGS)})>)")
_OTSL = re.compile(r"<(fcel|ecel|lcel|ucel|xcel|nl|ched|rhed|srow)>")


@dataclass
class Cell:
    text: str = ""  # unescaped, with any inline tags
    rows: int = 1
    columns: int = 1
    header: bool = False


Rows = list[list[Cell]]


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
            grid[-1].append(("fcel" if text else token, text))
    return _as_html(_merged([row for row in grid if row]))


def _merged(grid: list[list[tuple[str, str]]]) -> Rows:
    """Ragged rows get the width that changes the fewest places, and loses no text."""
    least = max((index + 1 for row in grid for index, (_, text) in enumerate(row) if text), default=1)
    widths = sorted({least, *(len(row) for row in grid if len(row) > least)})
    width = min(widths, key=lambda width: sum(abs(len(row) - width) for row in grid))
    grid = [(row + [("ecel", "")] * width)[:width] for row in grid]
    covered: set[tuple[int, int]] = set()

    def extends(y: int, x: int, *tokens: str) -> bool:
        return y < len(grid) and x < width and grid[y][x][0] in tokens and (y, x) not in covered

    rows: Rows = [[] for _ in grid]
    for y, row in enumerate(grid):
        for x, (_, text) in enumerate(row):
            if (y, x) in covered:
                continue
            cell = Cell(text)
            while extends(y, x + cell.columns, "lcel", "xcel"):
                cell.columns += 1
            while extends(y + cell.rows, x, "ucel", "xcel") and all(
                extends(y + cell.rows, x + dx, "xcel", "ucel", "lcel") for dx in range(1, cell.columns)
            ):
                cell.rows += 1
            covered.update((y + dy, x + dx) for dy in range(cell.rows) for dx in range(cell.columns))
            rows[y].append(cell)
    return rows


def table_markdown(source: str) -> str | None:
    """From HTML, which may lack its end. None if it has no cell."""
    blocks, found = [], False
    for part in re.split(r"(?i)(?<=</table>)(?=\s*<table)", source):
        before, rows, after = _read_html(part)
        if any(rows):
            found, spans = True, any(cell.rows > 1 or cell.columns > 1 for row in rows for cell in row)
            blocks += [safe_inline(before), _as_html(rows) if spans else _as_pipes(rows), safe_inline(after)]
    return "\n\n".join(filter(None, blocks)) if found else None


def chart_markdown(source: str) -> str | None:
    """From rows of values with `|` between them. None if it is something else."""
    lines = [line.strip() for line in source.splitlines() if not re.fullmatch(r"[\s|:-]*", line)]
    if not lines or not all("|" in line for line in lines):
        return None
    if all(line.startswith("|") and line.endswith("|") for line in lines):
        lines = [line[1:-1] for line in lines]
    return _as_pipes([[Cell(value.strip()) for value in line.split("|")] for line in lines])


def _read_html(source: str) -> tuple[str, Rows, str]:
    """The text before the cells, such as a caption; the rows; and any other text outside cells."""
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


def _one_line(text: str) -> str:
    return "<br>".join(" ".join(line.split()) for line in text.splitlines() if line.strip())


def _as_html(rows: Rows) -> str:
    """On one line, since a blank one would end the HTML for Markdown."""

    def written(cell: Cell) -> str:
        pieces = _INLINE.split(_one_line(cell.text))
        text = "".join(piece if i % 2 else html.escape(piece, quote=False) for i, piece in enumerate(pieces))
        spans = {"rowspan": cell.rows, "colspan": cell.columns}
        name, attributes = "th" if cell.header else "td", [f' {k}="{n}"' for k, n in spans.items() if n > 1]
        return f"<{name}{''.join(attributes)}>{safe_text(text)}</{name}>"

    return f"<table>{''.join('<tr>' + ''.join(map(written, row)) + '</tr>' for row in rows)}</table>"


def _as_pipes(rows: Rows) -> str:
    """The first row is the header, which a pipe table must have."""
    texts = [[safe_inline(_one_line(cell.text)).replace("|", "\\|") for cell in row] for row in rows if row]
    width = max(map(len, texts))
    texts.insert(1, ["---"] * width)
    return "\n".join(f"| {' | '.join(row + [''] * (width - len(row)))} |" for row in texts)
