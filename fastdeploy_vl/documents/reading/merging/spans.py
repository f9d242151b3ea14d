"""An element's text as pieces that still know their printed word."""

from collections.abc import Sequence
from dataclasses import dataclass

from fastdeploy_vl.documents.reading.lines import Line
from fastdeploy_vl.documents.sources.printed import Word


@dataclass(frozen=True)
class Span:
    """A piece of an element's text."""

    text: str  # This is LaTeX if `is_math` is set, and otherwise plain text.
    space: str = " "  # This stands before it: nothing, a space or a line break.
    word: Word | None = None  # The span has this word's style.
    line: Line | None = None
    is_math: bool = False
    is_unreadable: bool = False  # Its characters are not sound, and the model did not read it.
    is_doubted: bool = False  # It is math of the model's that lacks some printed character.
    broken: str = ""  # It is the first half of this word, such as "long-term", and has lost its hyphen.


def plain_text_of(spans: Sequence[Span]) -> str:
    return "".join(span.space + span.text for span in spans).lstrip()


def between_spaces(spans: Sequence[Span]) -> list[list[Span]]:
    """Groups the spans that have no space between them."""
    chunks: list[list[Span]] = []
    for span in spans:
        if span.space or not chunks:
            chunks.append([])
        chunks[-1].append(span)
    return chunks
