"""Turns pages into a run of blocks, whose paragraphs, tables and lists go on across columns and pages.

An aside is a block that may stand between the halves of another, such as a footer or a footnote. All other
blocks are the body. A notice is an HTML comment that gives a page's number, or says that it failed.
"""

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType

from fastdeploy_vl.core.elements import LIST_ITEM, MARGINS, TEXT
from fastdeploy_vl.documents.export.asides import is_aside
from fastdeploy_vl.documents.export.block import NOTICE, Block
from fastdeploy_vl.documents.export.columns import set_columns, starts_next_column
from fastdeploy_vl.documents.export.lists import with_nested_lists
from fastdeploy_vl.documents.export.prose_joining import ends_mid_sentence, join_prose
from fastdeploy_vl.documents.export.splitting import split_element
from fastdeploy_vl.documents.export.table_joining import continuation_rows
from fastdeploy_vl.documents.export.table_placement import placement_of
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.documents.structure.document import Survey
from fastdeploy_vl.documents.structure.edges import edge_lines
from fastdeploy_vl.documents.structure.spelling import Spelling

PicturePaths = Mapping[tuple[int, int], str]  # The keys are a page number, and an element's index there.

NO_PICTURES: PicturePaths = MappingProxyType({})


def blocks_of(
    pages: Iterable[PageResult],
    *,
    margins: bool,
    markers: bool = False,
    pictures: PicturePaths = NO_PICTURES,
    spelling: Spelling | None = None,
) -> Iterator[Block]:
    """Yields the blocks of a document's pages.

    `margins` keeps running headers and footers, and `markers` adds a comment with each page's number.
    `spelling` decides whether a word that a page break divides keeps its hyphen.
    """
    blocks = _joined_blocks(pages, markers, pictures, spelling or Spelling())
    return with_nested_lists(block for block in blocks if margins or block.category not in MARGINS)


def markdown_of(blocks: Iterable[Block]) -> Iterator[str]:
    """Yields a document's Markdown piece by piece. A blank line parts all blocks but a tight list's items."""
    previous = None
    for block in blocks:
        text = block.markdown().strip("\n")
        if not text:
            continue
        if previous:
            yield block.separator_after(previous)
        yield textwrap.indent(text, " " * block.indent)
        previous = block
    if previous:
        yield "\n"


def document_blocks(pages: Sequence[PageResult], *, margins: bool) -> list[Block]:
    """Returns the blocks of pages as they were read, with the structure that they show together."""
    survey = Survey(pages)
    return list(blocks_of(survey.structured(pages), margins=margins, spelling=survey.spelling))


def page_markdown(page: PageResult, *, margins: bool, spelling: Spelling | None = None) -> str:
    """Returns one page's Markdown, without its last line break.

    The page is taken as it is: unlike `document_blocks`, this does not work out running heads or heading
    levels.
    """
    if page.failed:
        return ""
    blocks = blocks_of([page], margins=margins, spelling=spelling)
    return "".join(markdown_of(blocks)).removesuffix("\n")


def _joined_blocks(
    pages: Iterable[PageResult], markers: bool, pictures: PicturePaths, spelling: Spelling
) -> Iterator[Block]:
    """Yields each block as soon as no later page can continue it."""
    # The first pending block is the one that the next page may continue. Asides and notices follow it.
    pending: list[Block] = []
    previous: PageResult | None = None
    for page in pages:
        notices = _page_notices(page.number, marker=markers, failed=page.failed)
        blocks = _join_columns(_page_blocks(page, pictures), spelling)

        body = _body_indices(blocks)
        is_joined = False
        if pending and body and previous and page.number == previous.number + 1:
            block = pending[0]
            next_block = blocks[body[0]]
            if block.rows and next_block.rows:
                is_joined = _try_join_tables(block, previous, next_block, page)
            else:
                is_joined = _try_join_prose(block, next_block, spelling)
        if is_joined:
            del blocks[body[0]]
            body = _body_indices(blocks)
        else:
            yield from pending
            pending = []

        if body:
            last = body[-1]
            yield from pending + notices + blocks[:last]
            pending = blocks[last:]
        elif pending:
            # A block that was just joined stays open, and may go on to a third page.
            pending.extend(notices + blocks)
        else:
            yield from notices + blocks
        previous = page
    yield from pending


