"""From the detector's rows to the regions that are read, by the rules of the authors' pipeline."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.elements import Box, Size, area, around, intersection, size_of

PICTURES = {"image", "header_image", "footer_image", "chart", "seal"}

_V2_COLUMNS = 8  # label, score, box, and two of order; V3 has one of order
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
_LEAST_SIDE, _ALIGNED = 6, 5  # pixels


class Detection(NamedTuple):
    label: str
    box: Box


def kept_detections(rows: Array, labels: Sequence[str], size: Size) -> list[Detection]:
    page, second = (0, 0, *size), rows.shape[1] == _V2_COLUMNS
    places: dict[Detection, tuple[float, ...]] = {}
    for index, score, *values in rows[np.argsort(-rows[:, 1], kind="stable")].tolist():
        if not 0 <= index < len(labels):
            continue
        left, top, right, bottom = map(round, values[:4])
        found = Detection(label := labels[int(index)], (left, top, right, bottom))
        threshold = _V2_THRESHOLDS.get(label, _V2_THRESHOLD) if second else _V3_THRESHOLD
        if score > float(np.float32(threshold)) and not any(_suppresses(better, found) for better in places):
            places[found] = values[4], -values[-1]
    kept, most = list(places), (0.82 if size[0] > size[1] else 0.93) * area(page)
    kept = [
        each for each in kept if each.label != "image" or area(intersection(each.box, page)) <= most
    ] or kept
    kept = [each for each in kept if not any(_absorbs(other, each) for other in kept)]
    clipped = [
        Detection(label, intersection(box, page)) for label, box in sorted(kept, key=places.__getitem__)
    ]
    return _without_overlaps([each for each in clipped if area(each.box) and each.label != "reference"])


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
        if min(size_of(one.box)) < _LEAST_SIDE:
            dropped.add(i)
        for j, other in enumerate(found[i + 1 :], i + 1):
            if i in dropped or j in dropped:
                continue
            share, labels = (
                area(intersection(one.box, other.box)) / min(area(one.box), area(other.box)),
                {one.label, other.label},
            )
            if "inline_formula" in labels:
                dropped |= {k for k in (i, j) if share > 0.5 and found[k].label == "inline_formula"}
            elif share > 0.7 and not (
                len(labels) > 1
                and labels & _MAY_OVERLAP
                and ("table" not in labels or labels <= _MAY_OVERLAP)
            ):
                dropped.add(j if area(one.box) >= area(other.box) else i)
    return [each for index, each in enumerate(found) if index not in dropped]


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
