"""Has the model read some blocks of a page from crops, and merges each reading with its printed lines.

A region is a block that the layout analysis could not write from the PDF alone, and its `doubt` says why. A
glance is a cheap request for only the first tokens of a reading, which tell whether a region is a picture.
"""

from collections.abc import Mapping, Sequence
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
from fastdeploy_vl.documents.reading.audit.report import finding_in
from fastdeploy_vl.documents.reading.draft import Draft
from fastdeploy_vl.documents.reading.ink.crops import crop_of, with_margin
from fastdeploy_vl.documents.reading.ink.finding import long_lines
from fastdeploy_vl.documents.reading.layout.block import Block, NotPlain
from fastdeploy_vl.documents.reading.merging.merge import merged
from fastdeploy_vl.documents.reading.merging.missed import is_flat
from fastdeploy_vl.documents.reading.merging.transcripts import blocks_of
from fastdeploy_vl.documents.reading.scans import uncovered
from fastdeploy_vl.documents.reading.scans.vetting import believable_elements
from fastdeploy_vl.documents.records import Check
from fastdeploy_vl.models.recipe import Crop

# A model names a crop's first element within this many tokens. Given more, it may describe a chart at length.
_GLANCE_TOKENS = 48
_GLANCE_REDUCTION = 2  # A glance need not make out the letters, so it may see them this much smaller.
_MIN_LABELS = 6  # A reading of fewer labels is short anyway.
_MIN_PICTURE_SHARE = 0.3  # A picture on this share of a region shows that the region is nothing else.


def read_regions(regions: Sequence[Block], draft: Draft) -> list[list[Element]]:
    """Gives each region's elements.

    It raises `NotPlain`, so that the model reads the whole page, if a region with printed lines gets no
    usable reading.
    """
    crops = {region: _crop_of(region, draft) for region in regions}
    pictures = _mere_pictures(crops, draft)
    others = {region: crop for region, crop in crops.items() if region not in pictures}
    readings = _read(others, draft)

    all_elements = []
    for region, crop in crops.items():
        if region in pictures:
            elements = _as_picture(region, draft)
        else:
            elements = _elements_of(region, readings[region], draft)
        draft.checks.append(
            Check("region", crop.box, region.doubt, "\n".join(each.text for each in elements))
        )
        all_elements.append(elements)
    return all_elements


def _read(crops: Mapping[Block, Crop], draft: Draft) -> dict[Block, RegionReading]:
    questions = [draft.recipe.crop_question(draft.page, crop) for crop in crops.values()]
    readings = draft.asker.read(questions, draft.page, draft.asker.backend.crops_at_once)
    return {
        region: _within(crop, reading, draft)
        for (region, crop), reading in zip(crops.items(), readings, strict=True)
    }


def _mere_pictures(crops: Mapping[Block, Crop], draft: Draft) -> set[Block]:
    """Gives the figures with many labels that a glance shows to be pictures or charts."""
    glances = {
        region: crop._replace(max_tokens=_GLANCE_TOKENS, line_height=_GLANCE_REDUCTION * crop.line_height)
        for region, crop in crops.items()
        if draft.recipe.has_layout and region.category == PICTURE and _has_scattered_text(region, draft)
    }
    pictures = set()
    for region, reading in _read(glances, draft).items():
        boxes = [each.box for each in reading.elements if each.box and each.category in (PICTURE, CHART)]
        if sum(map(area, boxes)) >= _MIN_PICTURE_SHARE * area(region.box):
            pictures.add(region)
    return pictures


def _has_scattered_text(region: Block, draft: Draft) -> bool:
    """Tells whether a figure's text is many short labels, and no sentences."""
    boxes = _text_boxes(region, draft)
    return len(boxes) >= _MIN_LABELS and 2 * len(long_lines(boxes, uncovered.PROSE_ASPECT)) < len(boxes)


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
    """Clips a reading's elements to their crop. Headers and footers become text, as a crop has no margins."""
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
    """Turns the reading of a region into its final elements, or raises `NotPlain` if it is unusable."""
    categories = {element.category for element in reading.elements}
    if region.category == PICTURE and categories and categories <= {PICTURE, CHART}:
        return _as_picture(region, draft)
    if not region.lines:
        return _lettering_of(region, reading, draft)

    is_usable = bool(categories) and not reading.unfinished
    if region.category in (FORMULA, TABLE):
        is_usable = is_usable and not categories.isdisjoint((FORMULA, TABLE))
    elements = merged(reading.elements, region.lines, draft) if is_usable else []

    # A formula in one row of sound characters is surer in the print than in a reading that differs from it.
    is_misread = not is_usable or any(finding_in(element, draft) for element in elements)
    if is_misread and region.category == FORMULA and is_flat(region.lines, draft):
        return merged([], region.lines, draft)  # Without elements, this writes from the print alone.
    if not is_usable:
        raise NotPlain(region.doubt)
    return elements


def _as_picture(region: Block, draft: Draft) -> list[Element]:
    """Gives the picture, and any prose or table that is printed on it."""
    picture = Element(PICTURE, "", region.box)
    return merged([picture], region.lines, draft) if region.lines else [picture]


def _lettering_of(region: Block, reading: RegionReading, draft: Draft) -> list[Element]:
    """Gives the elements of a region without printed lines.

    These are the texts that its ink makes believable. The picture stays if there are none, or if the model
    saw a picture or a chart.
    """
    lettering = uncovered.Block(draft.ink.lines_in(region.box), region.box, in_picture=False)
    texts = [each for each in believable_elements(reading, lettering, draft, []) if each.text]
    texts = [each for each in texts if each.category != CHART]  # A chart's values would be estimates.
    if not texts or any(each.category in (PICTURE, CHART) for each in reading.elements):
        return [Element(PICTURE, "", region.box), *texts]
    return texts
