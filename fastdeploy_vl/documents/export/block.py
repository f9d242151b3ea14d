"""The record that Markdown, chunks and tables are made from."""

from dataclasses import dataclass

from fastdeploy_vl.core.elements import CHART, TABLE, Box, Size, Typeset
from fastdeploy_vl.core.tables import Rows
from fastdeploy_vl.documents.export.markdown import block_markdown, picture_link
from fastdeploy_vl.documents.export.table_reading import read_chart, read_html_tables
from fastdeploy_vl.documents.export.table_writing import rows_markdown
from fastdeploy_vl.models.otsl import otsl_to_html

# This is the category of a comment that the export adds, and that is no part of the document's text.
NOTICE = "Notice"

Place = tuple[int, Box | None]  # A page number, and a box on that page.


@dataclass
class Block:
    """A paragraph, table, formula or picture, which may stretch over several columns and pages."""

    category: str
    parts: list[str]  # Prose has one part for each place. Any other block has its first page's text only.
    places: list[Place]  # There is one for each column or page.
    picture: str | None = None  # This is the relative path of the block's picture file.
    rows: Rows | None = None  # These are set if the block is one table and nothing else.
    doubtful: bool = False
    typeset: Typeset | None = None  # This is set if the text was written from a PDF's words.
    page_size: Size = (0, 0)  # This is the size of its first page, if that is known.
    column: Box | None = None  # This box is around the column of text in which the block begins.
    is_aside: bool = False  # It may stand between the halves of a paragraph, a table or a list.
    indent: int = 0  # Inside a list, this many spaces go before each of its lines.
    is_list_item: bool = False
    is_tight: bool = False  # It needs no blank line after the list item before it.

    def markdown(self) -> str:
        """Returns the block as harmless Markdown, without its indentation."""
        if self.category == NOTICE:
            return self.parts[0]
        printed = self.typeset is not None
        if self.rows and len(self.places) > 1:
            return rows_markdown(self.rows, printed=printed)
        pieces = []
        if self.picture:
            pieces.append(picture_link(self.picture))
        text = block_markdown(self.category, "".join(self.parts), printed=printed)
        if text:
            pieces.append(text)
        return "\n\n".join(pieces)

    def separator_after(self, previous: "Block") -> str:
        """Returns the line breaks that go between the previous block and this one."""
        return "\n" if self.is_tight and previous.is_list_item and previous is not self else "\n\n"

    def tables(self) -> list[Rows]:
        """Returns the rows of each table in the block. A chart's values count as a table."""
        if self.rows:
            return [self.rows]
        if self.category not in (TABLE, CHART):
            return []
        html_tables = read_html_tables(otsl_to_html(self.parts[0]))
        if html_tables:
            return [table.rows for table in html_tables]
        chart = read_chart(self.parts[0])
        return [chart] if chart else []
