"""Defines the result of reading a page. Every later stage works from these types."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Literal

from PIL import Image

from fastdeploy_vl.core.elements import Box, Element, Size


class Cause(Enum):
    """The kinds of doubt. Saved pages hold these values, so they must not change."""

    SOURCE = "source"  # The file could not be drawn in full.
    CUT_OFF = "cut off"  # A reply reached the limit of tokens.
    RUNAWAY = "runaway"  # A reply repeated itself, and was stopped.
    MALFORMED = "malformed"  # A reply was not in its family's format.
    ELEMENT = "element"  # The checks could not confirm an element.
    UNREAD = "unread"  # Some text on the page is in no element.
    WORDS = "words"  # The result and the PDF's words differ.
    INTERRUPTED = "interrupted"  # A second reading failed, so the next run reads the page again.
    UNKNOWN = "unknown"  # Only the message was saved.


class Reader(Enum):
    """Who read a page. Saved pages and the JSON hold these values, so they must not change."""

    PDF = "pdf"  # Its own words and layout sufficed.
    BOTH = "pdf+model"  # The model read only some of its regions.
    MODEL = "model"
    NOBODY = "none"  # It is blank.


@dataclass(frozen=True)
class Doubt:
    """A reason why a page may be wrong or incomplete. Code looks at the cause, and people at the message."""

    cause: Cause
    message: str


@dataclass(frozen=True)
class Check:
    """One thing that checking did to a page."""

    kind: Literal[
        "whole page", "region", "second reading", "correction", "text layer", "dropped", "boxes scaled"
    ]
    box: Box | None
    before: str  # This is the text that was replaced or dropped, or why the model was asked.
    after: str  # This is the text that came of it, if any was used.


@dataclass(frozen=True)
class PageResult:
    """A page that was read, or one that failed and has only its `error`."""

    number: int  # Pages count from 1.
    size: Size = (0, 0)  # This is the size of the upright page, on which the boxes lie.
    elements: Sequence[Element] = ()
    doubts: Sequence[Doubt] = ()
    checks: Sequence[Check] = ()
    rotation: int = 0  # The page was turned clockwise by this many degrees.
    error: str | None = None
    read_by: Reader = Reader.MODEL

    @property
    def failed(self) -> bool:
        return self.error is not None

    @property
    def is_interrupted(self) -> bool:
        """Tells whether reading the page again may give a better result."""
        return any(doubt.cause is Cause.INTERRUPTED for doubt in self.doubts)

    @property
    def problems(self) -> list[str]:
        """Gives the doubts as users see them."""
        return [doubt.message for doubt in self.doubts]


@dataclass(frozen=True)
class FinishedPage:
    """The outcome of a page's job."""

    result: PageResult
    rendered: Image.Image | None = None  # This is the page as it lies in its file, if it could be drawn.

    def upright_image(self) -> Image.Image | None:
        """Gives the picture on which the result's boxes lie. A page that failed has none."""
        if self.rendered is None or self.result.failed:
            return None
        return self.rendered.rotate(-self.result.rotation, expand=True)