def _page_notices(number: int, *, marker: bool, failed: bool) -> list[Block]:
    comments = []
    if marker:
        comments.append(f"<!-- page {number} -->")
    if failed:
        comments.append(f"<!-- page {number} could not be read -->")
    return [Block(NOTICE, [comment], [(number, None)], is_aside=True) for comment in comments]


def _page_blocks(page: PageResult, pictures: PicturePaths) -> list[Block]:
    blocks = []
    at_edge = edge_lines(page)
    for index, element in enumerate(page.elements):
        picture = pictures.get((page.number, index))
        for segment in split_element(
            element.category, element.text.strip(), printed=element.typeset is not None
        ):
            text = segment.text.strip()
            if not text and not picture:
                continue
            block = Block(
                element.category,
                parts=[text],
                places=[(page.number, element.box)],
                picture=picture,
                rows=segment.rows,
                doubtful=bool(element.doubt),
                typeset=element.typeset,
                page_size=page.size,
                is_aside=is_aside(
                    element.category, text, is_table=bool(segment.rows), at_edge=index in at_edge
                ),
            )
            blocks.append(block)
    set_columns(blocks)
    return blocks


def _body_indices(blocks: Sequence[Block]) -> list[int]:
    """Returns the positions of the blocks that are not asides."""
    return [index for index, block in enumerate(blocks) if not block.is_aside]


def _join_columns(blocks: Sequence[Block], spelling: Spelling) -> list[Block]:
    """Joins the paragraphs of one page that go on in the next column. What stood between follows them."""
    joined = []
    last_body: Block | None = None
    for block in blocks:
        if last_body and _may_go_on_in(last_body, block) and _try_join_prose(last_body, block, spelling):
            continue
        joined.append(block)
        if not block.is_aside:
            last_body = block
    return joined


def _may_go_on_in(block: Block, next_block: Block) -> bool:
    """Tells whether a block breaks off at the foot of its column, and the other begins the next."""
    _, box = block.places[-1]
    _, next_box = next_block.places[0]
    if next_block.is_aside or box is None or next_box is None:
        return False
    return starts_next_column(box, next_box) and ends_mid_sentence(block.parts[-1], next_block.parts[0])


def _try_join_tables(block: Block, page: PageResult, next_block: Block, next_page: PageResult) -> bool:
    """Appends `next_block` to `block` if it is that table's continuation, and tells whether it was."""
    if not block.rows or not next_block.rows:
        return False
    placement = placement_of(block, page, next_block, next_page)
    added_rows = continuation_rows(block.rows, next_block.rows, placement)
    if added_rows is None:
        return False
    block.rows += added_rows
    _extend(block, next_block)
    return True


def _try_join_prose(block: Block, next_block: Block, spelling: Spelling) -> bool:
    """Appends `next_block` to `block` if it is that paragraph's continuation, and tells whether it was."""
    if block.rows or next_block.rows:
        return False
    if block.category not in (TEXT, LIST_ITEM) or next_block.category != TEXT:
        return False
    halves = join_prose(block.parts[-1], next_block.parts[0], spelling, in_list=block.category == LIST_ITEM)
    if halves is None:
        return False
    first_half, second_half = halves
    block.parts[-1] = first_half
    # The next block may itself have gone on in a second column.
    block.parts += [second_half, *next_block.parts[1:]]
    _extend(block, next_block)
    return True


def _extend(block: Block, next_block: Block) -> None:
    block.places += next_block.places
    block.doubtful = block.doubtful or next_block.doubtful
