"""Turns pages into a run of blocks, whose paragraphs and tables go on across page breaks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from fastdeploy_vl.core.elements import CHART, LIST_ITEM, MARGINS, TABLE, TEXT, Box, Element
from fastdeploy_vl.core.tables import Rows
from fastdeploy_vl.documents.export.asides import is_aside
from fastdeploy_vl.documents.export.markdown import block_markdown, picture_link
from fastdeploy_vl.documents.export.prose_joining import join_prose
from fastdeploy_vl.documents.export.splitting import split_element
from fastdeploy_vl.documents.export.table_joining import continuation_rows
from fastdeploy_vl.documents.export.table_reading import read_chart, read_html_tables
from fastdeploy_vl.documents.export.table_writing import rows_markdown
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.models.otsl import otsl_to_html

# This is the category of a comment that the export adds, and that is no part of the document's text.
NOTICE = "Notice"

Place = tuple[int, Box | None]  # A page number, and a box on that page.
PicturePaths = Mapping[tuple[int, int], str]  # The keys are a page number, and an element's index there.

NO_PICTURES: PicturePaths = MappingProxyType({})


@dataclass
class Block:
    """A paragraph, table, formula or picture, which may stretch over several pages."""

    category: str
    parts: list[str]  # Prose has one part for each page. Any other block has its first page's text only.
    places: list[Place]  # There is one for each page.
    picture: str | None = None  # This is the relative path of the block's picture file.
    rows: Rows | None = None  # These are set if the block is one table and nothing else.
    doubtful: bool = False

    def markdown(self) -> str:
        """Returns the block as harmless Markdown."""
        if self.category == NOTICE:
            return self.parts[0]
        if self.rows and len(self.places) > 1:
            return rows_markdown(self.rows)
        pieces = []
        if self.picture:
            pieces.append(picture_link(self.picture))
        text = block_markdown(self.category, "".join(self.parts))
        if text:
            pieces.append(text)
        return "\n\n".join(pieces)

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


def blocks_of(
    pages: Iterable[PageResult], *, margins: bool, markers: bool = False, pictures: PicturePaths = NO_PICTURES
) -> Iterator[Block]:
    """Yields the blocks of a document's pages.

    `margins` keeps running headers and footers, and `markers` adds a comment with each page's number.
    """
    for block in _joined_blocks(pages, markers, pictures):
        if margins or block.category not in MARGINS:
            yield block


def markdown_of(blocks: Iterable[Block]) -> Iterator[str]:
    """Yields a document's Markdown piece by piece, with a blank line between blocks."""
    separator = ""
    for block in blocks:
        text = block.markdown().strip("\n")
        if text:
            yield f"{separator}{text}\n"
            separator = "\n"


def page_markdown(page: PageResult, *, margins: bool) -> str:
    """Returns the Markdown that a document of this one page has, without its last line break."""
    if page.failed:
        return ""
    blocks = blocks_of([page], margins=margins)
    return "".join(markdown_of(blocks)).removesuffix("\n")


def _joined_blocks(pages: Iterable[PageResult], markers: bool, pictures: PicturePaths) -> Iterator[Block]:
    """Yields each block as soon as no later page can continue it."""
    # The first pending block is the one that the next page may continue. Asides and notices follow it.
    pending: list[Block] = []
    previous_number = 0
    for page in pages:
        number = page.number
        notices = _page_notices(number, marker=markers, failed=page.failed)
        blocks: list[Block] = []
        for index, element in enumerate(page.elements):
            blocks.extend(_element_blocks(element, number, pictures.get((number, index))))

        body = _body_indices(blocks)
        may_continue = pending and body and number == previous_number + 1
        if may_continue and _try_join(pending[0], blocks[body[0]]):
            del blocks[body[0]]
            body = _body_indices(blocks)
        else:
            yield from pending
            pending = []

        if body:
            last = body[-1]
            yield from pending + notices + blocks[:last]
            pending = blocks[last:]
        else:
            # A block that was just joined stays open, and may go on to a third page.
            pending = pending + notices + blocks
        previous_number = number
    yield from pending


def _page_notices(number: int, *, marker: bool, failed: bool) -> list[Block]:
    comments = []
    if marker:
        comments.append(f"<!-- page {number} -->")
    if failed:
        comments.append(f"<!-- page {number} could not be read -->")
    return [Block(NOTICE, [comment], [(number, None)]) for comment in comments]


def _element_blocks(element: Element, page_number: int, picture: str | None) -> Iterator[Block]:
    place = (page_number, element.box)
    for segment in split_element(element.category, element.text.strip()):
        text = segment.text.strip()
        if text or picture:
            yield Block(element.category, [text], [place], picture, segment.rows, bool(element.doubt))


def _body_indices(blocks: Sequence[Block]) -> list[int]:
    """Returns the positions of the blocks that are not asides."""
    return [
        index
        for index, block in enumerate(blocks)
        if not is_aside(block.category, block.parts[0], is_table=bool(block.rows))
    ]


def _try_join(block: Block, next_block: Block) -> bool:
    """Appends `next_block` to `block` if it is that block's continuation, and tells whether it was."""
    if block.rows and next_block.rows:
        added_rows = continuation_rows(block.rows, next_block.rows)
        if added_rows is None:
            return False
        block.rows += added_rows
    elif _may_be_one_paragraph(block, next_block):
        halves = join_prose(block.parts[-1], next_block.parts[0], in_list=block.category == LIST_ITEM)
        if halves is None:
            return False
        first_half, second_half = halves
        block.parts[-1] = first_half
        block.parts.append(second_half)
    else:
        return False
    block.places += next_block.places
    block.doubtful = block.doubtful or next_block.doubtful
    return True


def _may_be_one_paragraph(block: Block, next_block: Block) -> bool:
    if block.rows or next_block.rows:
        return False
    return block.category in (TEXT, LIST_ITEM) and next_block.category == TEXT
