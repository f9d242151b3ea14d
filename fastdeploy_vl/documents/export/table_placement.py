"""Tells from their places on two pages whether two tables can be one."""

import enum

from fastdeploy_vl.core.elements import Box
from fastdeploy_vl.documents.export.asides import is_continuation_note
from fastdeploy_vl.documents.export.block import Block
from fastdeploy_vl.documents.records import PageResult

# A table that goes on has filled its page to this share of the height. A tall row may not fit the rest.
_MIN_FILLED_SHARE = 0.65
_MAX_START_SHARE = 0.35  # Its next part begins within this share of the height, below any letterhead.
# These are shares of the page's width. Without rules, a table's box and columns vary with its cells' text.
_MAX_WIDTH_DIFFERENCE = 0.06
_MAX_EDGE_DIFFERENCE = 0.03


class TablePlacement(enum.Enum):
    """Tells from their places whether a page's last table may go on in the next page's first."""

    APART = enum.auto()  # There was room left, so no page break came between them.
    OTHER_COLUMNS = enum.auto()  # They meet at the page break, but differ in width or in their columns.
    MAY_GO_ON = enum.auto()  # Nothing speaks against it, which is also so if the places are unknown.


def placement_of(table: Block, page: PageResult, next_table: Block, next_page: PageResult) -> TablePlacement:
    """Compares the last table of `page` with the first table of `next_page`."""
    _, box = table.places[-1]
    _, next_box = next_table.places[0]
    width, height = page.size
    _, next_height = next_page.size
    if box is None or next_box is None or not height or not next_height:
        return TablePlacement.MAY_GO_ON
    if _has_note(page, top=box[3], bottom=height) or _has_note(next_page, top=0, bottom=next_box[1]):
        return TablePlacement.MAY_GO_ON

    if _filled_height(page, box) < _MIN_FILLED_SHARE * height or next_box[1] > _MAX_START_SHARE * next_height:
        return TablePlacement.APART

    edges = _column_edges(page, box)
    next_edges = _column_edges(next_page, next_box)
    if edges and len(edges) == len(next_edges):
        differences = [abs(edge - next_edge) for edge, next_edge in zip(edges, next_edges, strict=True)]
        is_alike = max(differences) <= _MAX_EDGE_DIFFERENCE * width
    else:
        is_alike = abs((box[2] - box[0]) - (next_box[2] - next_box[0])) <= _MAX_WIDTH_DIFFERENCE * width
    return TablePlacement.MAY_GO_ON if is_alike else TablePlacement.OTHER_COLUMNS


def _has_note(page: PageResult, *, top: int, bottom: int) -> bool:
    """Tells whether a note such as "(continued)" stands between two heights of a page."""
    for element in page.elements:
        is_between = element.box and top <= (element.box[1] + element.box[3]) / 2 <= bottom
        if is_between and is_continuation_note(element.text):
            return True
    return False


def _filled_height(page: PageResult, table_box: Box) -> int:
    """Returns the table's bottom plus the height of the footnotes, which take room from it."""
    boxes = [element.box for element in page.elements if element.category == "Footnote" and element.box]
    return table_box[3] + sum(bottom - top for _, top, _, bottom in boxes)


def _column_edges(page: PageResult, table_box: Box) -> list[int]:
    """Measures a table's columns from its own left side, since odd and even pages have other margins."""
    for element in page.elements:
        if element.box == table_box and element.typeset:
            return [edge - table_box[0] for edge in element.typeset.column_edges]
    return []
