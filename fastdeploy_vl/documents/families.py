"""Which family a model is of, and how that family is asked to read a page.

It is here, and not under models/, because parsing with a server has neither a checkpoint nor Paddle.
"""

import contextlib
import logging
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from fastdeploy_vl.checkpoint.source import open_checkpoint
from fastdeploy_vl.core.errors import CheckpointError, InputError
from fastdeploy_vl.core.validation import parse
from fastdeploy_vl.documents import dots_prompt
from fastdeploy_vl.documents.elements import CHART, FORMULA, TABLE, TEXT, Element, Size
from fastdeploy_vl.documents.layout import read_layout
from fastdeploy_vl.documents.readers import Reader, Reading
from fastdeploy_vl.inputs.patches import MAX_RATIO, AreaOptions, Patching
from fastdeploy_vl.inputs.processor import Options

if TYPE_CHECKING:
    from fastdeploy_vl.engine.engine import Engine

logger = logging.getLogger(__name__)

DOTS_OCR, PADDLEOCR_VL, OTHER = FAMILIES = "dots.ocr", "paddleocr-vl", "other"
DPI = {DOTS_OCR: 200, PADDLEOCR_VL: 144, OTHER: 200}  # as the makers render
TASKS = {  # PaddleOCR-VL's prompts, and what each yields
    "text": ("OCR:", TEXT),
    "table": ("Table Recognition:", TABLE),
    "formula": ("Formula Recognition:", FORMULA),
    "chart": ("Chart Recognition:", CHART),
}
_MODEL_TYPES = {"dots_ocr": DOTS_OCR, "paddleocr_vl": PADDLEOCR_VL}
_TRANSCRIBE = "Transcribe the text on this page."

_DOTS_AREA = AreaOptions(min_pixels=3136, max_pixels=11289600)
_DOTS_PATCHING = Patching(patch=14, merge=2, head_dim=128)
_DOTS_MARKER = "<|img|><|imgpad|><|endofimg|>"


def served_family(model: str) -> str:
    """By the folder's config.json if there is one, else by the name. Nothing is downloaded."""
    if os.path.isdir(os.path.expanduser(model)):
        with contextlib.suppress(CheckpointError):
            return _MODEL_TYPES[open_checkpoint(model, _MODEL_TYPES, weights=False).config["model_type"]]
        model = os.path.basename(os.path.abspath(model))
    name = re.sub(r"[^a-z]", "", model.lower())
    return DOTS_OCR if re.search("dotsm?ocr", name) else PADDLEOCR_VL if "paddleocrvl" in name else OTHER


def local_family(model: "str | os.PathLike[str] | Engine") -> str:
    if not isinstance(model, str | os.PathLike):
        return _MODEL_TYPES.get(model.model_type, OTHER)
    from fastdeploy_vl.models.registry import FAMILIES

    return _MODEL_TYPES.get(open_checkpoint(model, FAMILIES, weights=False).config["model_type"], OTHER)


def prompt_in_file(text: str) -> str:
    """The whole text, unless it is dots.ocr's prompts.py."""
    return dots_prompt.prompt_in(text) or text


def reader_for(
    family: str, task: str | None, prompt: str | None, options: Mapping[str, Any], *, served: bool
) -> Reader:
    """Also tells the user of a family that finds no layout."""
    if family == PADDLEOCR_VL:
        task = task or "text"
        logger.info(
            "PaddleOCR-VL reads each page as one region, with the task '%s'. "
            "For mixed pages, run PaddleOCR's layout pipeline on `fastdeploy-vl serve`.",
            task,
        )
        task_prompt, category = TASKS[task]
        return Reader(prompt or task_prompt, options, category)
    if task is not None:
        raise InputError("only PaddleOCR-VL has tasks; if this model is one, say so with --family")
    if family == DOTS_OCR:
        return LayoutReader(prompt or dots_prompt.layout_prompt(), options)
    advice = " If the server runs dots.ocr or PaddleOCR-VL, say so with --family." if served else ""
    logger.info("This model transcribes each page, without a layout.%s", advice)
    return Reader(prompt or _TRANSCRIBE, options)


@dataclass(frozen=True)
class LayoutReader(Reader):
    """dots.ocr. Its boxes are in the pixels that it sees, so we send a size that nothing will change."""

    area: AreaOptions = _DOTS_AREA

    def fitted(self, resolved: Options | None) -> "LayoutReader":
        if not isinstance(resolved, AreaOptions):
            given = AreaOptions.from_aliases(self.options)
            limits = {name: value for name, value in given.items() if "_pixels" in name}
            resolved = parse(AreaOptions, _DOTS_AREA.merged_with(limits), "mm_processor_kwargs", InputError)
        return replace(self, area=resolved)

    def elements(self, reading: Reading) -> tuple[list[Element], list[str]]:
        layout = read_layout(reading.reply, reading.model_size, reading.page_size)
        return layout.elements, layout.problems

    def _request(self, size: Size) -> tuple[Size, str, Mapping[str, Any]]:
        grid = _DOTS_PATCHING.token_grid(size, self.area)
        least, unit = math.ceil(max(grid) / MAX_RATIO), _DOTS_PATCHING.patch * _DOTS_PATCHING.merge
        width, height = (max(side, least) * unit for side in grid)
        limits = {
            "min_pixels": min(self.area.min_pixels, width * height),
            "max_pixels": max(self.area.max_pixels, width * height),
        }
        options = AreaOptions.from_aliases(self.options) | limits
        # Without the marker, vLLM puts a newline before the prompt.
        return (width, height), _DOTS_MARKER + self.prompt.removeprefix(_DOTS_MARKER), options
