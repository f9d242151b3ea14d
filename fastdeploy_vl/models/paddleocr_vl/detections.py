"""From the detector's rows to the regions that are read, by the rules of the authors' pipeline."""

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
_V2_THRESHOLDS = {"seal": 0.45} | dict.fromkeys(
    ("display_formula", "inline_formula", "doc_title", "paragraph_title", "text", "vertical_text"), 0.4
)
_V2_THRESHOLD, _V3_THRESHOLD = 0.5, 0.3
_ABSORBING = {
    "chart",
    "display_formula",
    "inline_formula",
    "doc_title",
    "paragraph_title",
}  # what lies in them
_MAY_OVERLAP = {"image", "table", "seal", "chart"}
_MIN_SIDE, _ALIGNED = 6, 5  # pixels
# An image on a larger share of the page is its background.
_MAX_IMAGE_SHARE_IN_LANDSCAPE = 0.82
_MAX_IMAGE_SHARE_IN_PORTRAIT = 0.93
# With a larger share of the smaller one in the other, two regions are the same text.
_MAX_OVERLAP = 0.7
_MAX_INLINE_FORMULA_OVERLAP = 0.5


class Detection(NamedTuple):
    label: str
    box: Box
    polygon: Polygon | None = None  # It is set where the box would hold more than the region.


def kept_detections(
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
        # A list of references has a region for each entry too.
        if area(box) and detection.label != "reference":
            regions.append(Detection(detection.label, box, polygon))
    return _without_overlaps(regions)


def _confident_detections(rows: Array, labels: Sequence[str]) -> dict[Detection, int]:
    """Gives the detections that pass their threshold and non-maximum suppression, with their rows."""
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
    """V2's last column breaks ties, with the greater value first."""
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
    first, second = ((*each.box[:2], each.box[2] + 1, each.box[3] + 1) for each in (better, other))
    shared = area(intersection(first, second))
    return shared >= (0.6 if better.label == other.label else 0.98) * (area(first) + area(second) - shared)


def _absorbs(outer: Detection, inner: Detection) -> bool:
    return (
        outer is not inner
        and outer.label in _ABSORBING
        and 0 < 0.9 * area(inner.box) <= area(intersection(outer.box, inner.box))
    )


def _without_overlaps(found: Sequence[Detection]) -> list[Detection]:
    dropped = set()
    for i, one in enumerate(found):
        if min(size_of(one.box)) < _MIN_SIDE:
            dropped.add(i)
        for j, other in enumerate(found[i + 1 :], i + 1):
            if i in dropped or j in dropped:
                continue
            share = area(intersection(one.box, other.box)) / min(area(one.box), area(other.box))
            labels = {one.label, other.label}
            if "inline_formula" in labels:
                if share > _MAX_INLINE_FORMULA_OVERLAP:
                    dropped |= {k for k in (i, j) if found[k].label == "inline_formula"}
            elif share > _MAX_OVERLAP and not _may_overlap(labels) and _polygons_overlap(one, other):
                dropped.add(j if area(one.box) >= area(other.box) else i)
    return [each for index, each in enumerate(found) if index not in dropped]


def _may_overlap(labels: set[str]) -> bool:
    """A picture may lie on any other kind of region, but text within a table is read with the table."""
    if len(labels) == 1 or not labels & _MAY_OVERLAP:
        return False
    return "table" not in labels or labels <= _MAY_OVERLAP


def _polygons_overlap(one: Detection, other: Detection) -> bool:
    """On a skewed page, a short line may lie within its neighbour's box and yet outside its polygon."""
    if not (one.polygon or other.polygon):
        return True
    shapes = [np.array(each.polygon) if each.polygon else corners_of(each.box) for each in (one, other)]
    return shared_area(*shapes) >= _MAX_OVERLAP * min(map(polygon_area, shapes))


def joined(found: Sequence[Detection]) -> list[list[Detection]]:
    """Text that goes on in the next column, or beside a picture, is read as one stack."""
    obstacles = [each for each in found if each.label in PICTURES or each.label == "table"]
    groups: list[list[Detection]] = []
    last: list[Detection] = []  # the latest group that is no obstacle
    for each in found:
        if last and each.label == last[-1].label == "text" and _continues(last[-1].box, each.box, obstacles):
            last.append(each)
        else:
            groups.append([each])
            last = last if each in obstacles else groups[-1]
    return [
        part for group in groups for part in ([[each] for each in group] if _too_tall(group) else [group])
    ]


def stacked(boxes: Sequence[Box]) -> tuple[Size, list[int]]:
    """The stack's size, and each box's distance from its left edge."""
    width, lefts = size_of(boxes[0])[0], [0]
    for before, box in pairwise(boxes):
        own = size_of(box)[0]
        beside, wider = box[0] > before[2], max(width, own)
        share = 0 if not beside and abs(box[0] - before[0]) <= _ALIGNED else 0.5 if beside else 1
        lefts = [*(left + int((wider - width) * share) for left in lefts), int((wider - own) * share)]
        width = wider
    return (width, sum(size_of(box)[1] for box in boxes)), lefts


def _too_tall(group: Sequence[Detection]) -> bool:
    width, height = stacked([each.box for each in group])[0]
    return height >= 3 * width


def _continues(before: Box, box: Box, obstacles: Sequence[Detection]) -> bool:
    widest, highest = map(max, size_of(before), size_of(box))
    if min(before[2], box[2]) <= max(before[0], box[0]):
        return 0 < box[0] - before[2] < 0.3 * widest and box[1] < before[3]
    one_edge = (abs(box[0] - before[0]) <= _ALIGNED) != (abs(box[2] - before[2]) <= _ALIGNED)
    near = box[3] >= before[1] and abs(box[1] - before[3]) < 0.5 * highest
    return (
        one_edge and near and any(area(intersection(around([before, box]), each.box)) for each in obstacles)
    )
