"""Reads a page with PaddleOCR-VL, which takes one region at a time.

A layout detector finds the regions, and each is sent with the prompt for its category. With a task or a
prompt of the user's, the whole page is one region. The task "spotting" finds each line and its corners.
"""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image

from fastdeploy_vl.checkpoint.source import Checkpoint, is_hub_id
from fastdeploy_vl.core.elements import (
    CHART,
    FOOTER,
    FORMULA,
    HEADER,
    MAX_HEADING_LEVEL,
    PICTURE,
    TABLE,
    TEXT,
    Box,
    Element,
    Polygon,
    around,
    moved,
    size_of,
)
from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.runtime import paddle_folder
from fastdeploy_vl.models.paddleocr_vl.areas import REGION_AREA, with_area
from fastdeploy_vl.models.paddleocr_vl.detections import PICTURES, Detection, joined, stacked
from fastdeploy_vl.models.paddleocr_vl.detector import FILES, Detector
from fastdeploy_vl.models.paddleocr_vl.outlines import cut_out
from fastdeploy_vl.models.paddleocr_vl.releases import Release, release_of
from fastdeploy_vl.models.paddleocr_vl.spotting import SPOTTING_PROMPT, SpottingRecipe, without_coordinates
from fastdeploy_vl.models.recipe import Answer, Choices, Crop, PageView, Question, Recipe, Region

logger = logging.getLogger(__name__)

_TASKS = {"text": TEXT, "table": TABLE, "formula": FORMULA, "chart": CHART}
_PROMPTS = {
    TEXT: "OCR:",
    TABLE: "Table Recognition:",
    FORMULA: "Formula Recognition:",
    CHART: "Chart Recognition:",
}
_SEAL_PROMPT = "Seal Recognition:"
_CATEGORIES = {  # The keys are the detector's labels. Any other label stands for text.
    **dict.fromkeys(PICTURES, PICTURE),
    **dict.fromkeys(("display_formula", "inline_formula"), FORMULA),
    **dict.fromkeys(("header", "header_image", "aside_text"), HEADER),
    **dict.fromkeys(("footer", "footer_image", "number"), FOOTER),
    **dict.fromkeys(("footnote", "vision_footnote"), "Footnote"),
    "table": TABLE,
    "doc_title": "Title",
    "paragraph_title": "Section-header",
    "figure_title": "Caption",
}
_PREFIXES = {"doc_title": "# ", "paragraph_title": "## "}
_SUBSECTION_NUMBER = re.compile(r"\s*\d+((?:\.\d+)+)")  # This finds a number such as 2.1 or 2.1.3.

# The authors weigh a formula's channels as if they were blue, green and red.
_GREY_WEIGHTS = [0.114, 0.587, 0.299]
_INK_THRESHOLD = 201  # A darker grey is ink, once the contrast is stretched to run from 0 to 255.
_MIN_TRIMMED_SIDE = 3  # A formula whose ink spans fewer pixels keeps its margins.


@dataclass(frozen=True)
class DetectedRegion(Region):
    """A region that the layout detector found."""

    polygon: Polygon | None = None  # It was cut out along this, in the page's pixels.


@dataclass(frozen=True)
class PaddleOcrVlRecipe(Recipe):
    name = "paddleocr-vl"
    served_as = "paddleocrvl"
    dpi = 144
    tasks = (*_TASKS, "seal", "spotting")

    detector: Detector | None = None
    # Releases from 1.5 on read seals. The repr, which is part of a saved page's key, leaves this out,
    # since that key names the model already.
    reads_seals: bool = field(default=False, repr=False)

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        return bool(checkpoint.config["model_type"] == "paddleocr_vl")

    @classmethod
    def from_choices(cls, choices: Choices) -> Recipe:
        release = release_of(choices.model, choices.folder)
        if not (choices.task or choices.prompt):
            detector = _chosen_detector(choices.layout_model, release)
            return cls(_PROMPTS[TEXT], choices.options, TEXT, detector, reads_seals=release is Release.LATER)

        if choices.layout_model:
            raise InputError("a task or a prompt reads the page as one region, so it takes no layout model")
        _check_knows_task(release, choices.task)
        if choices.task == "spotting":
            return SpottingRecipe(
                choices.prompt or SPOTTING_PROMPT, choices.options, is_later_release=release is Release.LATER
            )
        if choices.task == "seal":
            return cls(choices.prompt or _SEAL_PROMPT, choices.options)
        category = _TASKS[choices.task or "text"]
        return cls(choices.prompt or _PROMPTS[category], choices.options, category)

    @property
    def has_layout(self) -> bool:
        return self.detector is not None

    @property
    def transcribes(self) -> bool:
        return self.prompt in (_PROMPTS[TEXT], _PROMPTS[TABLE])

    def questions(self, page: PageView, box: Box, small_print: float = 0) -> list[Question]:
        if not self.detector:
            return super().questions(page, box)
        image = page.cut(box, size_of(box))
        return [self._question(image, group, box) for group in joined(self.detector.find(image))]

    def crop_question(self, page: PageView, crop: Crop) -> Question:
        question = super().crop_question(page, crop)
        return self._with_region_prompt(question) if self.detector else question

    def elements(self, answer: Answer, region: Region) -> tuple[list[Element], list[str]]:
        if self.prompt in (*_PROMPTS.values(), _SEAL_PROMPT):  # A user's own prompt may ask for coordinates.
            answer = without_coordinates(answer)
        if region.category == PICTURE:  # Seals are the only pictures that are read.
            return [_seal_of(answer, region)], []
        if region.prefix == "## ":
            region = replace(region, prefix=_section_prefix(answer.text))
        return super().elements(answer, region)

    def _question(self, image: Image.Image, group: Sequence[Detection], within: Box) -> Question:
        """Returns the question about a group of detections in `image`, the page's part `within`."""
        label = group[0].label
        region = _region_of(group, within)
        is_read_seal = label == "seal" and self.reads_seals
        if label in PICTURES and not is_read_seal:
            return Question(region, None)

        stack = _stack_of(image, group)
        if region.category == FORMULA:
            stack = trim_margins(stack)
        question = self._with_region_prompt(Question(region, stack))
        return replace(question, prompt=_SEAL_PROMPT) if is_read_seal else question

    def _with_region_prompt(self, question: Question) -> Question:
        """Gives a question the prompt of its region's category, and the image size for regions."""
        prompt = _PROMPTS.get(question.region.category, _PROMPTS[TEXT])
        return replace(question, prompt=prompt, options=with_area(self.options, REGION_AREA))


