"""Defines how a family reads a page: its regions, what is asked of each, and how a reply becomes elements.

A recipe makes a `Question` for each region of a page. The caller gets the model's `Answer`, which the recipe
turns into elements: the page's paragraphs, tables, formulas and pictures, each with its category and box.

Recipes import no Paddle, since `parse` can work with only a server.
"""

import bisect
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from PIL import Image

from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.core.elements import TABLE, TEXT, Box, Element, Size, size_of
from fastdeploy_vl.inputs.processor import Options
from fastdeploy_vl.models.otsl import otsl_to_html, split_otsl

logger = logging.getLogger(__name__)

MAX_SENT_PIXELS = 16_000_000  # `within_limit` shrinks a larger image before it is sent to the model.
_TRANSCRIBE = "Transcribe the text on this page."


class PageView(Protocol):
    """A page from which images can be cut."""

    def cut(self, box: Box, size: Size) -> Image.Image:
        """Returns a part of the page at this size. A PDF is rendered again where that adds detail."""


@dataclass(frozen=True)
class Region:
    """The part of a page that a question and its reply are about."""

    frame: Box  # The image shows this part of the page, which may reach beyond the page's edges.
    size: Size  # This is the image's size.
    category: str = TEXT  # It applies if the reply names none.
    prefix: str = ""  # This is Markdown's mark for a heading, if the region is one.
    parts: Sequence[Box] = ()  # A layout detector found these boxes, which are read in this order.
    is_crop: bool = False  # A recipe sets this if it reads a crop's reply unlike a page's.
    is_plain: bool = False  # The question asks for text alone, even if the recipe has a layout.


class Crop(NamedTuple):
    """A part of a page that is to be read."""

    box: Box
    line_height: float = 0  # This is in the page's pixels. It is 0 if the lines were not measured.
    category: str = TEXT
    max_tokens: int | None = None
    last: bool = False  # An earlier try has failed, and there will be no other.
    lettering: bool = False  # The crop shows a few words on a picture.


class NoRepeat(NamedTuple):
    """A rule against repeated n-grams, as `SamplingParams` has it."""

    ngram_size: int
    window_size: int
    exempt_tokens: Mapping[str, int]  # Each comes with its id in the published vocabulary.


@dataclass(frozen=True)
class Question:
    """One request to the model."""

    region: Region
    image: Image.Image | None  # It is None for a picture, which is not read, and for a question about text.
    prompt: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)  # These are the `mm_processor_kwargs`.
    special_tokens: bool = False  # The reply must keep its special tokens.
    max_tokens: int | None = None
    # These are the PDF's visible words in the region. Speculative decoding takes its draft tokens from them.
    prediction: str = ""
    schema: Mapping[str, Any] | None = None  # The reply must follow this JSON schema.
    # The question extracts fields, such as an invoice's total. The limit on a page's tokens does not apply.
    about_fields: bool = False
    no_repeat: NoRepeat | None = None


class Ending(Enum):
    """The ways in which a reply ends."""

    COMPLETE = "complete"
    CUT_OFF = "cut off"  # It reached the limit of tokens.
    RUNAWAY = "runaway"  # It repeated itself, and was stopped.


@dataclass(frozen=True)
class Answer:
    """A model's reply to a question."""

    text: str
    ending: Ending = Ending.COMPLETE
    ends: Sequence[int] = ()  # If there are logprobs, this tells where each token ends in the text.
    logprobs: Sequence[float] = ()

    @property
    def is_unfinished(self) -> bool:
        return self.ending is not Ending.COMPLETE

    def confidence(self, start: int, end: int) -> float | None:
        """Returns the geometric mean of the probabilities of the tokens that end within this span."""
        first_token = bisect.bisect_right(self.ends, start)
        end_token = bisect.bisect_right(self.ends, end)
        logprobs = self.logprobs[first_token:end_token]
        if not logprobs:
            return None
        return round(math.exp(sum(logprobs) / len(logprobs)), 3)


class Choices(NamedTuple):
    """Reading options chosen by the user."""

    model: str
    task: str | None
    prompt: str | None
    options: Mapping[str, Any]  # These are the `mm_processor_kwargs`.
    layout_model: str | None  # This is a layout detector's folder or hub id.
    served: bool  # The model runs on a server, and not in this process.
    folder: Path  # This is the checkpoint's folder. With a server, it may not exist.


