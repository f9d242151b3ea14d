"""How each family is asked to read a page, and what its reply means."""

import contextlib
import math
import os
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from fastdeploy_vl.checkpoint.source import open_checkpoint
from fastdeploy_vl.documents.backends import Backend
from fastdeploy_vl.documents.elements import CHART, FORMULA, TABLE, TEXT, Element, Size
from fastdeploy_vl.documents.layout import read_layout
from fastdeploy_vl.documents.repetition import RepetitionGuard
from fastdeploy_vl.documents.sources import MAX_PAGE_PIXELS
from fastdeploy_vl.documents.tables import otsl_to_html
from fastdeploy_vl.errors import CheckpointError, FastDeployVLError
from fastdeploy_vl.inputs.patches import MAX_RATIO, AreaOptions, Patching

DOTS_OCR, PADDLEOCR_VL, OTHER = FAMILIES = "dots.ocr", "paddleocr-vl", "other"
MODEL_TYPES = {"dots_ocr": DOTS_OCR, "paddleocr_vl": PADDLEOCR_VL}
TASKS = {  # PaddleOCR-VL's prompts, and what each yields
    "text": ("OCR:", TEXT),
    "table": ("Table Recognition:", TABLE),
    "formula": ("Formula Recognition:", FORMULA),
    "chart": ("Chart Recognition:", CHART),
}
TRANSCRIBE = "Transcribe the text on this page."

DOTS_AREA = AreaOptions(min_pixels=3136, max_pixels=11289600)
_DOTS_PATCHING = Patching(patch=14, merge=2, head_dim=128)
_DOTS_MARKER = "<|img|><|imgpad|><|endofimg|>"


def served_family(model: str) -> str:
    """By the folder's config.json if there is one, else by the name. Nothing is downloaded."""
    if os.path.isdir(os.path.expanduser(model)):
        with contextlib.suppress(CheckpointError):
            return MODEL_TYPES[open_checkpoint(model, MODEL_TYPES, weights=False).config["model_type"]]
        model = os.path.basename(os.path.abspath(model))
    name = re.sub(r"[^a-z]", "", model.lower())
    return DOTS_OCR if re.search("dotsm?ocr", name) else PADDLEOCR_VL if "paddleocrvl" in name else OTHER


@dataclass(frozen=True)
class Reading:
    """What the model said about a page. It is saved, and all else follows from it."""

    reply: str
    page_size: Size
    model_size: Size  # of the image that was sent
    problems: list[str]


@dataclass(frozen=True)
class Reader:
    """Reads the page as one region."""

    prompt: str
    options: Mapping[str, Any]  # mm_processor_kwargs
    category: str = TEXT

    def read(self, page: Image.Image, backend: Backend, stop: threading.Event) -> Reading:
        size, prompt, options = self._request(page.size)
        guard, reason = RepetitionGuard(), None
        image = page if size == page.size else page.resize(size, Image.Resampling.BICUBIC)
        with contextlib.closing(backend.stream(image, prompt, options)) as chunks:
            for text, finish_reason in chunks:
                reason = reason or finish_reason
                if guard.add(text) or stop.is_set():
                    break
        if not guard.repeated and reason not in ("stop", "length", "eos", "eos_token"):
            raise FastDeployVLError("the reply broke off" + (f" ({reason})" if reason else ""))
        guard.finish(cut_off=reason == "length")
        problems = []
        if guard.repeated:
            problems.append("the model repeated itself and was stopped")
        elif reason == "length":
            problems.append("the reply was cut off at the limit of tokens")
        return Reading(guard.text, page.size, size, problems)

    def elements(self, reading: Reading) -> tuple[list[Element], list[str]]:
        """The page's elements, and what was wrong with the reply's form."""
        if not (text := reading.reply.strip()):
            return [], []
        text = otsl_to_html(text) if self.category == TABLE else text
        return [Element(self.category, text, (0, 0, *reading.page_size))], []

    def _request(self, size: Size) -> tuple[Size, str, Mapping[str, Any]]:
        scale = min(1, math.sqrt(MAX_PAGE_PIXELS / math.prod(size)))
        return (max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)), self.prompt, self.options


@dataclass(frozen=True)
class LayoutReader(Reader):
    """dots.ocr. Its boxes are in the pixels that it sees, so we send a size that nothing will change."""

    area: AreaOptions = DOTS_AREA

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
        options = AreaOptions.respelled(self.options) | limits
        # Without the marker, vLLM puts a newline before the prompt.
        return (width, height), _DOTS_MARKER + self.prompt.removeprefix(_DOTS_MARKER), options
