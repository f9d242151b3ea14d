"""The pages of a PDF, as PDFium renders them."""

import contextlib
import functools
import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image

from fastdeploy_vl.core.elements import Box, Size
from fastdeploy_vl.documents.records import Cause, Doubt
from fastdeploy_vl.documents.sources import portfolio, xfa
from fastdeploy_vl.documents.sources.page import Page
from fastdeploy_vl.documents.sources.pdf_file import PdfFile
from fastdeploy_vl.documents.sources.pdf_print.record import read_printed

PDF_SIGNATURE = b"%PDF-"

# A page that would pass either limit gets fewer dpi.
MAX_PAGE_PIXELS = 16_000_000
_MAX_PAGE_SIDE = 30_000

_POINTS_PER_INCH = 72
_JUST_BELOW_ONE = 1 - 1e-9  # PDFium rounds sides up, and 792 * (200 / 72) must not become 2201.
_HALF_PIXEL = 0.5  # It rounds the margins of a part up too.

logging.getLogger("pypdf").addHandler(logging.NullHandler())  # It reports every flaw that it gets past.


class Pdf:
    """Renders a PDF's pages, and records what they print."""

    def __init__(self, source: Path | bytes, stream: BinaryIO, dpi: int, password: str | None) -> None:
        """`stream` has the same content as `source`, and must stay open while pages are rendered."""
        self._file = PdfFile(source, password)
        self._stream = stream
        self._dpi = dpi
        # A dynamic XFA form has its values as XML, and only a placeholder page.
        is_dynamic_form = self._file.form_data is not None
        self.count = 1 if is_dynamic_form else self._file.page_count

    def page(self, number: int) -> Page:
        user_unit = self._user_units.get(number, 1)
        with self._file.page(number) as page:
            scale = self._scale(page, user_unit)
            image = _render(page, scale)
            if self._file.form_data is not None:
                fields = xfa.filled_in(self._file.form_data, image.size)
                return Page(number, image, doubts=[Doubt(Cause.SOURCE, xfa.PROBLEM)], given=fields)
            render = functools.partial(_render, scale=scale)
            printed, problems = read_printed(page, number, image, render, scale / user_unit)

        printed = replace(printed, bookmarks=self._file.bookmarks.get(number, []))
        if number == 1 and self._is_portfolio():
            problems.append(portfolio.problem(self._file.attached_names))
        doubts = [Doubt(Cause.SOURCE, problem) for problem in problems]
        render_part = functools.partial(self._render_part, number, image.size)
        return Page(number, image, printed, doubts, render_part)

    def close(self) -> None:
        """Frees the file. Pages that were rendered can still render their parts."""
        self._file.close()

    def _scale(self, page: Any, user_unit: float) -> float:
        """Gives the pixels for each of the page's units."""
        width, height = page.get_size()
        wanted = user_unit * self._dpi / _POINTS_PER_INCH
        max_by_area = math.sqrt(MAX_PAGE_PIXELS / (width * height))
        max_by_side = _MAX_PAGE_SIDE / max(width, height)
        return float(min(wanted, max_by_area, max_by_side) * _JUST_BELOW_ONE)

    def _render_part(self, number: int, page_size: Size, box: Box, size: Size) -> Image.Image:
        """Renders `box` of a page anew at `size`. The box is in pixels of a rendering of `page_size`."""
        page_width, page_height = page_size
        left, top, right, bottom = box
        zoom = size[0] / (right - left)
        margins = (left, page_height - bottom, page_width - right, top)
        with self._file.page(number) as page:
            scale = zoom * page_width / page.get_width()
            crop = [max(margin * zoom - _HALF_PIXEL, 0) / scale for margin in margins]
            part = _render(page, scale, crop=crop)
        return part.resize(size, Image.Resampling.BICUBIC)

    def _is_portfolio(self) -> bool:
        """Tells a portfolio from a document with attachments. Only pypdf can read that in the catalog."""
        if not self._file.attached_names:
            return False
        try:
            return "/Collection" in self._open_in_pypdf().root_object
        except Exception:
            return False

    def _open_in_pypdf(self) -> Any:
        """Opens the file in pypdf, which raises almost anything on files that PDFium can read."""
        import pypdf  # It is slow to import.

        return pypdf.PdfReader(self._stream, password=self._file.password)

    @functools.cached_property
    def _user_units(self) -> dict[int, float]:
        """Gives each page's /UserUnit, which PDFium ignores, as far as pypdf can read them.

        It is the length of one unit of the page's coordinates, in points.
        """
        try:
            pages = list(self._open_in_pypdf().pages)
        except Exception:
            return {}
        if len(pages) != self.count:
            return {}

        units = {}
        for number, page in enumerate(pages, 1):
            with contextlib.suppress(Exception):
                unit = float(page.user_unit)
                if 0 < unit < math.inf:
                    units[number] = unit
        return units


def _render(page: Any, scale: float, **options: Any) -> Image.Image:
    with contextlib.closing(page.render(scale, **options)) as bitmap:
        image: Image.Image = bitmap.to_pil().convert("RGB")
    return image
