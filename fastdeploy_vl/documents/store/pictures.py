"""A document's pictures: the crops of its figures, and its pages with their boxes drawn.

A picture is known by a stamp of what it shows. One that is up to date is never written again, so the user's
edits to it stay, and one that is out of date is never linked.
"""

import io
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from fastdeploy_vl.core.elements import PICTURE, Box, Polygon, area
from fastdeploy_vl.core.files import write_atomically
from fastdeploy_vl.documents.export.drawing import draw_boxes
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.documents.store.layout import Extra, key_of, read_object, write_object
from fastdeploy_vl.documents.store.own_files import OwnFiles
from fastdeploy_vl.documents.store.slot import Slot

_JPEG_QUALITY = 90


class Picture(NamedTuple):
    """A picture that a page calls for."""

    name: str
    stamp: str
    element: int | None = None  # A crop has its element's index and box. A drawing has neither.
    box: Box | None = None


@dataclass
class PicturePlan:
    """The paths that a document's pictures will have once it is published, relative to the Markdown."""

    crops: dict[tuple[int, int], str] = field(default_factory=dict)  # The keys are a page and an element.
    drawings: dict[int, str] = field(default_factory=dict)
    by_stamp: dict[str, str] = field(default_factory=dict)
    drafts: dict[str, Path] = field(default_factory=dict)  # These are the new ones, and where they wait.


def pictures_of(page: PageResult, sha256: str, *, drawn: bool) -> list[Picture]:
    view = key_of(sha256, page.number, page.size, page.rotation)
    pictures = []
    for index, element in enumerate(page.elements):
        if element.category == PICTURE and element.box and area(element.box):
            name = f"page-{page.number}-{index + 1}.png"
            pictures.append(Picture(name, key_of(view, index, element.box), index, element.box))
    if drawn and not page.failed:
        polygons = _polygons(page).items()
        stamp = key_of(view, _labelled_boxes(page), *polygons)
        pictures.append(Picture(f"page-{page.number}-boxes.jpg", stamp))
    return pictures


class Pictures:
    """The pictures of one version of a file, whether they are staged or published."""

    def __init__(self, slot: Slot, sha256: str) -> None:
        self._slot = slot
        self._sha256 = sha256
        self._record = slot.state / "pictures.json"
        self._published: dict[str, str] = read_object(self._record)

    def missing(self, page: PageResult) -> list[Picture]:
        return [
            each for each in self._wanted(page) if not (self._is_staged(each) or self._is_published(each))
        ]

    def stage(self, page: PageResult, rendered: Image.Image) -> None:
        """Makes the page's missing pictures from its rendering."""
        missing = self.missing(page)
        if not missing:
            return
        upright = rendered.rotate(-page.rotation, expand=True)
        if upright.size != page.size:  # The page was read at another dpi.
            upright = upright.resize(page.size, Image.Resampling.BICUBIC)

        for picture in missing:
            file = io.BytesIO()
            if picture.box:
                upright.crop(picture.box).save(file, "PNG")
            else:
                drawing = draw_boxes(upright, _labelled_boxes(page), _polygons(page))
                drawing.save(file, "JPEG", quality=_JPEG_QUALITY)
            write_atomically(self._draft(picture), file.getvalue())

    def plan(self, pages: Iterable[PageResult], files: OwnFiles) -> PicturePlan:
        """Chooses each picture's path. One that could not be made is left out."""
        plan = PicturePlan()
        for page in pages:
            for picture in self._wanted(page):
                # A draft goes first, since a kill may have come between recording it and moving it.
                if self._is_staged(picture):
                    path = files.free_name(f"{self._slot.pictures.name}/{picture.name}")
                    plan.drafts[path] = self._draft(picture)
                elif self._is_published(picture):
                    path = self._published[picture.stamp]
                else:
                    continue

                plan.by_stamp[picture.stamp] = path
                if picture.element is None:
                    plan.drawings[page.number] = path
                else:
                    plan.crops[page.number, picture.element] = path
        return plan

    def record(self, by_stamp: dict[str, str]) -> None:
        if by_stamp != self._published:
            write_object(self._record, by_stamp)
            self._published = by_stamp

    def _wanted(self, page: PageResult) -> list[Picture]:
        return pictures_of(page, self._sha256, drawn=Extra.DRAWINGS in self._slot.extras)

    def _draft(self, picture: Picture) -> Path:
        return self._slot.staging / picture.stamp

    def _is_staged(self, picture: Picture) -> bool:
        return self._draft(picture).exists()

    def _is_published(self, picture: Picture) -> bool:
        path = self._published.get(picture.stamp)
        return path is not None and os.path.lexists(self._slot.folder / path)


def _polygons(page: PageResult) -> dict[int, Polygon]:
    """Gives the elements' polygons by their index among the labelled boxes."""
    boxed = [element for element in page.elements if element.box]
    return {index: element.polygon for index, element in enumerate(boxed) if element.polygon}


def _labelled_boxes(page: PageResult) -> list[tuple[str, Box]]:
    numbered = enumerate(page.elements, 1)
    return [(f"{number} {element.category}", element.box) for number, element in numbered if element.box]
