"""Writes an element's text as Markdown."""

import urllib.parse

from fastdeploy_vl.core.elements import CHART, FORMULA, TABLE
from fastdeploy_vl.documents.export.formulas import formula_markdown
from fastdeploy_vl.documents.export.prose import prose_markdown
from fastdeploy_vl.documents.export.safety import has_code_block, safe_markdown
from fastdeploy_vl.documents.export.table_reading import split_at_html_tables
from fastdeploy_vl.documents.export.table_writing import chart_markdown, table_markdown
from fastdeploy_vl.models.otsl import otsl_to_html


def picture_link(path: str) -> str:
    """Returns the Markdown that shows the picture at a relative path."""
    url = urllib.parse.quote(path, errors="surrogateescape")
    return f"![]({url})"


def block_markdown(category: str, text: str, *, printed: bool = False) -> str:
    """Returns harmless Markdown for the text of an element of the given category.

    `printed` says that the text was written from a PDF's words, so its markup and its escapes are meant.
    """
    if category == FORMULA:
        return formula_markdown(text)
    if category in (TABLE, CHART):
        table = table_markdown(otsl_to_html(text), printed=printed)
        if not table and category == CHART:
            table = chart_markdown(text)
        if table:
            return table
    return _text_markdown(text, printed)


def _text_markdown(text: str, printed: bool) -> str:
    """Writes running text, which may have code blocks or HTML tables in it."""
    # Near a fence, what looks like a table or like math may be code, which must not be rewritten.
    if has_code_block(text):
        return safe_markdown(text)
    if printed or "```" in text:
        return prose_markdown(text, printed=printed)

    blocks = []
    for piece, is_table in split_at_html_tables(text):
        table = table_markdown(piece) if is_table else None
        blocks.append(table or prose_markdown(piece.strip()))
    return "\n\n".join(block for block in blocks if block)
