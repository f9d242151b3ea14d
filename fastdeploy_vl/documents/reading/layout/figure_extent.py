"""Finds the whole extent of a drawn figure, whose curves, boxes, arrows and axes are separate things."""

from collections.abc import Sequence

import numpy as np

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.elements import Box, around
from fastdeploy_vl.documents.reading.captions import is_caption
from fastdeploy_vl.documents.reading.draft import Sheet

_MAX_PART_GAP = 2.5  # The parts of one figure lie within this many ems of each other.
_MAX_OVERLAP = 0.3  # A figure may reach this many ems into the box of the text beside it.
_MIN_PROSE_WIDTH = 15  # A line of running text is at least this many ems wide,
_MIN_PROSE_SIZE = 0.85  # and has at least this share of the body's size.


class FigureExtents:
    """Grows a figure over everything that is drawn near it, but never over prose, a caption or a table."""

    def __init__(self, sheet: Sheet, parts: Sequence[Box], tables: Sequence[Box]) -> None:
        self._em = sheet.body_size
        self._parts = np.array(parts).reshape(-1, 4)
        texts = [
            line.box
            for line in sheet.lines
            if is_caption(line)
            or (line.width >= _MIN_PROSE_WIDTH * self._em and line.size >= _MIN_PROSE_SIZE * self._em)
        ]
        self._barriers = np.array([*texts, *tables]).reshape(-1, 4)

    def grown(self, box: Box) -> Box | None:
        """Gives the figure that a box is part of, or None if the box itself covers a barrier."""
        if self._is_barred(box):
            return None
        untried = self._parts
        while True:
            is_near = _overlaps(untried, box) > -_MAX_PART_GAP * self._em
            if not is_near.any():
                return box
            for part in untried[is_near].tolist():
                wider = around([box, part])
                if wider != box and not self._is_barred(wider):
                    box = wider
            untried = untried[~is_near]

    def _is_barred(self, box: Box) -> bool:
        return bool((_overlaps(self._barriers, box) > _MAX_OVERLAP * self._em).any())


def _overlaps(boxes: Array, box: Box) -> Array:
    """Gives by how many pixels each box reaches into another. A gap between them is negative."""
    from_start = boxes[:, 2:] - box[:2]
    from_end = box[2:] - boxes[:, :2]
    overlaps: Array = np.minimum(from_start, from_end).min(axis=1)
    return overlaps
