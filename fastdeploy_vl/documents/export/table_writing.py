"""Writes tables for Markdown, as pipe tables where possible and otherwise as plain HTML."""

from fastdeploy_vl.core.tables import Cell, Rows, as_html, one_line
from fastdeploy_vl.documents.export.prose import escape_outside_math, with_dollar_math, with_plain_signs
from fastdeploy_vl.documents.export.safety import safe_inline, safe_text
from fastdeploy_vl.documents.export.table_reading import read_chart, read_html_tables

# The body of a wider pipe table is not padded, or one huge row would make every other row huge.
_MAX_PADDED_COLUMNS = 100


def table_markdown(source: str, *, printed: bool = False) -> str | None:
    """Rewrites a model's HTML tables and the text around them. Returns None if there is no cell."""
    tables = read_html_tables(source)
    if not tables:
        return None
    blocks = []
    for table in tables:
        blocks.append(_inline_markdown(table.text_before))
        blocks.append(rows_markdown(table.rows, printed=printed))
        blocks.append(_inline_markdown(table.text_after))
    return "\n\n".join(block for block in blocks if block)


def chart_markdown(source: str) -> str | None:
    """Writes a chart's values as a pipe table. Returns None if the text is not rows of values."""
    rows = read_chart(source)
    return _pipe_table(rows) if rows else None


def rows_markdown(rows: Rows, *, printed: bool = False) -> str:
    """Writes a pipe table, or HTML if the table has spans or more than one header row.

    `printed` says that the cells hold a PDF's words, in which no sign is Markdown.
    """
    has_spans = any(cell.rows > 1 or cell.columns > 1 for row in rows for cell in row)
    has_more_headers = any(len(row) > 1 and all(cell.header for cell in row) for row in rows[1:])
    if has_spans or has_more_headers:
        return as_html(rows, _finish_html_cell)
    if printed:
        rows = [[Cell(escape_outside_math(cell.text)) for cell in row] for row in rows]
    return _pipe_table(rows)


def _finish_html_cell(text: str) -> str:
    return safe_text(with_dollar_math(text))


def _inline_markdown(text: str) -> str:
    return safe_inline(with_plain_signs(text))


def _pipe_table(rows: Rows) -> str:
    """Writes a pipe table. The first row becomes the header, which such a table must have."""
    texts = [[_pipe_cell(cell.text) for cell in row] for row in rows if row]
    width = max(len(row) for row in texts)
    header, *body = texts
    if width <= _MAX_PADDED_COLUMNS:
        body = [_pad(row, width) for row in body]
    lines = [_pad(header, width), ["---"] * width, *body]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _pipe_cell(text: str) -> str:
    return _inline_markdown(one_line(text)).replace("|", "\\|")


def _pad(row: list[str], width: int) -> list[str]:
    return row + [""] * (width - len(row))
