"""Chooses where a table's columns or rows part. Both directions work alike."""

import bisect
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from fastdeploy_vl.core.dtypes import Array

Interval: TypeAlias = tuple[float, float]

_MIN_RULED_CUTS = 2  # One rule may merely set the labels apart.
_MAX_CROSSINGS_PER_GAP = 2  # A cut may run through this many spanning cells for each gap that it parts.


def cuts_through(
    gaps: Sequence[Interval], texts: Sequence[Interval], rules: Sequence[float], min_unruled_gaps: int = 1
) -> list[float]:
    """Gives few cuts that go through all gaps between neighbours, and through as few texts as they can.

    A rule that lies in a gap is taken first. Once rules part the texts, any other cut must go through
    `min_unruled_gaps`, since a wide space within a ruled cell is likelier than a missing rule.
    """
    open_gaps = np.array([gap for gap in gaps if gap[0] < gap[1]]).reshape(-1, 2)
    extents = np.array(texts).reshape(-1, 2)
    edges = np.unique(np.concatenate([open_gaps.ravel(), extents.ravel()]))
    between_edges = (edges[:-1] + edges[1:]) / 2

    cuts: list[float] = []
    for candidates in (np.array(rules), between_edges):
        min_gaps = min_unruled_gaps if len(cuts) >= _MIN_RULED_CUTS else 1
        crossings = _count_around(extents, candidates)
        while len(open_gaps) and len(candidates):
            parted = _count_around(open_gaps, candidates)
            is_allowed = (parted >= min_gaps) & (crossings <= _MAX_CROSSINGS_PER_GAP * parted)
            if not is_allowed.any():
                break
            cut = float(candidates[np.argmax(np.where(is_allowed, parted - crossings, -np.inf))])
            cuts.append(cut)
            open_gaps = open_gaps[(open_gaps[:, 0] >= cut) | (open_gaps[:, 1] <= cut)]
    return sorted(cuts)


def slots_of(text: Interval, cuts: Sequence[float]) -> range:
    """Gives the columns or rows that a text reaches into."""
    return range(bisect.bisect_right(cuts, text[0]), bisect.bisect_left(cuts, text[1]) + 1)


def _count_around(intervals: Array, places: Array) -> Array:
    """Counts the intervals that have each place strictly inside."""
    started = np.searchsorted(np.sort(intervals[:, 0]), places, side="left")
    ended = np.searchsorted(np.sort(intervals[:, 1]), places, side="right")
    return started - ended
