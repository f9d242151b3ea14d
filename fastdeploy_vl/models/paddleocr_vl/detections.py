"""Turns the detector's rows into the regions that are read, by the rules of the authors' pipeline.

The layout detector is PP-DocLayoutV2 or V3, and its output has one row for each box that it found.
`filter_detections` picks the regions, `joined` groups those whose text runs on, and `stacked` lays a group
out as a stack: one image with each region below the one before.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.elements import Box, Polygon, Size, area, around, intersection, size_of
from fastdeploy_vl.models.paddleocr_vl.outlines import polygons_of
from fastdeploy_vl.models.paddleocr_vl.polygons import corners_of, polygon_area, shared_area

PICTURES = {"image", "header_image", "footer_image", "chart", "seal"}

# A row has a label, a score and a box. Then V2 has two columns for the reading order, and V3 has one.
V2_COLUMNS = 8
V3_COLUMNS = 7

# A detection must score above its threshold. V2 has lower ones for some labels.
_V2_THRESHOLD = 0.5
_V3_THRESHOLD = 0.3
_V2_THRESHOLDS = {
    "seal": 0.45,
    "display_formula": 0.4,
    "inline_formula": 0.4,
    "doc_title": 0.4,
    "paragraph_title": 0.4,
    "text": 0.4,
    "vertical_text": 0.4,
}
# Non-maximum suppression drops a box that has at least this IoU with a better one.
_NMS_IOU_OF_SAME_LABEL = 0.6
_NMS_IOU_OF_OTHER_LABEL = 0.98
# A region with one of these labels absorbs any other that lies in it with at least this share of its area.
_ABSORBING = {"chart", "display_formula", "inline_formula", "doc_title", "paragraph_title"}
_MIN_ABSORBED_SHARE = 0.9
_MAY_OVERLAP = {"image", "table", "seal", "chart"}  # `_may_overlap` has the rule for these labels.
_MIN_SIDE = 6  # A region with a shorter side, in pixels, is dropped.
# An image on a larger share of the page is its background.
_MAX_IMAGE_SHARE_IN_LANDSCAPE = 0.82
_MAX_IMAGE_SHARE_IN_PORTRAIT = 0.93
# With a larger share of the smaller one in the other, two regions are the same text.
_MAX_OVERLAP = 0.7
_MAX_INLINE_FORMULA_OVERLAP = 0.5

# These decide which regions of text are stacked into one image.
_ALIGNMENT_TOLERANCE = 5  # Edges that lie within this many pixels of each other are aligned.
_MAX_COLUMN_GAP = 0.3  # This is a share of the wider box's width.
_MAX_VERTICAL_GAP = 0.5  # This is a share of the taller box's height.
_MAX_STACK_ASPECT = 3  # A stack that is this many times as tall as it is wide is read in its parts.


class Detection(NamedTuple):
    label: str
    box: Box
    polygon: Polygon | None = None  # It is set where the box would hold more than the region.


def filter_detections(
    rows: Array, labels: Sequence[str], size: Size, masks: Array | None = None
) -> list[Detection]:
    """Gives the regions of a page of this size in reading order. V3 has a mask for each row."""
    row_numbers = _confident_detections(rows, labels)
    kept = _without_backgrounds(list(row_numbers), size)
    kept = [each for each in kept if not any(_absorbs(other, each) for other in kept)]
    kept.sort(key=lambda each: _reading_order(rows[row_numbers[each]]))

    polygons: Sequence[Polygon | None] = [None] * len(kept)
    if masks is not None:
        own_masks = [masks[row_numbers[each]] for each in kept]
        polygons = polygons_of([each.box for each in kept], own_masks, size)

    regions = []
    for detection, polygon in zip(kept, polygons, strict=True):
        box = intersection(detection.box, (0, 0, *size))
        # "reference" is a whole bibliography. It is left out, since each entry has a region too.
        if area(box) and detection.label != "reference":
            regions.append(Detection(detection.label, box, polygon))
    return _without_overlaps(regions)


def _confident_detections(rows: Array, labels: Sequence[str]) -> dict[Detection, int]:
    """Maps each detection that passes its threshold and non-maximum suppression to its index in `rows`."""
    is_v2 = rows.shape[1] == V2_COLUMNS
    row_numbers: dict[Detection, int] = {}
    for number in np.argsort(-rows[:, 1], kind="stable").tolist():
        label_index, score, *corners = rows[number, :6].tolist()
        if not 0 <= label_index < len(labels):
            continue
        label = labels[int(label_index)]
        threshold = _V2_THRESHOLDS.get(label, _V2_THRESHOLD) if is_v2 else _V3_THRESHOLD
        if score > float(np.float32(threshold)):
            left, top, right, bottom = map(round, corners)
            found = Detection(label, (left, top, right, bottom))
            if not any(_suppresses(better, found) for better in row_numbers):
                row_numbers[found] = number
    return row_numbers


def _reading_order(row: Array) -> tuple[float, float]:
    """Returns the key that sorts rows into reading order. V2's last column breaks ties, greatest first."""
    return row[6], -row[-1]