def _section_prefix(heading: str) -> str:
    """Returns the Markdown mark of a section's heading: "## " for 2, "### " for 2.1, and so on."""
    number = _SUBSECTION_NUMBER.match(heading)
    dots = number[1].count(".") if number else 0
    level = min(2 + dots, MAX_HEADING_LEVEL)
    return "#" * level + " "


def _region_of(group: Sequence[Detection], within: Box) -> DetectedRegion:
    """Places detections on the page. They were found in its part `within`."""
    label = group[0].label
    left, top, _, _ = within
    size, _ = stacked([each.box for each in group])
    parts = tuple(moved(each.box, left, top) for each in group)
    polygon = None
    if len(group) == 1 and group[0].polygon:
        polygon = tuple((x + left, y + top) for x, y in group[0].polygon)
    category = _CATEGORIES.get(label, TEXT)
    return DetectedRegion(around(parts), size, category, _PREFIXES.get(label, ""), parts, polygon=polygon)


def _stack_of(image: Image.Image, group: Sequence[Detection]) -> Image.Image:
    """Cuts the regions out, and puts each below the one before."""
    size, lefts = stacked([each.box for each in group])
    stack = Image.new("RGB", size, "white")
    top = 0
    for detection, left in zip(group, lefts, strict=True):
        part = cut_out(image, detection.box, detection.polygon)
        stack.paste(part, (left, top))
        top += part.height
    return stack


def _seal_of(answer: Answer, region: Region) -> Element:
    """Gives a seal as a picture with its text. A seal has few words, so an unfinished reply is dropped."""
    if answer.is_unfinished:
        return Element(PICTURE, "", region.frame)
    return Element(PICTURE, answer.text.strip(), region.frame, answer.confidence(0, len(answer.text)))


def trim_margins(formula: Image.Image) -> Image.Image:
    """Returns the image of a formula without its light margins."""
    grey = np.rint(np.asarray(formula) @ _GREY_WEIGHTS)
    stretched = (grey - grey.min()) / max(np.ptp(grey), 1) * 255
    ink_box = Image.fromarray(stretched < _INK_THRESHOLD).getbbox()
    if ink_box is None or min(size_of(ink_box)) < _MIN_TRIMMED_SIDE:
        return formula
    return formula.crop(ink_box)


def _check_knows_task(release: Release, task: str | None) -> None:
    """Refuses a task that the model may not know, since it would answer all the same."""
    if task in ("seal", "spotting") and release is Release.FIRST:
        raise InputError(
            f"the task {task} needs PaddleOCR-VL-1.5 or later, but the checkpoint has 1.0's chat template"
        )
    # Spotting may be tried, since a reply without positions shows that the model does not know it.
    if task == "seal" and release is Release.UNKNOWN:
        raise InputError(
            "the task seal needs PaddleOCR-VL-1.5 or later, and the model's name does not tell its version: "
            f"serve it under a name such as PaddleOCR-VL-1.6, or give the prompt {_SEAL_PROMPT!r} instead"
        )


def _chosen_detector(name: str | None, release: Release) -> Detector | None:
    """Opens the user's detector, or else the release's own if that can be had."""
    if name:
        return _open_detector(name)
    version = 3 if release is Release.LATER else 2
    try:
        return _open_detector(f"PaddlePaddle/PP-DocLayoutV{version}")
    except FastDeployVLError as error:
        logger.warning("PaddleOCR-VL reads each page as one region, without its layout detector: %s", error)
        return None


def _open_detector(name: str) -> Detector:
    paddle_folder()  # This fails before any download if Paddle is missing.
    if not is_hub_id(name):
        return Detector(Path(os.path.expanduser(name)))
    from fastdeploy_vl.checkpoint import hub  # It is slow to import.

    return Detector(hub.fetch_files(name, FILES))
