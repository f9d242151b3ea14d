"""Asks dots.ocr for the layout of a whole page."""

import math
from dataclasses import dataclass, replace

from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.core.elements import Element, Size, moved, size_of
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import parse
from fastdeploy_vl.inputs.patches import MAX_RATIO, AreaOptions, Patching
from fastdeploy_vl.inputs.processor import Options
from fastdeploy_vl.models.dots_ocr.layout import read_layout
from fastdeploy_vl.models.dots_ocr.prompt import layout_prompt, prompt_in
from fastdeploy_vl.models.recipe import Answer, Choices, Crop, PageView, Question, Recipe, Region

# These limits on an image's area apply where the model's own are unknown, as with a server.
_AREA = AreaOptions(min_pixels=3136, max_pixels=11289600)
_PATCHING = Patching(patch=14, merge=2, head_dim=128)
_MARKER = "<|img|><|imgpad|><|endofimg|>"  # This stands for the image in a prompt.


@dataclass(frozen=True)
class DotsOcrRecipe(Recipe):
    """Asks for a page's layout as JSON.

    The reply's boxes are in pixels of the image that the model saw. So the recipe picks a size that the
    processor will not change, and scales the boxes from it to the page.
    """

    name = "dots.ocr"
    served_as = "dotsm?ocr"
    boxes_in_pixels = True

    area: AreaOptions = _AREA

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        return bool(checkpoint.config["model_type"] == "dots_ocr")

    @classmethod
    def from_choices(cls, choices: Choices) -> Recipe:
        return cls(choices.prompt or layout_prompt(), choices.options)

    @classmethod
    def prompt_in(cls, text: str) -> str:
        """Returns the whole text, unless it is the authors' prompts.py."""
        return prompt_in(text) or text

    def with_image_options(self, resolved: Options | None) -> Recipe:
        if not isinstance(resolved, AreaOptions):
            given = AreaOptions.from_aliases(self.options)
            limits = {name: value for name, value in given.items() if "_pixels" in name}
            resolved = parse(AreaOptions, _AREA.merged_with(limits), "mm_processor_kwargs", InputError)
        return replace(self, area=resolved)

    @property
    def has_layout(self) -> bool:
        return True

    def crop_question(self, page: PageView, crop: Crop) -> Question:
        size = self._sent_size(size_of(crop.box))
        # The limits are widened to hold this size, so that the processor does not resize the image.
        limits = {
            "min_pixels": min(self.area.min_pixels, math.prod(size)),
            "max_pixels": max(self.area.max_pixels, math.prod(size)),
        }
        options = AreaOptions.from_aliases(self.options) | limits
        # Without the marker, vLLM puts a newline before the prompt.
        prompt = _MARKER + self.prompt.removeprefix(_MARKER)
        image = page.cut(crop.box, size)
        return Question(Region(crop.box, size), image, prompt, options, max_tokens=crop.max_tokens)

    def _sent_size(self, size: Size) -> Size:
        """Returns a size of whole tokens, with an aspect ratio of at most `MAX_RATIO`."""
        columns, rows = _PATCHING.token_grid(size, self.area)
        min_tokens = math.ceil(max(columns, rows) / MAX_RATIO)
        token_pixels = _PATCHING.patch * _PATCHING.merge
        return max(columns, min_tokens) * token_pixels, max(rows, min_tokens) * token_pixels

    def elements(self, answer: Answer, region: Region) -> tuple[list[Element], list[str]]:
        layout = read_layout(answer.text, region.size, size_of(region.frame), answer.confidence)
        left, top = region.frame[:2]
        elements = []
        for element in layout.elements:
            box_on_page = moved(element.box, left, top) if element.box else None
            elements.append(replace(element, box=box_on_page))
        return elements, layout.problems
