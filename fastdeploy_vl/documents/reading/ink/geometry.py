"""Geometry for second readings: which lines are covered, which belong together, and where they go.

A second reading is a further request to the model about a crop. Lines and marks are arrays of boxes, with one
(left, top, right, bottom) row for each.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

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

_SLACK = 0.3  # A box may miss a line by this share of the line's height.
_MIN_COVERED_SHARE = 0.6  # A line is covered if boxes hold this share of its length.

# These decide where lines are cut into blocks. Gaps are in line heights.
_MAX_GAP_AMONG_FEW = 5
_MAX_GAP_AMONG_MANY = 3
_MANY_LINES = 15
_MIN_PROSE_ASPECT = 10  # A line of prose is more than this many times as wide as it is high.
_MAX_GUTTER_CANDIDATES = 20
_MIN_LINES_BESIDE_GUTTER = 3

# These decide the reading order.
_MIN_COLUMN_OVERLAP = 0.2  # Two boxes are in one column if they share more than this of the narrower's width.
_DIAGONAL_WEIGHT = 0.01  # A box further left counts so little if it is neither level nor in the same column.

# These decide whether a model's boxes are scaled. A fit is a mean intersection over union.
_SCALES = np.geomspace(0.6, 5, 430)  # These are half a percent apart.
_MAX_FITTED_BOXES = 40
_GOOD_FIT = 0.8  # Boxes that fit better than this are left alone.
_MIN_SCALED_FIT = 0.7
_MIN_FIT_GAIN = 0.15
_MAX_FRAME_SHARE = 1.02  # Scaled boxes end within this share of the frame's size.


def widths_of(boxes: Array) -> Array:
    widths: Array = boxes[:, 2] - boxes[:, 0]
    return widths


def heights_of(boxes: Array) -> Array:
    heights: Array = boxes[:, 3] - boxes[:, 1]
    return heights


def covered(lines: Array, boxes: Iterable[Box]) -> Array:
    """Tells for each line whether the boxes together hold most of its length."""
    heights = heights_of(lines)
    middles = (lines[:, 1] + lines[:, 3]) / 2
    held_lengths = np.zeros(len(lines))
    for left, top, right, bottom in boxes:
        is_level = (top - _SLACK * heights <= middles) & (middles <= bottom + _SLACK * heights)
        # A box reaches one line height further to each side.
        starts = np.maximum(lines[:, 0], left - heights)
        ends = np.minimum(lines[:, 2], right + heights)
        held_lengths += np.where(is_level, (ends - starts).clip(min=0), 0)
    is_covered: Array = held_lengths >= _MIN_COVERED_SHARE * widths_of(lines)
    return is_covered


def centred_in(inner: Array | Sequence[Box], outer: Array | Sequence[Box]) -> Array:
    """Tells for each pair of boxes, as [inner, outer], whether the inner one's middle lies in the outer."""
    inner = np.reshape(inner, (-1, 1, 4))
    outer = np.reshape(outer, (-1, 4))
    middles = (inner[..., :2] + inner[..., 2:]) / 2
    inside: Array = np.all((outer[:, :2] <= middles) & (middles <= outer[:, 2:]), 2)
    return inside


def with_neighbours(box: Box, marks: Array, line_height: float) -> Box:
    """Expands a box over the lone marks beside it, such as a formula's signs and a large initial."""
    for _ in range(2):  # The second round takes in the neighbours' neighbours.
        reach = np.array(expand(box, line_height))
        is_near = ((marks[:, :2] < reach[2:]) & (marks[:, 2:] > reach[:2])).all(1)
        box = bounds(np.vstack([marks[is_near], box]))
    return box


def line_height(lines: Array) -> float:
    """Gives the median height of lines, weighted by their length. That is a typical letter's line."""
    ordered = lines[np.argsort(heights_of(lines))]
    lengths = np.cumsum(widths_of(ordered))
    median_line = ordered[np.searchsorted(lengths, lengths[-1] / 2)]
    return max(float(median_line[3] - median_line[1]), 1)


def bounds(lines: Array) -> Box:
    left, top = lines[:, :2].min(0).tolist()
    right, bottom = lines[:, 2:].max(0).tolist()
    return left, top, right, bottom


