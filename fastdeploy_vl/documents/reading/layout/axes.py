"""Tells a chart by an axis: a row or a column of numbers that count in even steps."""

import itertools
import re
from collections.abc import Sequence

from fastdeploy_vl.documents.reading.lines import Line

_MIN_TICKS = 4
_TICK = re.compile(r"[$€£]?(?P<digits>\d{1,3}(?:[,. ]?\d{1,3})*)\s?%?")


def has_axis(labels: Sequence[Line]) -> bool:
    """Tells whether some numbers stand in line, and count up or down evenly from zero."""
    ticks = {line: _value_of(match) for line in labels if (match := _TICK.fullmatch(line.text))}
    for zero in [line for line, value in ticks.items() if value == 0]:
        column = [line for line in ticks if abs(line.box[2] - zero.box[2]) < zero.size]
        row = [line for line in ticks if abs(line.box[1] - zero.box[1]) < zero.size]
        for in_line, axis in ((column, 1), (row, 0)):
            if _count_evenly([ticks[line] for line in sorted(in_line, key=lambda line: line.box[axis])]):
                return True
    return False


def _value_of(tick: re.Match[str]) -> int:
    """Ignores the separators, which changes all ticks of an axis alike."""
    return int(re.sub(r"\D", "", tick["digits"]))


def _count_evenly(values: Sequence[int]) -> bool:
    steps = {later - earlier for earlier, later in itertools.pairwise(values)}
    return len(values) >= _MIN_TICKS and len(steps) == 1 and 0 not in steps