@dataclass(frozen=True)
class Recipe:
    """Asks for a plain transcription. A family's subclass asks in the way that its model was trained for.

    Saved pages are reused only by a recipe with the same repr.
    """

    name: ClassVar[str] = "other"
    # This pattern picks the recipe by a served model's name, in lower case and with only its letters kept.
    served_as: ClassVar[str] = ""
    dpi: ClassVar[int] = 200  # The model's authors render pages at this resolution.
    tasks: ClassVar[Sequence[str]] = ()
    boxes_in_pixels: ClassVar[bool] = False  # If they are, a server that resizes an image moves them.

    prompt: str
    options: Mapping[str, Any]  # These are the `mm_processor_kwargs`.
    category: str = TEXT  # A page that is read as one region gets this category.

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        """Tells whether this recipe is meant for the checkpoint."""
        return True

    @classmethod
    def from_choices(cls, choices: Choices) -> "Recipe":
        """Makes the recipe for the user's choices. It may download what it needs, and log what to expect."""
        advice = " If the server runs a model that finds one, say so with --family." if choices.served else ""
        logger.info("This model transcribes each page, without a layout.%s", advice)
        return cls(choices.prompt or _TRANSCRIBE, choices.options)

    @classmethod
    def prompt_in(cls, text: str) -> str:
        """Returns the prompt in the text of a prompt file."""
        return text

    def with_image_options(self, resolved: Options | None) -> "Recipe":
        """Returns the recipe, adapted to the image options that the model will use.

        `resolved` has the model's own options with the user's applied. It is None for a remote server.
        """
        return self

    @property
    def has_layout(self) -> bool:
        """Tells whether each element has a box of its own, and not just the page's."""
        return False

    @property
    def transcribes(self) -> bool:
        """Tells whether a reply is surely meant as the page's words. Another prompt may ask for anything."""
        return self.has_layout or self.prompt == _TRANSCRIBE

    @property
    def follows_instructions(self) -> bool:
        """Tells whether the model answers questions about a page, and does not only read it."""
        return not self.has_layout

    def questions(self, page: PageView, box: Box, small_print: float = 0) -> list[Question]:
        """Gives the first questions about a page, or a tall one's piece, in reading order.

        `small_print` is the height of a scan's small lines, in the page's pixels. It is 0 if unknown.
        """
        return [self.crop_question(page, Crop(box, category=self.category))]

    def crop_question(self, page: PageView, crop: Crop) -> Question:
        """Returns the question about one crop, such as a part of the page that has to be read again."""
        size = within_limit(size_of(crop.box))
        region = Region(crop.box, size, crop.category)
        image = page.cut(crop.box, size)
        return Question(region, image, self.prompt, self.options, max_tokens=crop.max_tokens)

    def elements(self, answer: Answer, region: Region) -> tuple[list[Element], list[str]]:
        """Returns the elements in a reply, and what was wrong with the reply's form."""
        text = answer.text.strip()
        if region.prefix and text:
            text = region.prefix + " ".join(text.split())
        confidence = answer.confidence(0, len(answer.text))
        elements = []
        for category, content in _split_at_table(text, region.category):
            if content:
                elements.append(Element(category, content, region.frame, confidence))
        return elements, []


def _split_at_table(text: str, category: str) -> list[tuple[str, str]]:
    """Returns the category and content of each part of a reply. An OTSL table becomes HTML."""
    if category == TABLE:
        return [(TABLE, otsl_to_html(text))]
    parts = split_otsl(text) if category == TEXT else None
    if parts is None:
        return [(category, text)]
    before, table, after = parts
    return [(TEXT, before), (TABLE, otsl_to_html(table)), (TEXT, after)]


def within_limit(size: Size) -> Size:
    """Shrinks a size to about `MAX_SENT_PIXELS`, if it is larger."""
    factor = math.sqrt(MAX_SENT_PIXELS / math.prod(size))
    return scaled(size, min(1, factor))


def scaled(size: Size, factor: float) -> Size:
    """Multiplies a size by a factor. Each side keeps at least one pixel."""
    width, height = size
    return max(round(width * factor), 1), max(round(height * factor), 1)


def paper_colour(image: Image.Image) -> tuple[int, ...]:
    """Gives the median colour of an image's border, with which a crop is padded."""
    pixels = np.asarray(image)
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    return tuple(np.median(border, axis=0).astype(int).tolist())
