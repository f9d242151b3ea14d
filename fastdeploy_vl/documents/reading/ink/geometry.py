"""Geometry for second readings: which lines are covered, which belong together, and where they go."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.elements import (
    HEADINGS,
    MARGINS,
    PICTURE,
    TABLE,
    Box,
    Element,
    area,
    around,
    expand,
    intersection,
    size_of,
)

_SLACK = 0.3  # of a line's height, by which a box may miss it
_SCALES = np.geomspace(0.6, 5, 430)  # half a percent apart


def covered(lines: Array, boxes: Iterable[Box]) -> Array:
    """For each line, whether the boxes together hold most of its length."""
    heights, held = lines[:, 3] - lines[:, 1], np.zeros(len(lines))
    middles = (lines[:, 1] + lines[:, 3]) / 2
    for left, top, right, bottom in boxes:
        level = (top - _SLACK * heights <= middles) & (middles <= bottom + _SLACK * heights)
        held += level * (
            np.minimum(lines[:, 2], right + heights) - np.maximum(lines[:, 0], left - heights)
        ).clip(min=0)
    result: Array = held >= 0.6 * (lines[:, 2] - lines[:, 0])
    return result


def centred_in(inner: Array | Sequence[Box], outer: Array | Sequence[Box]) -> Array:
    """[inner, outer]: whether the one's middle lies in the other."""
    inner, outer = np.reshape(inner, (-1, 1, 4)), np.reshape(outer, (-1, 4))
    middles = (inner[..., :2] + inner[..., 2:]) / 2
    inside: Array = np.all((outer[:, :2] <= middles) & (middles <= outer[:, 2:]), 2)
    return inside


def with_neighbours(box: Box, marks: Array, line_height: float) -> Box:
    """Grown over the lone marks beside it, such as a formula's signs and a large initial."""
    for _ in range(2):
        reach = np.array(expand(box, line_height))
        near = ((marks[:, :2] < reach[2:]) & (marks[:, 2:] > reach[:2])).all(1)
        box = bounds(np.vstack([marks[near], box]))
    return box


def line_height(lines: Array) -> float:
    """Of a typical letter's line, so long lines count most."""
    ordered = lines[np.argsort(lines[:, 3] - lines[:, 1])]
    lengths = np.cumsum(ordered[:, 2] - ordered[:, 0])
    middle = ordered[np.searchsorted(lengths, lengths[-1] / 2)]
    return max(float(middle[3] - middle[1]), 1)


def bounds(lines: Array) -> Box:
    left, top = lines[:, :2].min(0).tolist()
    right, bottom = lines[:, 2:].max(0).tolist()
    return left, top, right, bottom


def blocks(lines: Array, obstacles: Sequence[Box], max_area: float) -> list[Array]:
    """Cuts lines apart at their widest gaps, until each group is compact, small and clear of obstacles."""
    if len(lines) < 2:
        return [lines] * len(lines)
    box, height = bounds(lines), line_height(lines)
    if (gutter := _gutter(lines, height)) is not None:
        sides = lines[:, 2] <= gutter, lines[:, 0] >= gutter
        across = lines[~(sides[0] | sides[1])]
        beside = [
            block for side in sides for block in blocks(lines[side], [*obstacles, *across.tolist()], max_area)
        ]
        return beside + blocks(across, [*obstacles, *map(bounds, beside)], max_area)
    gaps = [_widest_gap(lines, axis) for axis in range(2)]
    crossed = any(
        area(intersection(box, expand(obstacle, -height / 4))) > height**2 for obstacle in obstacles
    )
    apart = max(gaps)[0] > (5 if len(lines) < 15 else 3) * height
    if not (crossed or apart or area(box) > max_area):
        return [lines]
    axis = 0 if gaps[0][0] > max(gaps[1][0], height) else 1
    first = lines[:, axis] + lines[:, axis + 2] < 2 * gaps[axis][1]
    if first.all() or not first.any():
        return [lines]
    return blocks(lines[first], obstacles, max_area) + blocks(lines[~first], obstacles, max_area)


def _widest_gap(lines: Array, axis: int) -> tuple[float, float]:
    """Its width, negative if lines overlap everywhere, and its middle. Of like ones, the most central."""
    ordered = lines[np.argsort(lines[:, axis])]
    starts, ends = ordered[1:, axis], np.maximum.accumulate(ordered[:-1, axis + 2])
    offside = np.abs(np.arange(len(starts)) / len(starts) - 0.5)
    best = np.argmax(starts - ends - offside * line_height(lines))
    return float(starts[best] - ends[best]), float(starts[best] + ends[best]) / 2


