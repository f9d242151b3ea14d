"""Handles a layout detector's regions: those of sound text need no request, and others keep their polygon."""

from collections.abc import Sequence
from dataclasses import replace

from fastdeploy_vl.core.elements import CHART, FORMULA, PICTURE, TABLE, Box, Element, as_markdown, expand
from fastdeploy_vl.documents.backends.asking import RegionReading
from fastdeploy_vl.documents.reading.draft import Sheet
from fastdeploy_vl.documents.reading.layout.characters import suspect_words
from fastdeploy_vl.documents.reading.layout.formulas import has_math
from fastdeploy_vl.documents.reading.lines import Line, in_row_order, lies_in, words_in
from fastdeploy_vl.models.paddleocr_vl.recipe import DetectedRegion
from fastdeploy_vl.models.recipe import Question, Region

_BOX_SLACK = 4  # A detector's box may miss its text by this many pixels.


def printed_readings(questions: Sequence[Question], sheet: Sheet) -> list[RegionReading | None]:
    """Gives each question's answer from the PDF's words, or None where the model must give it."""
    if not any(question.region.parts for question in questions) or suspect_words(sheet.lines):
        return [None] * len(questions)
    return [_printed_reading(question.region, sheet) for question in questions]


def with_polygon(reading: RegionReading, region: Region) -> RegionReading:
    """Gives a reading's elements the polygon along which their region was cut out, if there is one."""
    if not (isinstance(region, DetectedRegion) and region.polygon):
        return reading
    elements = [replace(element, polygon=region.polygon) for element in reading.elements]
    return reading._replace(elements=elements)


def _printed_reading(region: Region, sheet: Sheet) -> RegionReading | None:
    if region.category in (TABLE, FORMULA, PICTURE, CHART):
        return None
    parts = [_sound_lines_in(expand(box, _BOX_SLACK), sheet) for box in region.parts]
    if not (parts and all(parts)):
        return None
    lines = [line for part in parts for line in part]
    if has_math(lines):
        return None
    text = region.prefix + as_markdown(" ".join(line.text for line in lines))
    return RegionReading([Element(region.category, text, region.frame)])


def _sound_lines_in(box: Box, sheet: Sheet) -> list[Line]:
    """Gives the lines in a box, or none if anything else is written there too."""
    lines = [line for line in sheet.lines if lies_in(line.box, box)]
    if not lines or sheet.ink.has_letters_in(box) or not all(word.sound for word in words_in(lines)):
        return []
    return in_row_order(lines)
