"""Follows the reading order of a page from one column of text to the next."""

from collections.abc import Sequence

from fastdeploy_vl.core.elements import Box, around
from fastdeploy_vl.documents.export.block import Block


def starts_next_column(box: Box, next_box: Box) -> bool:
    """Tells whether `next_box` lies beside `box` and begins above it, as the top of the next column does."""
    left, top, right, _ = box
    next_left, next_top, next_right, _ = next_box
    is_beside = next_left >= right or next_right <= left
    return is_beside and next_top < top


def set_columns(blocks: Sequence[Block]) -> None:
    """Gives each of a page's blocks the box around its column. A column ends where the text jumps aside."""
    columns: list[list[tuple[Block, Box]]] = []
    previous_box = None
    for block in blocks:
        _, box = block.places[0]
        if box is None or block.is_aside:
            continue
        if previous_box is None or _jumps_aside(previous_box, box):
            columns.append([])
        columns[-1].append((block, box))
        previous_box = box

    for column in columns:
        column_box = around(box for _, box in column)
        for block, _ in column:
            block.column = column_box


def _jumps_aside(box: Box, next_box: Box) -> bool:
    left, top, right, bottom = box
    next_left, next_top, next_right, _ = next_box
    is_beside = next_left >= right or next_right <= left
    return is_beside and next_top < (top + bottom) / 2
