"""A page as it is seen: its pixels, and the words that a PDF visibly draws on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from PIL import Image

from fastdeploy_vl.core.elements import Box, Element, Size, size_of


class Word(NamedTuple):
    text: str  # between two spaces; one that a hyphen breaks over two lines is whole, without that hyphen
    box: Box
    font: str
    turn: int = 0  # the degrees, clockwise, by which the page must turn for it to be upright


@dataclass(frozen=True)
class Page:
    image: Image.Image  # RGB
    words: Sequence[Word] = ()  # in the order in which they are drawn
    problems: Sequence[str] = ()  # of the rendering
    render: Callable[[Box, Size], Image.Image] | None = None  # a part, anew
    given: list[Element] = field(default_factory=list)  # if the file has its content only as data

    @property
    def box(self) -> Box:
        return 0, 0, *self.image.size

    def cut(self, box: Box, size: Size) -> Image.Image:
        if self.render and size[0] > 1.2 * size_of(box)[0]:
            return self.render(box, size)
        return (self.image if box == self.box else self.image.crop(box)).resize(
            size, Image.Resampling.BICUBIC
        )

    def turned(self, degrees: int) -> "Page":
        """Clockwise, by a multiple of 90."""
        if not degrees:
            return self
        image, render = self.image.rotate(-degrees, expand=True), self.render
        words = [
            word._replace(box=_turned(word.box, self.image.size, degrees), turn=(word.turn - degrees) % 360)
            for word in self.words
        ]

        def render_turned(box: Box, size: Size) -> Image.Image:
            assert render
            part = render(_turned(box, image.size, 360 - degrees), size if degrees == 180 else size[::-1])
            return part.rotate(-degrees, expand=True)

        return replace(self, image=image, words=words, render=render and render_turned)


def _turned(box: Box, size: Size, degrees: int) -> Box:
    for _ in range(degrees // 90):
        box, size = (size[1] - box[3], box[0], size[1] - box[1], box[2]), size[::-1]
    return box
