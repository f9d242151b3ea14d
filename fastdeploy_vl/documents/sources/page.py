"""A page as it is seen: its pixels, and the words that a PDF visibly draws on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

from PIL import Image

from fastdeploy_vl.core.elements import Box, Element, Size, size_of, turned_box
from fastdeploy_vl.documents.records import Doubt
from fastdeploy_vl.documents.sources.printed import Printed, Word

PartRenderer: TypeAlias = Callable[[Box, Size], Image.Image]

_MAX_STRETCH = 1.2  # A part that is enlarged by more than this is rendered again, which adds detail.


@dataclass(frozen=True)
class Page:
    """One page of a file, in RGB."""

    number: int
    image: Image.Image
    printed: Printed = field(default_factory=Printed)
    doubts: Sequence[Doubt] = ()  # They name what could not be drawn.
    render_part: PartRenderer | None = None  # Only a PDF can draw a part again at another size.
    given: Sequence[Element] = ()  # A file that has its content only as data needs no model.

    @property
    def words(self) -> Sequence[Word]:
        return self.printed.words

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
        printed = self.printed.turned(self.image.size, degrees)
        render_part = None
        if self.render_part:
            render_part = partial(_turned_part, self.render_part, image.size, degrees)
        return replace(self, image=image, printed=printed, render_part=render_part)


@dataclass(frozen=True, repr=False)
class Origin:
    """All that it takes to open a file once more, perhaps in another process."""

    source: Path | bytes
    dpi: int
    password: str | None
    version: object = None  # This is what a file on disk was like when it was first opened.


@dataclass(frozen=True)
class Pages:
    """An open file. A page is rendered only when it is asked for, by its number from 1."""

    count: int
    render: Callable[[int], Page]
    is_pdf: bool = False
    origin: Origin | None = None


def _turned_part(
    render_part: PartRenderer, page_size: Size, degrees: int, box: Box, size: Size
) -> Image.Image:
    """Renders a part of a turned page from the page as it lies in its file."""
    unturned_box = turned_box(box, page_size, 360 - degrees)
    unturned_size = size if degrees == 180 else (size[1], size[0])
    return render_part(unturned_box, unturned_size).rotate(-degrees, expand=True)