def blocks(lines: Array, obstacles: Sequence[Box], max_area: float) -> list[Array]:
    """Cuts lines apart at their widest gaps, until each group is compact, small and clear of obstacles.

    This is a recursive XY cut.

    The `obstacles` are boxes that a group should not overlap, such as those of elements that were already
    read. `max_area` is in square pixels.
    """
    if not len(lines):
        return []
    if len(lines) == 1:
        return [lines]
    height = line_height(lines)
    gutter = _gutter(lines, height)
    if gutter is not None:
        return _blocks_around_gutter(lines, gutter, obstacles, max_area)

    box = bounds(lines)
    column_gap = _widest_gap(lines, axis=0)
    row_gap = _widest_gap(lines, axis=1)
    max_gap = _MAX_GAP_AMONG_FEW if len(lines) < _MANY_LINES else _MAX_GAP_AMONG_MANY
    is_compact = max(column_gap.width, row_gap.width) <= max_gap * height
    if is_compact and area(box) <= max_area and not _meets_obstacle(box, obstacles, height):
        return [lines]

    gap = column_gap if column_gap.width > max(row_gap.width, height) else row_gap
    middles = (lines[:, gap.axis] + lines[:, gap.axis + 2]) / 2
    is_before = middles < gap.middle
    if is_before.all() or not is_before.any():
        return [lines]
    return blocks(lines[is_before], obstacles, max_area) + blocks(lines[~is_before], obstacles, max_area)


def _blocks_around_gutter(
    lines: Array, gutter: int, obstacles: Sequence[Box], max_area: float
) -> list[Array]:
    """Gives the blocks of the left column, of the right one, and then of the lines that run across both."""
    is_left = lines[:, 2] <= gutter
    is_right = lines[:, 0] >= gutter
    crossing = lines[~(is_left | is_right)]
    column_obstacles = [*obstacles, *crossing.tolist()]
    in_columns = blocks(lines[is_left], column_obstacles, max_area)
    in_columns += blocks(lines[is_right], column_obstacles, max_area)
    return in_columns + blocks(crossing, [*obstacles, *map(bounds, in_columns)], max_area)


def _meets_obstacle(box: Box, obstacles: Sequence[Box], height: float) -> bool:
    """Tells whether a box overlaps an obstacle, without its rim, by more than a line's height squared."""
    cores = (expand(obstacle, -height / 4) for obstacle in obstacles)
    return any(area(intersection(box, core)) > height**2 for core in cores)


class _Gap(NamedTuple):
    """An empty band between lines."""

    axis: int  # This is 0 for a gap between columns, and 1 for one between rows.
    width: float  # This is negative if lines overlap everywhere.
    middle: float


def _widest_gap(lines: Array, axis: int) -> _Gap:
    """Finds the widest gap along an axis. Among gaps of about the same width, the most central wins."""
    ordered = lines[np.argsort(lines[:, axis])]
    gap_starts = np.maximum.accumulate(ordered[:-1, axis + 2])
    gap_ends = ordered[1:, axis]
    widths = gap_ends - gap_starts
    off_centre = np.abs(np.arange(len(widths)) / len(widths) - 0.5)
    best = np.argmax(widths - off_centre * line_height(lines))
    return _Gap(axis, float(widths[best]), float(gap_starts[best] + gap_ends[best]) / 2)


def _gutter(lines: Array, height: float) -> int | None:
    """Finds an x at which prose stands side by side, and few lines run across.

    A table's cells are too short to count as prose.
    """
    prose = lines[widths_of(lines) > _MIN_PROSE_ASPECT * heights_of(lines)]
    slack = _SLACK * height
    candidates = np.unique(prose[:, 0])[:, None] - round(slack)  # Each lies just before some prose.
    crosses = (lines[:, 0] < candidates) & (lines[:, 2] > candidates - slack)  # [candidate, line]
    crossings = crosses.sum(1)
    for index in np.argsort(crossings, kind="stable")[:_MAX_GUTTER_CANDIDATES]:
        x = int(candidates[index, 0])
        left = prose[prose[:, 2] <= x]
        right = prose[prose[:, 0] >= x]
        is_level = np.abs(left[:, None, 1] - right[:, 1]) < height  # [left, right]
        side_by_side = is_level.any(1).sum()
        if side_by_side >= max(_MIN_LINES_BESIDE_GUTTER, 2 * crossings[index]):
            return x
    return None


def inserted(elements: Sequence[Element], new: Sequence[Element]) -> list[Element]:
    """Puts elements with boxes, which stay together, at their place in the reading order."""
    place = best_place(elements, around(each.box for each in new if each.box))
    return [*elements[:place], *new, *elements[place:]]


