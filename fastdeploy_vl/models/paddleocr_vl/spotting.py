"""Spotting, from PaddleOCR-VL-1.5 on: each line of text in an image, with the four corners around it."""

import re
from dataclasses import dataclass, field, replace

from PIL import Image

from fastdeploy_vl.core.elements import TEXT, Box, Element, Polygon, around, line_as_markdown, size_of
from fastdeploy_vl.models.paddleocr_vl.areas import SPOTTING_AREA, with_area
from fastdeploy_vl.models.recipe import Answer, Crop, PageView, Question, Recipe, Region, scaled, within_limit

SPOTTING_PROMPT = "Spotting:"

_MIN_UNDOUBLED_SIDE = 1500  # The authors double an image if both its sides have fewer pixels.
_MAX_COORDINATE = 1000  # Corners are in thousandths of the image's sides.
_COORDINATES_PER_LINE = 8

_COORDINATE = re.compile(r"<\|LOC_(\d{1,9})\|>")
# The authors' parser also takes a form with these marks around the text and the coordinates.
_MARK = re.compile(r"<\|(?:TEXT_START|TEXT_END|LOC_BEGIN|LOC_END|LOC_SEP)\|>|</s>")
# A runaway may have been cut amid a token.
_UNFINISHED_TOKEN = re.compile(r"<\|[A-Z_0-9]*\|?\Z")
# A line's coordinates follow its text, and end it.
_LINE_END = re.compile(r"(?:<\|LOC_\d{1,9}\|> *)+|\n|\Z")

_NO_POSITIONS = "the reply has no positions"
_MAY_BE_TOO_OLD = f"{_NO_POSITIONS}; spotting needs PaddleOCR-VL-1.5 or later"


@dataclass(frozen=True)
class SpottingRecipe(Recipe):
    """Reads a page's lines in one request. They stay as the model gives them, and are not merged."""

    name = "paddleocr-vl"

    # This follows from the model, which a saved page's key names already.
    is_later_release: bool = field(default=False, repr=False)

    @property
    def has_layout(self) -> bool:
        return True

    @property
    def transcribes(self) -> bool:
        """The checks would make paragraphs of the lines, and take a photograph's shapes for lost text."""
        return False

    def crop_question(self, page: PageView, crop: Crop) -> Question:
        image = page.cut(crop.box, within_limit(size_of(crop.box)))
        if max(image.size) < _MIN_UNDOUBLED_SIDE:
            image = image.resize(scaled(image.size, 2), Image.Resampling.LANCZOS)
        return Question(
            Region(crop.box, image.size),
            image,
            self.prompt,
            with_area(self.options, SPOTTING_AREA),
            special_tokens=True,
            max_tokens=crop.max_tokens,
        )

    def elements(self, answer: Answer, region: Region) -> tuple[list[Element], list[str]]:
        elements, problems = read_spotting(answer, region.frame)
        if problems == [_NO_POSITIONS] and not self.is_later_release:
            return elements, [_MAY_BE_TOO_OLD]
        return elements, problems


def read_spotting(answer: Answer, frame: Box) -> tuple[list[Element], list[str]]:
    """Gives an element for each line, and what was wrong with the reply. The image shows `frame`.

    A line whose coordinates are broken keeps its text, and spoils no other line.
    """
    # Blanking the marks keeps each token's place, by which confidences are looked up.
    reply = _MARK.sub(lambda mark: " " * len(mark[0]), answer.text)
    reply = _UNFINISHED_TOKEN.sub("", reply)
    elements = []
    start = 0
    for line_end in _LINE_END.finditer(reply):
        text = reply[start : line_end.start()].strip()
        if text:
            coordinates = [int(digits) for digits in _COORDINATE.findall(line_end[0])]
            polygon = _polygon_of(coordinates, frame)
            box = around((x, y, x, y) for x, y in polygon) if polygon else None
            # The coordinates' tokens are left out, since a neighbouring value is always nearly as likely.
            confidence = answer.confidence(start, line_end.start())
            elements.append(Element(TEXT, line_as_markdown(text), box, confidence, polygon=polygon))
        start = line_end.end()

    unplaced = sum(element.box is None for element in elements)
    if not unplaced:
        return elements, []
    if not _COORDINATE.search(reply):
        return elements, [_NO_POSITIONS]
    return elements, [f"{unplaced} line(s) have no usable position"]


def without_coordinates(answer: Answer) -> Answer:
    """Leaves only the text of a reply. Given a whole page, the model may spot its lines unasked."""
    text = _COORDINATE.sub("", answer.text)
    return replace(answer, text=text, ends=[min(end, len(text)) for end in answer.ends])


def _polygon_of(coordinates: list[int], frame: Box) -> Polygon | None:
    if len(coordinates) != _COORDINATES_PER_LINE or max(coordinates) > _MAX_COORDINATE:
        return None
    left, top, _, _ = frame
    width, height = size_of(frame)
    xs = [left + round(x * width / _MAX_COORDINATE) for x in coordinates[0::2]]
    ys = [top + round(y * height / _MAX_COORDINATE) for y in coordinates[1::2]]
    return tuple(zip(xs, ys, strict=True))
