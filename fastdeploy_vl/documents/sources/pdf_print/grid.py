"""Finds the things that lie near a box, in a time that does not grow with their number."""

from collections import defaultdict
from typing import Generic, TypeVar

from fastdeploy_vl.core.elements import Box, Size

Item = TypeVar("Item")

# The page's longer side is cut into this many squares, so that a square is about as high as a line of text.
_SQUARES_PER_SIDE = 64
# Only this many things in a square are found, the last ones, so that a heap of them takes linear time.
_MAX_PER_SQUARE = 48


class Grid(Generic[Item]):
    """A spatial hash of a page."""

    def __init__(self, page_size: Size) -> None:
        self._side = max(page_size) // _SQUARES_PER_SIDE + 1
        self._squares: dict[int, list[Item]] = defaultdict(list)

    def add(self, box: Box, item: Item) -> None:
        for square in self._squares_under(box):
            self._squares[square].append(item)

    def near(self, box: Box) -> list[Item]:
        """Gives the things whose boxes may touch this one. A thing may come more than once."""
        items: list[Item] = []
        if self._squares:
            for square in self._squares_under(box):
                items += self._squares.get(square, [])[-_MAX_PER_SQUARE:]
        return items

    def _squares_under(self, box: Box) -> list[int]:
        left, top, right, bottom = box
        columns = range(max(left // self._side, 0), min(right // self._side + 1, _SQUARES_PER_SIDE))
        rows = range(max(top // self._side, 0), min(bottom // self._side + 1, _SQUARES_PER_SIDE))
        return [row * _SQUARES_PER_SIDE + column for row in rows for column in columns]