def _without_backgrounds(found: list[Detection], size: Size) -> list[Detection]:
    """Leaves out the images that fill the page, unless there is nothing else."""
    width, height = size
    page = (0, 0, width, height)
    max_share = _MAX_IMAGE_SHARE_IN_LANDSCAPE if width > height else _MAX_IMAGE_SHARE_IN_PORTRAIT
    max_area = max_share * area(page)
    kept = [each for each in found if each.label != "image" or area(intersection(each.box, page)) <= max_area]
    return kept or found


def _suppresses(better: Detection, other: Detection) -> bool:
    """Tells whether non-maximum suppression drops `other` in favour of `better`."""
    better_box = _with_last_pixels(better.box)
    other_box = _with_last_pixels(other.box)
    shared = area(intersection(better_box, other_box))
    union = area(better_box) + area(other_box) - shared
    min_iou = _NMS_IOU_OF_SAME_LABEL if better.label == other.label else _NMS_IOU_OF_OTHER_LABEL
    return shared >= min_iou * union


def _with_last_pixels(box: Box) -> Box:
    """Counts the pixels at a box's right and bottom edges as a part of it."""
    left, top, right, bottom = box
    return left, top, right + 1, bottom + 1


def _absorbs(outer: Detection, inner: Detection) -> bool:
    if outer is inner or outer.label not in _ABSORBING:
        return False
    min_shared = _MIN_ABSORBED_SHARE * area(inner.box)
    return 0 < min_shared <= area(intersection(outer.box, inner.box))


def _without_overlaps(found: Sequence[Detection]) -> list[Detection]:
    """Drops tiny regions, inline formulas within other regions, and the smaller of two duplicates."""
    dropped = set()
    for i, one in enumerate(found):
        if min(size_of(one.box)) < _MIN_SIDE:
            dropped.add(i)
        for j, other in enumerate(found[i + 1 :], i + 1):
            if i in dropped or j in dropped:
                continue
            smaller_area = min(area(one.box), area(other.box))
            share = area(intersection(one.box, other.box)) / smaller_area
            labels = {one.label, other.label}
            if "inline_formula" in labels:
                if share > _MAX_INLINE_FORMULA_OVERLAP:
                    dropped |= {k for k in (i, j) if found[k].label == "inline_formula"}
            elif share > _MAX_OVERLAP and not _may_overlap(labels) and _polygons_overlap(one, other):
                dropped.add(j if area(one.box) >= area(other.box) else i)
    return [each for index, each in enumerate(found) if index not in dropped]


def _may_overlap(labels: set[str]) -> bool:
    """Tells whether regions with these labels both stay where they overlap.

    A picture may lie on any other kind of region, but text within a table is read with the table.
    """
    if len(labels) == 1 or not labels & _MAY_OVERLAP:
        return False
    return "table" not in labels or labels <= _MAY_OVERLAP


def _polygons_overlap(one: Detection, other: Detection) -> bool:
    """Tells whether two regions whose boxes overlap also do so by their polygons.

    On a skewed page, a short line may lie within its neighbour's box and yet outside its polygon.
    """
    if not (one.polygon or other.polygon):
        return True
    one_shape = _shape_of(one)
    other_shape = _shape_of(other)
    smaller_area = min(polygon_area(one_shape), polygon_area(other_shape))
    return shared_area(one_shape, other_shape) >= _MAX_OVERLAP * smaller_area