def best_place(elements: Sequence[Element], new: Box, preferred: int | None = None) -> int:
    """Gives the index in the reading order at which the fewest elements are on the wrong side of a new box.

    The `preferred` index wins if it misplaces no more whole elements than the best one.
    """
    boxes = [each.box if each.category not in MARGINS else None for each in elements]
    belongs_after = [_precedes(new, box) if box else 0 for box in boxes]
    belongs_before = [_precedes(box, new) if box else 0 for box in boxes]
    # These count, for each index, the misplaced elements before it and those from it on.
    misplaced_before = np.cumsum([0, *belongs_after])
    misplaced_after = np.cumsum([0, *reversed(belongs_before)])[::-1]
    misplaced = np.round(misplaced_before + misplaced_after, 6)

    place = len(boxes) - int(np.argmin(misplaced[::-1]))  # The last of the best places wins.
    if preferred is not None and int(misplaced[preferred]) <= int(misplaced[place]):
        place = preferred

    # A heading further down stays with its own text.
    while place and elements[place - 1].category in HEADINGS:
        heading = boxes[place - 1] or new
        if heading[1] <= new[3]:
            break
        place -= 1
    return place


def _precedes(one: Box, other: Box) -> float:
    """Tells how surely one box is read before the other, from 0 to 1."""
    shared_width, shared_height = size_of(intersection(one, other))
    min_width = min(size_of(one)[0], size_of(other)[0])
    if shared_width > _MIN_COLUMN_OVERLAP * min_width:
        is_higher = one[1] + one[3] < other[1] + other[3]
        return float(is_higher)
    if one[0] >= other[0]:
        return 0
    return 1 if shared_height > 0 else _DIAGONAL_WEIGHT


def fitted_to_ink(elements: Sequence[Element], lines: Array, frame: Box) -> tuple[list[Element], float]:
    """Rescales the elements' boxes if they then fit the lines of text much better.

    The `frame` is the box of the image that the model read, and its top left corner stays fixed. This gives
    the elements and the factor, which is 1 if they stay as they are.
    """
    origin = np.array([frame[0], frame[1], frame[0], frame[1]])
    scale = _best_scale(elements, lines, frame, origin)
    if scale is None:
        return list(elements), 1

    def scaled(box: Box | None) -> Box | None:
        if not box:
            return box
        left, top, right, bottom = np.rint((box - origin) * scale + origin).astype(int).tolist()
        return intersection((left, top, right, bottom), frame)

    return [replace(each, box=scaled(each.box)) for each in elements], round(scale, 3)


def _best_scale(elements: Sequence[Element], lines: Array, frame: Box, origin: Array) -> float | None:
    """Finds the scale at which the boxes of text fit the lines best. Gives None if scaling gains little."""
    text_boxes = [each.box for each in elements if each.box and each.category not in (PICTURE, TABLE)]
    if not text_boxes or not len(lines):
        return None
    boxes = np.array(text_boxes[:_MAX_FITTED_BOXES])
    unscaled_fit = _mean_iou(boxes, lines)
    if unscaled_fit > _GOOD_FIT:
        return None

    all_boxes = np.array([each.box for each in elements if each.box])
    farthest = (all_boxes - origin)[:, 2:].max(0)
    limit = _MAX_FRAME_SHARE * np.array(size_of(frame))
    fits: dict[float, float] = {}
    for scale in _SCALES.tolist():
        if (farthest * scale < limit).all():
            fits[scale] = _mean_iou((boxes - origin) * scale + origin, lines)
    if not fits:
        return None
    best = max(fits, key=fits.__getitem__)
    if fits[best] < max(_MIN_SCALED_FIT, unscaled_fit + _MIN_FIT_GAIN):
        return None
    return best


def _mean_iou(boxes: Array, lines: Array) -> float:
    """Gives the mean intersection over union of each box with the bounds of the lines in it."""
    is_inside = centred_in(lines, boxes).T[..., None]  # [box, line, 1]
    # A box without lines gets bounds that end before they start, and so have no area.
    starts = np.where(is_inside, lines[:, :2], 1e9).min(1)
    ends = np.where(is_inside, lines[:, 2:], 0).max(1)
    line_areas = (ends - starts).clip(min=0).prod(1)
    box_areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)

    shared_sizes = np.minimum(ends, boxes[:, 2:]) - np.maximum(starts, boxes[:, :2])
    intersections = shared_sizes.clip(min=0).prod(1)
    unions = line_areas + box_areas - intersections
    return float(np.mean(intersections / np.maximum(unions, 1)))
