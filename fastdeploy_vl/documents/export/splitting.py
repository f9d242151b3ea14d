"""Cuts an element's text into its tables and the text around them."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from markdown_it import MarkdownIt

from fastdeploy_vl.core.elements import TABLE, TEXT
from fastdeploy_vl.core.tables import Cell, Rows
from fastdeploy_vl.documents.export.table_reading import (
    read_html_tables,
    read_pipe_table,
    split_at_html_tables,
)
from fastdeploy_vl.documents.export.table_writing import rows_markdown
from fastdeploy_vl.models.otsl import otsl_to_html

MARKDOWN_PARSER = MarkdownIt("commonmark").enable("table")

_TABLE_MARKUP = re.compile(r"\||<table", re.IGNORECASE)
_LINE_BREAK = re.compile(r"\r\n|\r|\n")  # The Markdown parser counts lines by these alone.


class Segment(NamedTuple):
    """A stretch of an element's text."""

    text: str
    rows: Rows | None = None  # These are set if the text is one table and nothing else.


def split_element(category: str, text: str, *, printed: bool = False) -> list[Segment]:
    """Returns the segments of an element's text, some of which may be blank.

    A model without layout detection writes a whole page as one text, with the tables inside it.
    Text that is `printed`, which was written from a PDF's words, has none.
    """
    if category == TABLE:
        return [Segment(text, _read_sole_table(text))]
    may_have_code = "```" in text
    if category != TEXT or printed or may_have_code or not _TABLE_MARKUP.search(text):
        return [Segment(text)]

    segments = []
    for piece, is_table in split_at_html_tables(text):
        if is_table:
            segments.append(Segment(piece, _read_sole_table(piece)))
        else:
            segments.extend(_split_at_pipe_tables(piece))
    return segments


def _read_sole_table(text: str) -> Rows | None:
    """Returns the rows, from the first that has a cell, if the text is one table and nothing else."""
    tables = read_html_tables(otsl_to_html(text))
    if len(tables) != 1:
        return None
    [table] = tables
    if table.text_before or table.text_after:
        return None
    return list(itertools.dropwhile(lambda row: not row, table.rows))


def _split_at_pipe_tables(text: str) -> Iterator[Segment]:
    """Cuts a text around its pipe tables, except those inside a list or a quotation."""
    lines = _LINE_BREAK.split(text)
    next_line = 0
    for token in MARKDOWN_PARSER.parse(text):
        if token.type == "table_open" and token.level == 0 and token.map:
            start, end = token.map
            yield Segment("\n".join(lines[next_line:start]))
            yield _pipe_table_segment(lines[start:end])
            next_line = end
    yield Segment("\n".join(lines[next_line:]))


def _pipe_table_segment(lines: Sequence[str]) -> Segment:
    rows = read_pipe_table(lines)
    header_width = len(rows[0])
    width = max(len(row) for row in rows)
    for row in rows:
        row.extend([Cell() for _ in range(width - len(row))])
    if width > header_width:
        # Renderers drop the cells beyond the header's, so the table is written again with a wider header.
        return Segment(rows_markdown(rows), rows)
    return Segment("\n".join(lines), rows)