def _shape_of(detection: Detection) -> Array:
    if detection.polygon:
        return np.array(detection.polygon)
    return corners_of(detection.box)


def joined(found: Sequence[Detection]) -> list[list[Detection]]:
    """Groups the regions that are read as one stack: text that goes on in the next column or by a picture."""
    obstacles = [each for each in found if each.label in PICTURES or each.label == "table"]
    groups: list[list[Detection]] = []
    open_group: list[Detection] = []  # This is the latest group that is no obstacle.
    for detection in found:
        if open_group and _continues(open_group[-1], detection, obstacles):
            open_group.append(detection)
            continue
        group = [detection]
        groups.append(group)
        if detection not in obstacles:
            open_group = group

    stacks = []
    for group in groups:
        if _too_tall(group):
            stacks += [[detection] for detection in group]
        else:
            stacks.append(group)
    return stacks


def stacked(boxes: Sequence[Box]) -> tuple[Size, list[int]]:
    """Puts each box below the one before. Returns the stack's size, and each box's left edge in it."""
    stack_width, stack_height = size_of(boxes[0])
    lefts = [0]
    for previous, box in pairwise(boxes):
        width, height = size_of(box)
        new_width = max(stack_width, width)
        alignment = _alignment(previous, box)
        shift = int((new_width - stack_width) * alignment)
        lefts = [left + shift for left in lefts]
        lefts.append(int((new_width - width) * alignment))
        stack_width = new_width
        stack_height += height
    return (stack_width, stack_height), lefts


def _alignment(previous: Box, box: Box) -> float:
    """Returns how a box lines up with the stack above it: 0 at the left, 0.5 centred, and 1 at the right."""
    previous_left, _, previous_right, _ = previous
    left, _, _, _ = box
    if left > previous_right:  # The box is in the next column.
        return 0.5
    if abs(left - previous_left) <= _ALIGNMENT_TOLERANCE:
        return 0
    return 1


def _too_tall(group: Sequence[Detection]) -> bool:
    (width, height), _ = stacked([each.box for each in group])
    return height >= _MAX_STACK_ASPECT * width


def _continues(previous: Detection, detection: Detection, obstacles: Sequence[Detection]) -> bool:
    """Tells whether a region goes on with the text of the previous one."""
    if previous.label != "text" or detection.label != "text":
        return False
    previous_left, _, previous_right, _ = previous.box
    left, _, right, _ = detection.box
    are_side_by_side = min(previous_right, right) <= max(previous_left, left)
    if are_side_by_side:
        return _starts_next_column(previous.box, detection.box)
    return _wraps_around_obstacle(previous.box, detection.box, obstacles)


def _starts_next_column(previous: Box, box: Box) -> bool:
    """Tells whether a box lies close to the right of the previous one, and begins above its bottom."""
    previous_width, _ = size_of(previous)
    width, _ = size_of(box)
    _, _, previous_right, previous_bottom = previous
    left, top, _, _ = box
    max_gap = _MAX_COLUMN_GAP * max(previous_width, width)
    return 0 < left - previous_right < max_gap and top < previous_bottom


def _wraps_around_obstacle(previous: Box, box: Box, obstacles: Sequence[Detection]) -> bool:
    """Tells whether a box follows closely below the previous one, with one edge moved by an obstacle."""
    previous_left, previous_top, previous_right, previous_bottom = previous
    left, top, right, bottom = box
    is_left_aligned = abs(left - previous_left) <= _ALIGNMENT_TOLERANCE
    is_right_aligned = abs(right - previous_right) <= _ALIGNMENT_TOLERANCE
    if is_left_aligned == is_right_aligned:
        return False

    _, previous_height = size_of(previous)
    _, height = size_of(box)
    max_gap = _MAX_VERTICAL_GAP * max(previous_height, height)
    if bottom < previous_top or abs(top - previous_bottom) >= max_gap:
        return False
    both = around([previous, box])
    return any(area(intersection(both, obstacle.box)) for obstacle in obstacles)