def _gutter(lines: Array, height: float) -> int | None:
    """Where prose stands side by side and few lines run across. A table's cells are too short for that."""
    prose = lines[lines[:, 2] - lines[:, 0] > 10 * (lines[:, 3] - lines[:, 1])]
    starts = np.unique(prose[:, 0])[:, None] - round(_SLACK * height)
    across = ((lines[:, 0] < starts) & (lines[:, 2] > starts - _SLACK * height)).sum(1)
    for index in np.argsort(across, kind="stable")[:20]:
        start = int(starts[index, 0])
        left, right = prose[prose[:, 2] <= start], prose[prose[:, 0] >= start]
        level = np.abs(left[:, None, 1] - right[:, 1]) < height
        if level.any(1).sum() >= max(3, 2 * across[index]):
            return start
    return None


def inserted(elements: Sequence[Element], new: Sequence[Element]) -> list[Element]:
    """Puts elements with boxes, which stay together, at their place in the reading order."""
    place = best_place(elements, around(each.box for each in new if each.box))
    return [*elements[:place], *new, *elements[place:]]


def best_place(elements: Sequence[Element], new: Box, preferred: int | None = None) -> int:
    """Gives an index at which the fewest elements are on the wrong side of a new box."""
    boxes = [each.box if each.category not in MARGINS else None for each in elements]
    too_early = np.cumsum([0, *(_precedes(new, box) if box else 0 for box in boxes)])
    too_late = np.cumsum([0, *(_precedes(box, new) if box else 0 for box in reversed(boxes))])[::-1]
    misplaced = np.round(too_early + too_late, 6)
    place = len(boxes) - int(np.argmin(misplaced[::-1]))
    if preferred is not None and int(misplaced[preferred]) <= int(misplaced[place]):
        place = preferred

    # A heading further down stays with its own text.
    while place and elements[place - 1].category in HEADINGS and (boxes[place - 1] or new)[1] > new[3]:
        place -= 1
    return place


def _precedes(one: Box, other: Box) -> float:
    """How surely. Something further left, but neither level nor in the same column, counts a little."""
    width, height = size_of(intersection(one, other))
    if width > 0.2 * min(size_of(one)[0], size_of(other)[0]):
        return float(one[1] + one[3] < other[1] + other[3])
    return (1 if height > 0 else 0.01) * (one[0] < other[0])


def fitted_to_ink(elements: Sequence[Element], lines: Array, frame: Box) -> tuple[list[Element], float]:
    """Scales the boxes from the frame's corner, if only that makes them hug their lines. Also the factor."""
    origin = np.array(frame[:2] * 2)
    boxes = np.array(
        [each.box for each in elements if each.box and each.category not in (PICTURE, TABLE)][:40]
    )
    if not (len(boxes) and len(lines)) or (plain := _hugging(boxes, lines)) > 0.8:
        return list(elements), 1
    farthest = (np.array([each.box for each in elements if each.box]) - origin)[:, 2:].max(0)
    fits = {
        scale: _hugging((boxes - origin) * scale + origin, lines)
        for scale in _SCALES.tolist()
        if (farthest * scale < 1.02 * np.array(size_of(frame))).all()
    }
    scale = max(fits, key=fits.__getitem__, default=1)
    if fits.get(scale, 0) < max(0.7, plain + 0.15):
        return list(elements), 1

    def scaled(box: Box) -> Box:
        left, top, right, bottom = np.rint((box - origin) * scale + origin).astype(int).tolist()
        return intersection((left, top, right, bottom), frame)

    return [replace(each, box=each.box and scaled(each.box)) for each in elements], round(scale, 3)


def _hugging(boxes: Array, lines: Array) -> float:
    """The mean overlap, as intersection over union, of each box with the bounds of the lines in it."""
    inside = centred_in(lines, boxes).T[..., None]
    starts, ends = np.where(inside, lines[:, :2], 1e9).min(1), np.where(inside, lines[:, 2:], 0).max(1)
    shared = (np.minimum(ends, boxes[:, 2:]) - np.maximum(starts, boxes[:, :2])).clip(min=0).prod(1)
    both = (ends - starts).clip(min=0).prod(1) + (boxes[:, 2:] - boxes[:, :2]).prod(1)
    return float(np.mean(shared / np.maximum(both - shared, 1)))
