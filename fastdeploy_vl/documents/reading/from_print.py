"""Reads a page by the layout that its PDF shows. The model gets only the blocks that are in doubt."""

from collections.abc import Sequence
from dataclasses import replace

from fastdeploy_vl.core.elements import Element
from fastdeploy_vl.core.tables import Cell, as_html
from fastdeploy_vl.documents.backends.asking import Asker
from fastdeploy_vl.documents.reading.audit.report import audit
from fastdeploy_vl.documents.reading.draft import Draft, Sheet
from fastdeploy_vl.documents.reading.layout.block import Block, NotPlain
from fastdeploy_vl.documents.reading.merging.leftovers import Placed
from fastdeploy_vl.documents.reading.merging.writing import ElementWriter, with_asides_outside
from fastdeploy_vl.documents.reading.regions import read_regions
from fastdeploy_vl.documents.reading.scans.rereading import read_uncovered_ink
from fastdeploy_vl.documents.reading.scans.uncovered import uncovered
from fastdeploy_vl.documents.records import Cause, PageResult, Reader


def read_plain_page(sheet: Sheet, blocks: Sequence[Block]) -> PageResult:
    """Reads a page of which no block is in doubt. It raises `NotPlain` if the result fails the audit."""
    draft = Draft(sheet)
    draft.elements = _written(blocks, {}, sheet)
    if uncovered(draft, max_area=float("inf")):
        raise NotPlain("some lettering is no text of the PDF")
    return _audited(draft, Reader.PDF)


def read_with_regions(sheet: Sheet, blocks: Sequence[Block], asker: Asker) -> PageResult:
    """Has the model read the blocks in doubt. It raises `NotPlain` if the result fails the audit."""
    draft = Draft(sheet, asker)
    regions = [block for block in blocks if block.doubt]
    readings = dict(zip(regions, read_regions(regions, draft), strict=True))
    draft.elements = _written(blocks, readings, sheet)
    return _audited(read_uncovered_ink(draft), Reader.BOTH)


def _written(blocks: Sequence[Block], readings: dict[Block, list[Element]], sheet: Sheet) -> list[Element]:
    writer = ElementWriter(sheet, sheet.flow)
    elements = []
    for block in blocks:
        if block.doubt:
            elements += readings[block]
        else:
            elements += writer.write(Placed(_blank_element(block), block.lines, block.box))
    return with_asides_outside(elements, sheet.page.box)


def _blank_element(block: Block) -> Element:
    """Gives what stands in for a model's reading of a block. It has no text but a table's known cells."""
    text = as_html([[Cell(cell) for cell in block.cells]]) if block.cells else ""
    return Element(block.category, text, block.box)


def _audited(draft: Draft, reader: Reader) -> PageResult:
    result = audit(draft)
    for doubt in result.doubts:
        if doubt.cause is not Cause.SOURCE:  # The model cannot see what could not be drawn either.
            raise NotPlain(doubt.message)
    return replace(result, read_by=reader)
