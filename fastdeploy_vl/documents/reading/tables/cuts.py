"""Chooses where a table's columns or rows part. Both directions work alike."""

import bisect
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from fastdeploy_vl.core.dtypes import Array

Interval: TypeAlias = tuple[float, float]

_MIN_RULED_CUTS = 2  # One rule may merely set the labels apart.


def column_cuts(gaps: Sequence[Interval], texts: Sequence[Interval], rules: Sequence[float]) -> list[float]:
    """Parts the columns. Among ruled ones, one wide space within a cell is likelier than a missing rule."""
    cutter = _Cutter(gaps, texts, max_crossings_per_gap=1)
    cutter.cut_at(rules)
    cutter.cut_anywhere(min_gaps=2 if len(cutter.cuts) >= _MIN_RULED_CUTS else 1)
    cutter.close_empty_slots()
    return sorted(cutter.cuts)


def row_cuts(gaps: Sequence[Interval], texts: Sequence[Interval], rules: Sequence[float]) -> list[float]:
    """Parts the rows. Many cells may span the two rows into which one cell of a header is divided."""
    cutter = _Cutter(gaps, texts, max_crossings_per_gap=2)
    cutter.cut_at(rules)
    cutter.cut_anywhere(min_gaps=1)
    return sorted(cutter.cuts)


class _Cutter:
    """Makes few cuts that go through all gaps between neighbours, and through as few texts as they can."""

    def __init__(
        self, gaps: Sequence[Interval], texts: Sequence[Interval], max_crossings_per_gap: int
    ) -> None:
        self.cuts: list[float] = []
        self._open_gaps = np.array([gap for gap in gaps if gap[0] < gap[1]]).reshape(-1, 2)
        self._texts = np.array(texts).reshape(-1, 2)
        self._max_crossings_per_gap = max_crossings_per_gap

    def cut_at(self, rules: Sequence[float]) -> None:
        """Cuts along each rule that lies in a gap, however many cells span it elsewhere."""
        self._cut(np.array(rules), min_gaps=1, max_crossings_per_gap=math.inf)

    def cut_anywhere(self, min_gaps: int) -> None:
        edges = np.unique(np.concatenate([self._open_gaps.ravel(), self._texts.ravel()]))
        self._cut((edges[:-1] + edges[1:]) / 2, min_gaps, self._max_crossings_per_gap)

    def close_empty_slots(self) -> None:
        """Keeps the better of two cuts that no text lies between, as when a text juts out over a rule."""
        starts, ends = self._texts.T
        kept: list[float] = []
        for cut in sorted(self.cuts):
            if kept and not ((starts >= kept[-1]) & (ends <= cut)).any():
                pair = np.array([kept.pop(), cut])
                kept.append(float(pair[np.argmin(_count_around(self._texts, pair))]))
            else:
                kept.append(cut)
        self.cuts = kept

    def _cut(self, candidates: Array, min_gaps: int, max_crossings_per_gap: float) -> None:
        crossings = _count_around(self._texts, candidates)
        while True:
            parted = _count_around(self._open_gaps, candidates)
            is_allowed = (parted >= min_gaps) & (crossings / max_crossings_per_gap <= parted)
            if not is_allowed.any():
                return
            cut = float(candidates[np.argmax(np.where(is_allowed, parted - crossings, -np.inf))])
            self.cuts.append(cut)
            starts, ends = self._open_gaps.T
            self._open_gaps = self._open_gaps[(starts >= cut) | (ends <= cut)]


def slots_of(text: Interval, cuts: Sequence[float]) -> range:
    """Gives the columns or rows that a text reaches into."""
    return range(bisect.bisect_right(cuts, text[0]), bisect.bisect_left(cuts, text[1]) + 1)


def _count_around(intervals: Array, places: Array) -> Array:
    """Counts the intervals that have each place strictly inside."""
    started = np.searchsorted(np.sort(intervals[:, 0]), places, side="left")
    ended = np.searchsorted(np.sort(intervals[:, 1]), places, side="right")
    return started - ended
