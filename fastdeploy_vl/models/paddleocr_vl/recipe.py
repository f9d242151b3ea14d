"""PaddleOCR-VL reads single regions. A detector finds those of a page."""

import contextlib
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from fastdeploy_vl.checkpoint.files import read_text
from fastdeploy_vl.checkpoint.source import Checkpoint, is_hub_id
from fastdeploy_vl.core.elements import (
    CHART,
    FOOTER,
    FORMULA,
    HEADER,
    PICTURE,
    TABLE,
    TEXT,
    Box,
    Element,
    around,
    moved,
    size_of,
)
from fastdeploy_vl.core.errors import CheckpointError, FastDeployVLError, InputError
from fastdeploy_vl.core.runtime import paddle_folder
from fastdeploy_vl.inputs.patches import AreaOptions
from fastdeploy_vl.models.paddleocr_vl.detections import PICTURES, Detection, joined, stacked
from fastdeploy_vl.models.paddleocr_vl.detector import FILES, Detector
from fastdeploy_vl.models.recipe import Answer, Choices, Crop, PageView, Question, Recipe, Region

logger = logging.getLogger(__name__)

_TASKS = {"text": TEXT, "table": TABLE, "formula": FORMULA, "chart": CHART}
_PROMPTS = {
    TEXT: "OCR:",
    TABLE: "Table Recognition:",
    FORMULA: "Formula Recognition:",
    CHART: "Chart Recognition:",
}
_REGION_AREA = AreaOptions(min_pixels=112_896, max_pixels=1_003_520)
_CATEGORIES = {  # by the detector's label; the others are text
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


@dataclass(frozen=True)
class PaddleOcrVlRecipe(Recipe):
    name = "paddleocr-vl"
    served_as = "paddleocrvl"
    dpi = 144
    tasks = tuple(_TASKS)

    detector: Detector | None = None

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        return bool(checkpoint.config["model_type"] == "paddleocr_vl")

    @classmethod
    def chosen(cls, choices: Choices) -> Recipe:
        category, one_region = _TASKS[choices.task or "text"], bool(choices.task or choices.prompt)
        if one_region and choices.layout_model:
            raise InputError("a task or a prompt reads the page as one region, so it takes no layout model")
        detector = None
        try:
            detector = None if one_region else _open_detector(choices.layout_model or _detector_for(choices))
        except FastDeployVLError as error:
            if choices.layout_model:
                raise
            logger.warning(
                "PaddleOCR-VL reads each page as one region, without its layout detector: %s", error
            )
        return cls(choices.prompt or _PROMPTS[category], choices.options, category, detector)

    @property
    def has_layout(self) -> bool:
        return self.detector is not None

    @property
    def transcribes(self) -> bool:
        return self.prompt in (_PROMPTS[TEXT], _PROMPTS[TABLE])

    def questions(self, page: PageView, box: Box) -> list[Question]:
        if not self.detector:
            return super().questions(page, box)
        image = page.cut(box, size_of(box))
        return [self._question(image, group, box) for group in joined(self.detector.find(image))]

    def second_question(self, page: PageView, crop: Crop) -> Question:
        question = super().second_question(page, crop)
        return self._of_a_region(question) if self.detector else question

    def elements(self, answer: Answer, region: Region) -> tuple[list[Element], list[str]]:
        if region.prefix == "## " and (number := re.match(r"\s*\d+((?:\.\d+)+)", answer.text)):
            region = replace(region, prefix=f"{'#' * min(2 + number[1].count('.'), 6)} ")
        return super().elements(answer, region)

    def _question(self, image: Image.Image, group: Sequence[Detection], within: Box) -> Question:
        label, boxes = group[0].label, [each.box for each in group]
        category, (size, lefts) = _CATEGORIES.get(label, TEXT), stacked(boxes)
        parts = tuple(moved(box, *within[:2]) for box in boxes)
        region = Region(around(parts), size, category, _PREFIXES.get(label, ""), parts)
        if label in PICTURES:
            return Question(region, None)
        stack, top = Image.new("RGB", size, "white"), 0
        for box, left in zip(boxes, lefts, strict=True):
            stack.paste(image.crop(box), (left, top))
            top += size_of(box)[1]
        return self._of_a_region(Question(region, trimmed(stack) if category == FORMULA else stack))

    def _of_a_region(self, question: Question) -> Question:
        merged = _REGION_AREA.merged_with(given := AreaOptions.from_aliases(self.options))
        options = given | {name: merged[name] for name in ("min_pixels", "max_pixels")}
        return replace(
            question, prompt=_PROMPTS.get(question.region.category, _PROMPTS[TEXT]), options=options
        )


def trimmed(formula: Image.Image) -> Image.Image:
    """Without its light margins. The authors weigh its channels as if they were blue, green and red."""
    grey = np.rint(np.asarray(formula) @ [0.114, 0.587, 0.299])
    dark = (grey - grey.min()) / max(np.ptp(grey), 1) * 255 < 201
    box = Image.fromarray(dark).getbbox()
    return formula.crop(box) if box and min(size_of(box)) > 2 else formula


def _detector_for(choices: Choices) -> str:
    """Releases from 1.5 on have V3. Their chat template ends in a line break, and not in a space."""
    later = bool(re.search(r"vl\W?1\.[5-9]", choices.model.lower()))
    with contextlib.suppress(CheckpointError):
        later |= bool(re.search(r"Assistant:(\\n|\n)", read_text(choices.folder / "chat_template.jinja")))
    return f"PaddlePaddle/PP-DocLayoutV{3 if later else 2}"


def _open_detector(name: str) -> Detector:
    paddle_folder()  # before any download
    if not is_hub_id(name):
        return Detector(Path(os.path.expanduser(name)))
    from fastdeploy_vl.checkpoint import hub  # slow to import

    return Detector(hub.fetch_files(name, FILES))
