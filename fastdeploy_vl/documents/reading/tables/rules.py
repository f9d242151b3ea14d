"""The lines that are drawn in and around a table."""

from collections.abc import Sequence

from fastdeploy_vl.core.elements import Box, size_of

_MIN_COVER = (
    0.7  # A rule parts two texts if it runs along this share of the stretch that they have in common.
)


class Rules:
    """A page's rules, by direction."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        self.level = [box for box in boxes if size_of(box)[0] >= size_of(box)[1]]
        self.upright = [box for box in boxes if size_of(box)[0] < size_of(box)[1]]

    def upright_at(self, y: float) -> list[float]:
        """Gives the places at which upright rules cross this height."""
        return sorted((left + right) / 2 for left, top, right, bottom in self.upright if top <= y <= bottom)

    def level_along(self, start: float, end: float) -> list[float]:
        """Gives the heights of the level rules that run along most of a stretch."""
        return sorted(
            (top + bottom) / 2
            for left, top, right, bottom in self.level
            if min(right, end) - max(left, start) >= _MIN_COVER * (end - start)
        )

    def has_upright_between(self, left: float, right: float, y: float) -> bool:
        return any(left <= x <= right for x in self.upright_at(y))
