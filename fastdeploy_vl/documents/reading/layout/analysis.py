"""Divides a page into blocks. Each step takes its lines from those that the steps before it left."""

from collections.abc import Sequence

from fastdeploy_vl.core.elements import HEADER, area
from fastdeploy_vl.documents.reading.draft import Sheet
from fastdeploy_vl.documents.reading.layout.block import Block, NotPlain, lines_outside
from fastdeploy_vl.documents.reading.layout.code import code_blocks
from fastdeploy_vl.documents.reading.layout.doubts import check_characters, with_doubts
from fastdeploy_vl.documents.reading.layout.figures import Graphics
from fastdeploy_vl.documents.reading.layout.formulas import formula_blocks
from fastdeploy_vl.documents.reading.layout.margins import margin_blocks
from fastdeploy_vl.documents.reading.layout.order import in_page_order
from fastdeploy_vl.documents.reading.layout.paragraphs import paragraph_blocks
from fastdeploy_vl.documents.reading.layout.tables import aligned_table_blocks, ruled_table_blocks
from fastdeploy_vl.documents.reading.lines import Line, is_filler

# Beyond either limit, one reading of the whole page costs less than those of its regions.
_MAX_REGIONS = 6
_MAX_REGION_SHARE = 0.5  # This is a share of the page's area.

# A page with more lines is a map or a poster, and comparing them with each other would be slow.
_MAX_UNRULED_LINES = 3000  # These are outside its ruled tables,
_MAX_TEXT_LINES = 800  # and these outside all tables.


def layout_of(sheet: Sheet) -> list[Block]:
    """Gives the blocks of an upright page in reading order, or raises `NotPlain`."""
    check_characters(sheet)
    graphics = Graphics(sheet)
    lines = [line for line in sheet.lines if not all(map(is_filler, line.words))]

    tables = ruled_table_blocks(lines, sheet, graphics)
    body = tables + graphics.figure_blocks(lines_outside(tables, lines), tables)
    margins = margin_blocks(lines_outside(body, lines), sheet, tables)
    lines = lines_outside(margins, lines)
    _check_line_count(lines_outside(body, lines), _MAX_UNRULED_LINES)
    body += code_blocks(lines_outside(body, lines), sheet)
    body += formula_blocks(lines_outside(body, lines), sheet)
    body += aligned_table_blocks(lines_outside(body, lines), sheet)
    _check_line_count(lines_outside(body, lines), _MAX_TEXT_LINES)
    body += paragraph_blocks(lines_outside(body, lines), sheet, graphics.marks)

    body = in_page_order(with_doubts(body, sheet, graphics.marks), sheet)
    headers = [block for block in margins if block.category == HEADER]
    footers = [block for block in margins if block.category != HEADER]
    blocks = [*headers, *body, *footers]
    _check_cost(blocks, sheet)
    return blocks


def _check_line_count(lines: Sequence[Line], limit: int) -> None:
    if len(lines) > limit:
        raise NotPlain("the page has too many parts")


def _check_cost(blocks: Sequence[Block], sheet: Sheet) -> None:
    regions = [block for block in blocks if block.doubt]
    region_area = sum(area(region.box) for region in regions)
    if len(regions) > _MAX_REGIONS or region_area > _MAX_REGION_SHARE * area(sheet.page.box):
        largest = max(regions, key=lambda region: area(region.box))
        raise NotPlain(largest.doubt)
