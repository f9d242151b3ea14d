"""A PDF's pages, rendered by PDFium."""

import contextlib
import functools
import logging
import math
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pypdfium2 as pdfium  # type: ignore[import-untyped]
from PIL import Image

from fastdeploy_vl.core.elements import Box, Size
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.documents.sources import text_layer, xfa
from fastdeploy_vl.documents.sources.page import Page

MAX_PAGE_PIXELS = 16_000_000  # a larger page gets fewer dpi
_MAX_PAGE_SIDE = 30_000
_POINTS_PER_INCH = 72
_PDFIUM = threading.RLock()  # it is not thread-safe, even across documents

logging.getLogger("pypdf").addHandler(logging.NullHandler())  # it reports every flaw that it gets past


class Pdf:
    """The file is opened for each rendering, since PDFium keeps every stream it has read until it closes."""

    def __init__(self, source: Path | bytes, file: BinaryIO, dpi: int, password: str | None) -> None:
        self._source, self._file, self._dpi, self._password = source, file, dpi, None
        try:
            self._inspect()
        except InputError:
            if not password:
                raise
            self._password = password  # only now: PDFium refuses one for a file that needs none
            self._inspect()

    def page(self, number: int) -> Page:
        unit = self._unit(number)
        with self._opened(number) as page:
            width, height = page.get_size()
            scale = min(
                unit * self._dpi / _POINTS_PER_INCH,
                math.sqrt(MAX_PAGE_PIXELS / (width * height)),
                _MAX_PAGE_SIDE / max(width, height),
            )
            scale *= 1 - 1e-9  # sides are rounded up, and 792 * (200 / 72) must not become 2201
            image = _rendered(page, scale)
            if self._form_data is not None:
                return Page(image, problems=[xfa.PROBLEM], given=xfa.filled_in(self._form_data, image.size))
            visible, problems = text_layer.read(page, image, lambda: _rendered(page, scale))
        return Page(image, visible, problems, functools.partial(self._part, number, image.size))

    def _inspect(self) -> None:
        with self._document() as document:
            self._form_data = xfa.data_of(document)
            self.count = len(document) if self._form_data is None else 1

    def _part(self, number: int, whole: Size, box: Box, size: Size) -> Image.Image:
        zoom = size[0] / (box[2] - box[0])
        with self._opened(number) as page:
            scale = zoom * whole[0] / page.get_width()
            margins = box[0], whole[1] - box[3], whole[0] - box[2], box[1]
            part = _rendered(page, scale, crop=[max(margin * zoom - 0.5, 0) / scale for margin in margins])
        return part.resize(size, Image.Resampling.BICUBIC)

    @contextlib.contextmanager
    def _document(self) -> Iterator[Any]:
        with _PDFIUM:
            try:
                document = pdfium.PdfDocument(self._source, self._password)
            except pdfium.PdfiumError as error:
                if "password" in str(error).lower():
                    advice = (
                        "the password is wrong" if self._password else "give its password with --password"
                    )
                    raise InputError(f"the PDF is encrypted: {advice}") from None
                locked = "security" in str(error).lower()
                raise InputError(
                    "the PDF is encrypted in an unknown way"
                    if locked
                    else "the PDF is damaged or has no pages"
                ) from None
            with contextlib.closing(document):
                yield document

    @contextlib.contextmanager
    def _opened(self, number: int) -> Iterator[Any]:
        with self._document() as document:
            try:
                # Or filled-in fields stay blank. A page that was split from its form still has them.
                document.get_formtype = lambda: pdfium.raw.FORMTYPE_ACRO_FORM
                document.init_forms()
                yield document[number - 1]
            except (pdfium.PdfiumError, ValueError, ZeroDivisionError) as error:
                raise InputError(f"the page is damaged ({error})") from None

    def _unit(self, number: int) -> float:
        """The page's /UserUnit, which PDFium ignores."""
        with contextlib.suppress(Exception):  # pypdf raises almost anything on files that PDFium can read
            if (
                len(self._structure) == self.count
                and 0 < (unit := float(self._structure[number - 1].user_unit)) < math.inf
            ):
                return unit
        return 1

    @functools.cached_property
    def _structure(self) -> list[Any]:
        import pypdf  # slow to import

        with contextlib.suppress(Exception):
            return list(pypdf.PdfReader(self._file, password=self._password).pages)
        return []


def _rendered(page: Any, scale: float, **options: Any) -> Image.Image:
    with contextlib.closing(page.render(scale, **options)) as bitmap:
        image: Image.Image = bitmap.to_pil().convert("RGB")
    return image
