"""Reads the tables that models write, as HTML, as pipe tables or as a chart's values, into rows of cells."""

import html
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from markdown_it.rules_block.table import escapedSplit

from fastdeploy_vl.core.tables import INLINE_TAGS, Cell, Rows

_MAX_SPAN = 1000  # A cell spans at most this many rows or columns, which is HTML's own limit for columns.

_STRUCTURE_TAGS = ("table", "thead", "tbody", "tfoot", "tr", "td", "th", "caption")
# These tags are dropped. Those of the first kind may stand inside a word, and the others separate words.
_TAGS_WITHIN_WORDS = ("span", "font", "a")
_TAGS_BETWEEN_WORDS = ("html", "body", "div", "p", "center", "colgroup", "col", "img", "ul", "ol", "li")
_KNOWN_TAGS = _STRUCTURE_TAGS + _TAGS_WITHIN_WORDS + _TAGS_BETWEEN_WORDS + INLINE_TAGS

# Only known tags count. An HTML parser would take the `<b$ ...` of a formula for a tag, and lose text.
_TAG = re.compile(
    rf"<(?P<slash>/?)(?P<name>{'|'.join(_KNOWN_TAGS)})(?P<attributes>\s[^<>$]*)?/?>", re.IGNORECASE
)
# An attribute has a value in quotes, or else one of HTML's own names. So `a<b and c>d` has no tag.
_ATTRIBUTE = re.compile(
    r"""=\s*\\?["']|\s(?:nowrap|border)\b"""
    r"|\s(?:(?:row|col)?span|v?align|width|height|style|class|id|scope|color|size|href|src|cell[a-z]+)\s*=",
    re.IGNORECASE,
)
_TRUNCATED_TAG = re.compile(r"</?[a-z]*(\s[^<>$]*)?\Z")
_HTML_TABLE = re.compile(r"<table[\s>].*?(?:</table>|\Z)", re.DOTALL | re.IGNORECASE)
_BETWEEN_TABLES = re.compile(r"(?<=</table>)(?=\s*<table)", re.IGNORECASE)

_OUTER_PIPE = re.compile(r"^\||(?<!\\)\|$")
_ESCAPE_OR_BOLD = re.compile(r"\\(?P<escaped>[*_$~`\\])|(?<!\w)\*\*|\*\*(?!\w)")
_BLANK_OR_DELIMITER_ROW = re.compile(r"[\s|:-]*")


class HtmlTable(NamedTuple):
    """A table's cells, and the text outside them."""

    text_before: str  # This stands before the first cell, as a caption does.
    rows: Rows
    text_after: str  # This is all other text outside the cells.


def split_at_html_tables(text: str) -> Iterator[tuple[str, bool]]:
    """Cuts a text before and after each HTML table. Yields each piece, and whether it is a table."""
    position = 0
    for table in _HTML_TABLE.finditer(text):
        yield text[position : table.start()], False
        yield table[0], True
        position = table.end()
    yield text[position:], False


def read_html_tables(source: str) -> list[HtmlTable]:
    """Reads each table that has a cell. The HTML may be cut off anywhere."""
    tables = [_read_html_table(piece) for piece in _BETWEEN_TABLES.split(source)]
    return [table for table in tables if any(table.rows)]


def read_pipe_table(lines: Sequence[str]) -> Rows:
    """Reads the lines of a Markdown pipe table. Each row keeps all its cells, so rows may be ragged."""
    header, _delimiter, *body = lines
    rows = []
    for line in [header, *body]:
        texts = escapedSplit(_OUTER_PIPE.sub("", line.strip()))
        rows.append([Cell(_plain_cell_text(text)) for text in texts])
    return rows


def read_chart(source: str) -> Rows | None:
    """Reads lines of values with `|` between them. Returns None if the text is something else."""
    lines = [line.strip() for line in source.splitlines() if not _BLANK_OR_DELIMITER_ROW.fullmatch(line)]
    if not lines or not all("|" in line for line in lines):
        return None
    if all(line.startswith("|") and line.endswith("|") for line in lines):
        lines = [line[1:-1] for line in lines]
    return [[Cell(value.strip()) for value in line.split("|")] for line in lines]


def _plain_cell_text(markdown: str) -> str:
    text = _ESCAPE_OR_BOLD.sub(r"\g<escaped>", markdown.strip())
    return html.unescape(text)


def _read_html_table(source: str) -> HtmlTable:
    source = _TRUNCATED_TAG.sub("", source)
    builder = _TableBuilder()
    position = 0
    for tag in filter(_is_real_tag, _TAG.finditer(source)):
        builder.add_text(source[position : tag.start()])
        builder.add_tag(tag["name"].lower(), tag["attributes"] or "", closing=bool(tag["slash"]))
        position = tag.end()
    builder.add_text(source[position:])
    return builder.table()


def _is_real_tag(tag: re.Match[str]) -> bool:
    """Tells a tag from text that stands between the signs for less and greater."""
    attributes = tag["attributes"] or ""
    if tag["name"].lower() in _STRUCTURE_TAGS and "=" in attributes:
        return True  # These names are no variables, so any attribute will do.
    is_bare = not attributes.removesuffix("/").strip()
    return is_bare or _ATTRIBUTE.search(attributes) is not None


class _TableBuilder:
    """Collects a table from its tags and texts, given in order. A nested table becomes its cell's text."""

    def __init__(self) -> None:
        self._rows: Rows = []
        # Two cells that are in no row collect the text outside the table's cells.
        self._before = Cell()
        self._after = Cell()
        self._current = self._before
        self._open_tables = 0

    def add_text(self, text: str) -> None:
        self._current.text += html.unescape(text)

    def add_tag(self, name: str, attributes: str, *, closing: bool) -> None:
        # Both tags of a nested table belong to it, so the count is read before and after the tag.
        was_nested = self._open_tables > 1
        if name == "table":
            self._open_tables += -1 if closing else 1
        is_nested = was_nested or self._open_tables > 1

        if name in _TAGS_WITHIN_WORDS:
            return
        if name in INLINE_TAGS:
            self._current.text += f"</{name}>" if closing else f"<{name}>"
        elif name in _TAGS_BETWEEN_WORDS or is_nested:
            self._current.text += " "
        elif name in ("td", "th") and not closing:
            self._start_cell(attributes, header=name == "th")
        else:
            if name == "tr" and not closing:
                self._rows.append([])
            self._leave_cell()

    def table(self) -> HtmlTable:
        text_before = " ".join(self._before.text.split())
        text_after = " ".join(self._after.text.split())
        return HtmlTable(text_before, self._rows, text_after)

    def _start_cell(self, attributes: str, *, header: bool) -> None:
        rows = _read_span("rowspan", attributes)
        columns = _read_span("colspan", attributes)
        self._current = Cell("", rows, columns, header)
        if not self._rows:
            self._rows.append([])
        self._rows[-1].append(self._current)

    def _leave_cell(self) -> None:
        has_cells = any(self._rows)
        self._current = self._after if has_cells else self._before
        self._current.text += " "


def _read_span(name: str, attributes: str) -> int:
    """Returns the value of the attribute `rowspan` or `colspan`, limited to what makes sense."""
    match = re.search(rf"\b{name}\s*=\s*[\"']?([0-9]{{1,9}})", attributes, re.IGNORECASE)
    if match is None:
        return 1
    return min(max(int(match[1]), 1), _MAX_SPAN)
