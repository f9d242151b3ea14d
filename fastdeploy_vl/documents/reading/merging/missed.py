"""Asks the model again about what it left out, where the printed words alone do not tell the structure.

Missed prose costs no request. A missed table, formula or diagram does.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.elements import FORMULA, MARGINS, TABLE, TEXT, Element, area, intersection
from fastdeploy_vl.documents.reading.draft import Draft
from fastdeploy_vl.documents.reading.flow import is_lone_marker
from fastdeploy_vl.documents.reading.ink import geometry
from fastdeploy_vl.documents.reading.ink.crops import crop_of, with_margin
from fastdeploy_vl.documents.reading.lines import Line, box_of, looks_like_math, text_rows
from fastdeploy_vl.documents.reading.merging.placing import Placement
from fastdeploy_vl.documents.records import Cause, Check, Doubt

_MIN_TABLE_ROWS = 3  # Fewer rows with several cells are a letterhead or a pair of signatures.
_MAX_CELL_WIDTH = 18  # Two wider lines side by side, in ems, are two columns of prose.


def read_missed_regions(draft: Draft) -> Draft:
    if not draft.lines:
        return draft
    blocks = [
        block for block in _leftover_blocks(draft) if _looks_like_table(block) or looks_like_math(block)
    ]
    if not blocks:
        return draft

    if draft.recipe.has_layout:
        _ask_about(blocks, draft)
        blocks = _leftover_blocks(draft)
    for block in blocks:
        if looks_like_math(block) and len(text_rows(block)) > 1:
            message = (
                f"a formula at {list(box_of(block))} could not be read, and has only its printed characters"
            )
            draft.doubts.append(Doubt(Cause.UNREAD, message))
        elif _looks_like_table(block):
            draft.insert([Element(TABLE, "", box_of(block))])
    return draft


def _ask_about(blocks: Sequence[Sequence[Line]], draft: Draft) -> None:
    crops = []
    for block in blocks:
        box = geometry.with_neighbours(box_of(block), draft.ink.strays, block[0].size)
        crop = crop_of(with_margin(box, block[0].size, draft.page.box), _boxes_of(block))
        crops.append(crop._replace(category=FORMULA if looks_like_math(block) else TEXT))

    readings = draft.read_again([draft.recipe.second_question(draft.page, crop) for crop in crops])
    for crop, reading in zip(crops, readings, strict=False):
        new = []
        for element in reading.elements:
            box = intersection(element.box or crop.box, crop.box)
            # A crop's edges are not the page's margins.
            category = TEXT if element.category in MARGINS else element.category
            if area(box) and not (element.doubt and category == FORMULA):
                new.append(replace(element, category=category, box=box))
        found = "\n".join(element.text for element in new)
        draft.checks.append(Check("second reading", crop.box, "no element has these words", found))
        draft.insert(new)


def _leftover_blocks(draft: Draft) -> list[list[Line]]:
    """Groups the lines that no element has into compact blocks."""
    placement = Placement(draft.elements, draft.lines, draft.page, draft.ink)
    by_box = {line.box: line for line in placement.leftovers if not line.is_turned}
    owned = [placement.lines_of(index) for index in range(len(placement.elements))]
    obstacles = [box_of(lines) for lines in owned if lines]
    groups = geometry.blocks(_boxes_of(list(by_box.values())), obstacles, math.inf)
    return [
        [by_box[left, top, right, bottom] for left, top, right, bottom in group.tolist()] for group in groups
    ]


def _boxes_of(lines: Sequence[Line]) -> Array:
    return np.array([line.box for line in lines], int).reshape(-1, 4)


def _looks_like_table(block: Sequence[Line]) -> bool:
    rows = text_rows(line for line in block if not is_lone_marker(line))
    full = [
        row for row in rows if len(row) > 1 and min(line.width / line.size for line in row) < _MAX_CELL_WIDTH
    ]
    return len(full) >= _MIN_TABLE_ROWS and 2 * len(full) >= len(rows)
