"""Finds the lines that stand apart at a page's top or bottom, where running heads are printed."""

from fastdeploy_vl.core.elements import HEADINGS, MARGINS, TEXT, Box
from fastdeploy_vl.documents.records import PageResult

# A running head lies within this share of the page's height from its edge, which is a margin of 36 mm on A4.
_MARGIN_SHARE = 0.12
_MAX_LINE_HEIGHT_SHARE = 0.035  # This share of the page's height holds two lines of small type.
_MAX_LINE_CHARACTERS = 150  # This many fit across a page in small type.
# The body is at least this many of the line's heights away. A paragraph's own lines are closer.
_MIN_GAP_HEIGHTS = 0.6

_LINE_CATEGORIES = (TEXT, *HEADINGS, *MARGINS)


def edge_lines(page: PageResult) -> set[int]:
    """Returns the indices of the short lines in a page's outermost rows, apart from its body."""
    _, height = page.size
    if not height:
        return set()
    # The model's own headers and footers do not keep a line from being outermost.
    boxes = {
        index: element.box
        for index, element in enumerate(page.elements)
        if element.box and element.text and element.category not in MARGINS
    }
    upside_down = {
        index: (left, height - bottom, right, height - top)
        for index, (left, top, right, bottom) in boxes.items()
    }
    return _top_row(page, boxes) | _top_row(page, upside_down)


def share_a_row(one: Box, other: Box) -> bool:
    """Tells whether the middle of either box is level with the other box."""
    one_middle = (one[1] + one[3]) / 2
    other_middle = (other[1] + other[3]) / 2
    return other[1] <= one_middle <= other[3] or one[1] <= other_middle <= one[3]


def _top_row(page: PageResult, boxes: dict[int, Box]) -> set[int]:
    if not boxes:
        return set()
    highest = min(boxes.values(), key=lambda box: box[1])
    row = {index for index, box in boxes.items() if share_a_row(box, highest)}
    body_tops = [box[1] for index, box in boxes.items() if index not in row]
    if not body_tops or not all(_is_line_in_margin(page, index, boxes[index]) for index in row):
        return set()
    gap = min(body_tops) - highest[3]
    return row if gap >= _MIN_GAP_HEIGHTS * (highest[3] - highest[1]) else set()


def _is_line_in_margin(page: PageResult, index: int, box: Box) -> bool:
    element = page.elements[index]
    _, height = page.size
    _, top, _, bottom = box
    if element.category not in _LINE_CATEGORIES or len(element.text) > _MAX_LINE_CHARACTERS:
        return False
    return bottom <= _MARGIN_SHARE * height and bottom - top <= _MAX_LINE_HEIGHT_SHARE * height
