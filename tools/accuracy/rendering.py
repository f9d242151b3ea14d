"""Renders Markdown to what a reader sees of it: plain text, and tables."""

import unicodedata
from dataclasses import dataclass
from html.parser import HTMLParser

from markdown_it import MarkdownIt

from tools.accuracy.grids import Cell, Grid

_ASCII_PUNCTUATION = {
    **dict.fromkeys(map(ord, "\u2018\u2019"), "'"),
    **dict.fromkeys(map(ord, "\u201c\u201d"), '"'),
    **dict.fromkeys(map(ord, "\u2011\u2013\u2014\u2212"), "-"),
}
_CELL_TAGS = ("td", "th")


@dataclass(frozen=True)
class Rendering:
    """A document's Markdown, with its normalized text and its tables."""

    markdown: str
    text: str
    tables: list[Grid]


def render(markdown: str) -> Rendering:
    """Renders CommonMark with pipe tables. Tables in HTML count too."""
    reader = _HtmlReader()
    reader.feed(MarkdownIt().enable("table").render(markdown))
    return Rendering(markdown, normalize("".join(reader.texts)), reader.tables)


def normalize(text: str) -> str:
    """Evens out ligatures, quotation marks, dashes and white space."""
    text = unicodedata.normalize("NFKC", text)
    text = text.translate(_ASCII_PUNCTUATION)
    return " ".join(text.split())


class _HtmlReader(HTMLParser):
    """Collects the text and the tables of an HTML fragment."""

    def __init__(self) -> None:
        super().__init__()
        self.texts: list[str] = []
        self.tables: list[Grid] = []
        self._row = -1
        self._open_cell: Cell | None = None

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "table":
            self.tables.append(Grid())
            self._row = -1
        elif tag == "tr":
            self._row += 1
        elif tag == "br":
            self.handle_data(" ")
        elif tag in _CELL_TAGS:
            self.texts.append(" ")
            if self.tables:
                self._start_cell(self.tables[-1], dict(attrs))

    def handle_endtag(self, tag: str) -> None:
        if tag in _CELL_TAGS:
            self._open_cell = None

    def handle_data(self, data: str) -> None:
        self.texts.append(data)
        if self._open_cell:
            self._open_cell.text += data

    def _start_cell(self, table: Grid, attributes: dict[str, str | None]) -> None:
        column = table.first_vacant_column(self._row)
        rows = range(self._row, self._row + _span(attributes.get("rowspan")))
        columns = range(column, column + _span(attributes.get("colspan")))
        self._open_cell = Cell()
        table.add(self._open_cell, rows, columns)


def _span(attribute: str | None) -> int:
    return int(attribute) if attribute and attribute.isdecimal() else 1
