"""Ink near an element's words that is no word of the PDF, such as handwriting or lettering in outlines.

Text that the PDF lacks is kept only where there is such ink. Anywhere else the model has invented it.
"""

from collections.abc import Sequence

import numpy as np

from fastdeploy_vl.core.elements import Box, around
from fastdeploy_vl.documents.reading.ink import geometry
from fastdeploy_vl.documents.reading.ink.finding import MAX_LETTERS_PER_EXTENT, Ink, extent
from fastdeploy_vl.documents.reading.lines import Line, box_of
from fastdeploy_vl.documents.sources.printed import Word

_MAX_MARK_HEIGHT = 2.5  # A higher mark, in ems, is a drawing and no letter.


class SpareInk:
    """The spare ink within one element."""

    def __init__(self, ink: Ink, lines: Sequence[Line], box: Box | None) -> None:
        region = around([box_of(lines), box]) if box else box_of(lines)
        heights = (ink.strays[:, 3] - ink.strays[:, 1]) / lines[0].size
        strays = ink.strays[heights <= _MAX_MARK_HEIGHT]
        marks = np.vstack([ink.lines, strays])
        self._marks = marks[geometry.centred_in(marks, [region]).any(1)]
        self.used: list[Box] = []  # The model's text for these boxes was kept.

    @property
    def boxes(self) -> list[Box]:
        return [(left, top, right, bottom) for left, top, right, bottom in self._marks.tolist()]

    def between(self, before: Word | None, after: Word | None, letters: int) -> bool:
        """Tells whether ink for this many letters lies between two words, and then notes it as read."""
        left, top, right, bottom = self._marks.T
        middle = (top + bottom) / 2
        is_between = np.ones(len(self._marks), bool)
        if before:
            is_level = (top < before.box[3]) & (bottom > before.box[1])
            is_between &= np.where(is_level, left >= before.box[0], middle > before.box[3])
        if after:
            is_level = (top < after.box[3]) & (bottom > after.box[1])
            is_between &= np.where(is_level, right <= after.box[2], middle < after.box[1])

        marks = self._marks[is_between]
        if letters > MAX_LETTERS_PER_EXTENT * extent(marks):
            return False
        self.used.append(geometry.bounds(marks))
        return True
