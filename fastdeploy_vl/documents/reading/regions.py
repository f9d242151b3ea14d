"""Has the model read some blocks of a page from crops, and merges each reading with its printed lines."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.elements import (
    CHART,
    FORMULA,
    MARGINS,
    PICTURE,
    TABLE,
    TEXT,
    Element,
    area,
    intersection,
)
from fastdeploy_vl.documents.backends.asking import RegionReading
from fastdeploy_vl.documents.reading.draft import Draft
from fastdeploy_vl.documents.reading.ink.crops import crop_of, with_margin
from fastdeploy_vl.documents.reading.layout.block import Block, NotPlain
from fastdeploy_vl.documents.reading.merging.merge import merged
from fastdeploy_vl.documents.reading.merging.transcripts import blocks_of
from fastdeploy_vl.documents.reading.scans import uncovered
from fastdeploy_vl.documents.reading.scans.vetting import believable_elements
from fastdeploy_vl.documents.records import Check
from fastdeploy_vl.models.recipe import Crop


def read_regions(regions: Sequence[Block], draft: Draft) -> list[list[Element]]:
    """Gives each region's elements. It raises `NotPlain` if a reading does not settle its region's doubt."""
    crops = [_crop_of(region, draft) for region in regions]
    questions = [draft.recipe.second_question(draft.page, crop) for crop in crops]
    readings = draft.asker.read(questions, draft.page, draft.asker.backend.crops_at_once)

    all_elements = []
    for region, crop, reading in zip(regions, crops, readings, strict=True):
        elements = _elements_of(region, _within(crop, reading, draft), draft)
        draft.checks.append(
            Check("region", crop.box, region.doubt, "\n".join(each.text for each in elements))
        )
        all_elements.append(elements)
    return all_elements


def _crop_of(region: Block, draft: Draft) -> Crop:
    box = with_margin(region.box, draft.sheet.body_size, draft.page.box)
    crop = crop_of(box, _text_boxes(region, draft))
    if draft.recipe.has_layout and region.category == FORMULA:
        return crop._replace(category=FORMULA)
    return crop


def _text_boxes(region: Block, draft: Draft) -> Array:
    """Gives the boxes of a region's printed lines and of its lettering."""
    printed = np.array([line.box for line in region.lines if not line.is_turned], int).reshape(-1, 4)
    boxes = np.vstack([printed, draft.ink.lines_in(region.box)])
    return boxes if len(boxes) else np.array([region.box])


def _within(crop: Crop, reading: RegionReading, draft: Draft) -> RegionReading:
    """Keeps a reading's elements to their crop, whose edges are not the page's margins."""
    read = reading.elements
    if not draft.recipe.has_layout:
        read = [block for element in read for block in blocks_of(element)]
    elements = []
    for element in read:
        box = intersection(element.box or crop.box, crop.box)
        category = TEXT if element.category in MARGINS else element.category
        if area(box):
            elements.append(replace(element, category=category, box=box))
    return reading._replace(elements=elements)


def _elements_of(region: Block, reading: RegionReading, draft: Draft) -> list[Element]:
    categories = {element.category for element in reading.elements}
    if region.category == PICTURE and categories & {PICTURE, CHART} and not categories - {PICTURE, CHART}:
        return merged([Element(PICTURE, "", region.box)], region.lines, draft)
    if not region.lines:
        return _lettering_of(region, reading, draft)
    if reading.unfinished or not reading.elements:
        raise NotPlain(region.doubt)
    if region.category in (FORMULA, TABLE) and region.category not in categories:
        raise NotPlain(region.doubt)
    return merged(reading.elements, region.lines, draft)


def _lettering_of(region: Block, reading: RegionReading, draft: Draft) -> list[Element]:
    """Gives the text that suits a picture's ink, or else the picture."""
    lettering = uncovered.Block(draft.ink.lines_in(region.box), region.box, in_picture=False)
    texts = [each for each in believable_elements(reading, lettering, draft, []) if each.text]
    if not texts or any(each.category in (PICTURE, CHART) for each in reading.elements):
        return [Element(PICTURE, "", region.box), *texts]
    return texts
