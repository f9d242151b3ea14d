"""How a family reads a page: its regions, what is asked of each, and how a reply becomes elements.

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

MAX_SENT_PIXELS = 16_000_000
_TRANSCRIBE = "Transcribe the text on this page."


class PageView(Protocol):
    def cut(self, box: Box, size: Size) -> Image.Image:
        """That part of the page at this size. A PDF is rendered again where that adds detail."""


@dataclass(frozen=True)
class Region:
    """What a reply is about."""

    frame: Box  # the part of the page that the image shows; it may reach beyond the page
    size: Size  # of the image
    category: str = TEXT  # for a reply that does not say
    prefix: str = ""  # Markdown's mark for a heading, if the region is one
    parts: Sequence[Box] = ()  # A layout detector found these boxes, which are read in this order.
    is_crop: bool = False  # A recipe sets this if it reads a crop's reply unlike a page's.
    is_plain: bool = False  # The question asks for text alone, even if the recipe has a layout.


class Crop(NamedTuple):
    """A part of a page that is to be read."""

    box: Box
    line_height: float = 0  # in the page's pixels
    category: str = TEXT
    max_tokens: int | None = None
    last: bool = False  # an earlier try has failed, and there will be no other
    lettering: bool = False  # a few words on a picture


class NoRepeat(NamedTuple):
    """A rule against repeated n-grams, as `SamplingParams` has it."""

    ngram_size: int
    window_size: int
    exempt_tokens: Mapping[str, int]  # Each comes with its id in the published vocabulary.


@dataclass(frozen=True)
class Question:
    region: Region
    image: Image.Image | None  # It is None for a picture, which is not read, and for a question about text.
    prompt: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)  # mm_processor_kwargs
    special_tokens: bool = False  # whether the reply needs them
    max_tokens: int | None = None
    prediction: str = ""  # the visible words of the PDF there
    schema: Mapping[str, Any] | None = None  # that the reply must follow
    about_fields: bool = False  # so the limit on a page's tokens does not apply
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
    ends: Sequence[int] = ()  # where each token ends in the text, if there are logprobs
    logprobs: Sequence[float] = ()

    @property
    def is_unfinished(self) -> bool:
        return self.ending is not Ending.COMPLETE

    def confidence(self, start: int, end: int) -> float | None:
        """Of the tokens that end within this span."""
        own = self.logprobs[bisect.bisect_right(self.ends, start) : bisect.bisect_right(self.ends, end)]
        return round(math.exp(sum(own) / len(own)), 3) if own else None


class Choices(NamedTuple):
    """Reading options chosen by the user."""

    model: str
    task: str | None
    prompt: str | None
    options: Mapping[str, Any]
    layout_model: str | None
    served: bool
    folder: Path  # the checkpoint's; with a server, it may not exist


@dataclass(frozen=True)
class Recipe:
    """By itself, a plain transcription. Saved pages are reused only by a recipe with the same repr."""

    name: ClassVar[str] = "other"
    served_as: ClassVar[str] = ""  # a pattern for the letters of a served model's name
    dpi: ClassVar[int] = 200  # as the authors render
    tasks: ClassVar[Sequence[str]] = ()
    boxes_in_pixels: ClassVar[bool] = False  # so that a server's resizing moves them

    prompt: str
    options: Mapping[str, Any]
    category: str = TEXT

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        return True

    @classmethod
    def chosen(cls, choices: Choices) -> "Recipe":
        """It may download what it needs, and tell the user what to expect."""
        advice = " If the server runs a model that finds one, say so with --family." if choices.served else ""
        logger.info("This model transcribes each page, without a layout.%s", advice)
        return cls(choices.prompt or _TRANSCRIBE, choices.options)

    @classmethod
    def prompt_in(cls, text: str) -> str:
        """Of a prompt file."""
        return text

    def fitted(self, resolved: Options | None) -> "Recipe":
        """For a model whose image options, with ours applied, are `resolved`. A server's are unknown."""
        return self

    @property
    def has_layout(self) -> bool:
        """Whether each element has a box of its own, and not just the page's."""
        return False

    @property
    def transcribes(self) -> bool:
        """Whether a reply is sure to be meant as the page's words. Another prompt may ask for anything."""
        return self.has_layout or self.prompt == _TRANSCRIBE

    @property
    def follows_instructions(self) -> bool:
        """Whether the model answers questions about a page, and does not only read it."""
        return not self.has_layout

    def questions(self, page: PageView, box: Box, small_print: float = 0) -> list[Question]:
        """Gives the first questions about a page, or a tall one's piece, in reading order.

        `small_print` is the height of a scan's small lines, in the page's pixels. It is 0 if unknown.
        """
        return [self.second_question(page, Crop(box, category=self.category))]

    def second_question(self, page: PageView, crop: Crop) -> Question:
        region = Region(crop.box, size := within_limit(size_of(crop.box)), crop.category)
        return Question(
            region, page.cut(crop.box, size), self.prompt, self.options, max_tokens=crop.max_tokens
        )

    def elements(self, answer: Answer, region: Region) -> tuple[list[Element], list[str]]:
        """Also what was wrong with the reply's form."""
        text, confidence = answer.text.strip(), answer.confidence(0, len(answer.text))
        if region.prefix:
            text = text and region.prefix + " ".join(text.split())
        parts = [(region.category, otsl_to_html(text) if region.category == TABLE else text)]
        if region.category == TEXT and (split := split_otsl(text)):
            parts = [(TEXT, split[0]), (TABLE, otsl_to_html(split[1])), (TEXT, split[2])]
        return [Element(category, text, region.frame, confidence) for category, text in parts if text], []


def within_limit(size: Size) -> Size:
    return scaled(size, min(1, math.sqrt(MAX_SENT_PIXELS / math.prod(size))))


def scaled(size: Size, factor: float) -> Size:
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)


def paper_colour(image: Image.Image) -> tuple[int, ...]:
    """Gives the median colour of an image's border, with which a crop is padded."""
    pixels = np.asarray(image)
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    return tuple(np.median(border, axis=0).astype(int).tolist())
