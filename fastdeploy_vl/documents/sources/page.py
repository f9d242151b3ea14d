"""A page as it is seen: its pixels, and the words that a PDF visibly draws on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeAlias

from PIL import Image

from fastdeploy_vl.core.elements import Box, Element, Size, size_of
from fastdeploy_vl.documents.records import Doubt

PartRenderer: TypeAlias = Callable[[Box, Size], Image.Image]

_MAX_STRETCH = 1.2  # A part that is enlarged by more than this is rendered again, which adds detail.


class Word(NamedTuple):
    """The text between two spaces. A word that is broken over two lines is whole, without its hyphen."""

    text: str
    box: Box
    font: str
    turn: int = 0  # The page must turn clockwise by this many degrees for the word to be upright.


@dataclass(frozen=True)
class Page:
    """One page of a file, in RGB."""

    number: int
    image: Image.Image
    words: Sequence[Word] = ()  # They are in the order in which the PDF draws them.
    doubts: Sequence[Doubt] = ()  # They name what could not be drawn.
    render_part: PartRenderer | None = None  # Only a PDF can draw a part again at another size.
    given: Sequence[Element] = ()  # A file that has its content only as data needs no model.

    @property
    def box(self) -> Box:
        return 0, 0, *self.image.size

    def cut(self, box: Box, size: Size) -> Image.Image:
        """Gives a part of the page at the wanted size."""
        if self.render_part and size[0] > _MAX_STRETCH * size_of(box)[0]:
            return self.render_part(box, size)
        part = self.image if box == self.box else self.image.crop(box)
        return part.resize(size, Image.Resampling.BICUBIC)

    def turned(self, degrees: int) -> "Page":
        """Turns the page and its words clockwise, by a multiple of 90 degrees."""
        if not degrees:
            return self
        image = self.image.rotate(-degrees, expand=True)
        words = [_turned_word(word, self.image.size, degrees) for word in self.words]
        render_part = None
        if self.render_part:
            render_part = partial(_turned_part, self.render_part, image.size, degrees)
        return replace(self, image=image, words=words, render_part=render_part)


@dataclass(frozen=True)
class Pages:
    """An open file. A page is rendered only when it is asked for, by its number from 1."""

    count: int
    render: Callable[[int], Page]


def _turned_word(word: Word, page_size: Size, degrees: int) -> Word:
    box = _turned_box(word.box, page_size, degrees)
    return word._replace(box=box, turn=(word.turn - degrees) % 360)


def _turned_part(
    render_part: PartRenderer, page_size: Size, degrees: int, box: Box, size: Size
) -> Image.Image:
    """Renders a part of a turned page from the page as it lies in its file."""
    unturned_box = _turned_box(box, page_size, 360 - degrees)
    unturned_size = size if degrees == 180 else (size[1], size[0])
    return render_part(unturned_box, unturned_size).rotate(-degrees, expand=True)


def _turned_box(box: Box, page_size: Size, degrees: int) -> Box:
    width, height = page_size
    for _ in range(degrees // 90):
        left, top, right, bottom = box
        box = (height - bottom, left, height - top, right)
        width, height = height, width
    return box
