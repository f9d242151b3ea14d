"""dots.ocr reads a whole page into a layout."""

import math
from dataclasses import dataclass, replace

from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.core.elements import Element, moved, size_of
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import parse
from fastdeploy_vl.inputs.patches import MAX_RATIO, AreaOptions, Patching
from fastdeploy_vl.inputs.processor import Options
from fastdeploy_vl.models.dots_ocr.layout import read_layout
from fastdeploy_vl.models.dots_ocr.prompt import layout_prompt, prompt_in
from fastdeploy_vl.models.recipe import Answer, Choices, Crop, PageView, Question, Recipe, Region

_AREA = AreaOptions(min_pixels=3136, max_pixels=11289600)
_PATCHING = Patching(patch=14, merge=2, head_dim=128)
_MARKER = "<|img|><|imgpad|><|endofimg|>"


@dataclass(frozen=True)
class DotsOcrRecipe(Recipe):
    """Its boxes are in the pixels that it sees, so we send a size that nothing should change."""

    name = "dots.ocr"
    served_as = "dotsm?ocr"
    boxes_in_pixels = True

    area: AreaOptions = _AREA

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        return bool(checkpoint.config["model_type"] == "dots_ocr")

    @classmethod
    def chosen(cls, choices: Choices) -> Recipe:
        return cls(choices.prompt or layout_prompt(), choices.options)

    @classmethod
    def prompt_in(cls, text: str) -> str:
        """The whole text, unless it is the authors' prompts.py."""
        return prompt_in(text) or text

    def fitted(self, resolved: Options | None) -> Recipe:
        if not isinstance(resolved, AreaOptions):
            given = AreaOptions.from_aliases(self.options)
            limits = {name: value for name, value in given.items() if "_pixels" in name}
            resolved = parse(AreaOptions, _AREA.merged_with(limits), "mm_processor_kwargs", InputError)
        return replace(self, area=resolved)

    @property
    def has_layout(self) -> bool:
        return True

    def second_question(self, page: PageView, crop: Crop) -> Question:
        grid = _PATCHING.token_grid(size_of(crop.box), self.area)
        least, unit = math.ceil(max(grid) / MAX_RATIO), _PATCHING.patch * _PATCHING.merge
        width, height = (max(side, least) * unit for side in grid)
        limits = {
            "min_pixels": min(self.area.min_pixels, width * height),
            "max_pixels": max(self.area.max_pixels, width * height),
        }
        prompt = _MARKER + self.prompt.removeprefix(_MARKER)  # or vLLM puts a newline before the prompt
        options, size = AreaOptions.from_aliases(self.options) | limits, (width, height)
        return Question(
            Region(crop.box, size), page.cut(crop.box, size), prompt, options, max_tokens=crop.max_tokens
        )

    def elements(self, answer: Answer, region: Region) -> tuple[list[Element], list[str]]:
        layout = read_layout(answer.text, region.size, size_of(region.frame), answer.confidence)
        return [
            replace(each, box=each.box and moved(each.box, *region.frame[:2])) for each in layout.elements
        ], layout.problems
