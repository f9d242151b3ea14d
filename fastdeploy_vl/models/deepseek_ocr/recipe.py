"""DeepSeek-OCR and DeepSeek-OCR-2 read a page into Markdown, with a label and a box before each block."""

import re
from dataclasses import dataclass, field, replace

from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.core.elements import TEXT, Element
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.models.deepseek_ocr.canvas import canvas_for
from fastdeploy_vl.models.deepseek_ocr.hyphens import with_closed_hyphens
from fastdeploy_vl.models.deepseek_ocr.layout import read_layout, read_lines, read_located
from fastdeploy_vl.models.deepseek_ocr.references import END_TOKEN, without_references
from fastdeploy_vl.models.deepseek_ocr.versions import VERSIONS, version_of
from fastdeploy_vl.models.recipe import Answer, Choices, Crop, NoRepeat, PageView, Question, Recipe, Region

_GROUNDING = "<|grounding|>"
_REFERENCE = "<|ref|>"  # A prompt with this marker asks where something is.
_LAYOUT_PROMPT = f"{_GROUNDING}Convert the document to markdown."
_LINES_PROMPT = f"{_GROUNDING}OCR this image."
_TEXT_PROMPT = "Free OCR."
_TASK_PROMPTS = {"text": _TEXT_PROMPT, "figure": "Parse the figure."}
# The authors' prompts begin with the image, which a message brings by itself. A shell leaves \n as typed.
_LEADING_IMAGE = re.compile(r"\A\s*<image>(?:\s|\\n)*")

# The authors score both versions with these sizes. Their other ones are stricter, and so would sooner put a
# wrong value into a row of equal cells. Runaways that slip through are stopped anyway.
_NO_REPEAT = NoRepeat(ngram_size=40, window_size=90, exempt_tokens={"<td>": 128821, "</td>": 128822})


@dataclass(frozen=True)
class DeepseekOcrRecipe(Recipe):
    """Both versions have the same prompts and replies, and each one's own resolution is its default."""

    name = "deepseek-ocr"
    served_as = "deepseekocr"
    dpi = 144
    tasks = tuple(_TASK_PROMPTS)

    # This follows from the model, which a saved page's key names already.
    version: int | None = field(default=None, repr=False)

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.model_type in VERSIONS

    @classmethod
    def from_choices(cls, choices: Choices) -> Recipe:
        if choices.layout_model:
            raise InputError(f"the family {cls.name} finds its own layout, and takes no layout model")
        version = version_of(choices.model, choices.folder)
        if choices.task == "figure" and version == 2:
            raise InputError("DeepSeek-OCR-2 does not know the task figure: use DeepSeek-OCR for it")
        if choices.prompt:
            prompt = _LEADING_IMAGE.sub("", choices.prompt).strip()
        else:
            prompt = _TASK_PROMPTS[choices.task] if choices.task else _LAYOUT_PROMPT
        return cls(prompt, choices.options, version=version)

    @property
    def has_layout(self) -> bool:
        return self.prompt.startswith(_GROUNDING)

    @property
    def transcribes(self) -> bool:
        return self.has_layout or self.prompt == _TEXT_PROMPT

    @property
    def follows_instructions(self) -> bool:
        return False

    def crop_question(self, page: PageView, crop: Crop) -> Question:
        is_whole_page = not crop.line_height
        question = super().crop_question(page, crop) if is_whole_page else self._about_crop(page, crop)
        return replace(question, special_tokens=True, no_repeat=_NO_REPEAT)

    def elements(self, answer: Answer, region: Region) -> tuple[list[Element], list[str]]:
        if self.has_layout and not region.is_plain:
            if self.prompt == _LINES_PROMPT:
                return read_lines(answer, region.frame)
            elements, problems = read_layout(answer, region.frame, is_crop=region.is_crop)
            if self.version == 1:
                elements = with_closed_hyphens(elements)
            return elements, problems
        if _REFERENCE in self.prompt and not self.has_layout:
            return read_located(answer, region.frame)

        # The reply to a user's own prompt keeps its boxes, which may be all that was asked for.
        text = without_references(answer.text) if self.transcribes else answer.text
        text = text.replace(END_TOKEN, "").strip()
        confidence = answer.confidence(0, len(answer.text))
        if not text:
            return [], []
        return [Element(TEXT, text, region.frame, confidence)], []

    def _about_crop(self, page: PageView, crop: Crop) -> Question:
        canvas = canvas_for(page, crop)
        if self.has_layout and not crop.lettering:
            region = Region(canvas.frame, canvas.image.size, crop.category, is_crop=True)
            prompt = self.prompt
        else:
            # Asked for the layout of lettering, the model would say once more that it is a picture.
            region = Region(crop.box, canvas.image.size, is_plain=True)
            prompt = _TEXT_PROMPT if self.has_layout else self.prompt
        return Question(region, canvas.image, prompt, self.options, max_tokens=crop.max_tokens)
