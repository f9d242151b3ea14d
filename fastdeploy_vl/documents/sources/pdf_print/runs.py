"""Reads the style of a PDF page's text objects. Each draws a run of glyphs in one font and colour."""

import ctypes
import math
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from pypdfium2 import PdfMatrix, raw  # type: ignore[import-untyped]

from fastdeploy_vl.documents.sources.pdf_print.fonts import Font, read_font
from fastdeploy_vl.documents.sources.pdf_print.objects import PageObject, address_of, colour_of

_UNPAINTED_MODES = (raw.FPDF_TEXTRENDERMODE_INVISIBLE, raw.FPDF_TEXTRENDERMODE_CLIP)
_OUTLINED_MODES = (raw.FPDF_TEXTRENDERMODE_STROKE, raw.FPDF_TEXTRENDERMODE_STROKE_CLIP)
_THICKENED_MODES = (raw.FPDF_TEXTRENDERMODE_FILL_STROKE, raw.FPDF_TEXTRENDERMODE_FILL_STROKE_CLIP)

# Upright type that is sheared by this share of its height imitates italics. Writers use 0.2 to 0.35.
_MIN_ITALIC_SHEAR = 0.12
# Text is diagonal if it is this many degrees from both level and upright. A skewed page has less.
_MIN_DIAGONAL_DEGREES = 10
# Ink is faint if it leaves white paper at least this bright, from 0 to 1.
_MIN_FAINT_BRIGHTNESS = 0.55
# Imitated bold type is drawn again within this many runs, and within this share of its height.
_MAX_RUNS_TO_DOUBLE = 5
_MAX_DOUBLE_OFFSET = 0.15
# These are the shares of red, green and blue in brightness, by ITU-R BT.601.
_LUMA = (0.299, 0.587, 0.114)


@dataclass(eq=False, slots=True)
class Run:
    """One of the page's text objects."""

    handle: Any  # This is PDFium's FPDF_PAGEOBJECT.
    order: int  # Runs are numbered as they are drawn.
    font: Font
    size: float  # This is the height of an em.
    em_width: float  # It differs from the size if the type is condensed or stretched.
    shear: float  # The top of an upright stroke leans forward by this share of its height.
    degrees: float  # The baseline points this far clockwise from the right.
    render_mode: int
    painted: bool  # It is false if the render mode or a transparent colour leaves no mark.
    brightness: float  # Its ink makes white paper this bright, from 0 to 1.
    bold: bool
    italic: bool
    is_vertical: bool = False  # Its glyphs stand upright in a column, as Japanese ones may.

    @property
    def turn(self) -> int:
        """Gives the clockwise turn, as a multiple of 90 degrees, that makes the text upright."""
        return -90 * round(self.degrees / 90) % 360

    @property
    def flow_degrees(self) -> float:
        """Gives the direction in which one glyph follows another."""
        return (self.degrees + 90) % 360 if self.is_vertical else self.degrees

    @property
    def is_diagonal(self) -> bool:
        return _MIN_DIAGONAL_DEGREES <= self.degrees % 90 <= 90 - _MIN_DIAGONAL_DEGREES

    @property
    def is_faint(self) -> bool:
        return self.brightness >= _MIN_FAINT_BRIGHTNESS

    def show(self, shown: bool) -> None:
        """Puts the run into the page's next renderings, or takes it out."""
        mode = self.render_mode if shown else raw.FPDF_TEXTRENDERMODE_INVISIBLE
        raw.FPDFTextObj_SetTextRenderMode(self.handle, mode)


def read_runs(objects: list[PageObject]) -> list[Run]:
    """Gives the text objects among a page's objects."""
    fonts: dict[int, Font] = {}
    runs: list[Run] = []
    for page_object in objects:
        if page_object.kind != raw.FPDF_PAGEOBJ_TEXT:
            continue
        font_handle = raw.FPDFTextObj_GetFont(page_object.handle)
        address = address_of(font_handle)
        if address not in fonts:
            fonts[address] = read_font(font_handle)
        runs.append(_read_run(page_object, len(runs), fonts[address]))
    return runs


def embolden_doubled(runs: list[Run], listed: Container[Run]) -> None:
    """Makes each run bold that is drawn again a little aside. PDFium lists only the first drawing."""
    for double in runs:
        if double in listed or not double.painted:
            continue
        bounds = _bounds_of(double)
        max_offset = _MAX_DOUBLE_OFFSET * (bounds[3] - bounds[1])
        for run in runs[max(double.order - _MAX_RUNS_TO_DOUBLE, 0) : double.order]:
            if run in listed and run.font is double.font and run.brightness == double.brightness:
                offset = max(abs(side - other) for side, other in zip(_bounds_of(run), bounds, strict=True))
                run.bold |= 0 < offset < max_offset


def _bounds_of(run: Run) -> list[float]:
    """Gives a run's left, bottom, right and top, in the units of the page or form XObject that holds it."""
    sides = [ctypes.c_float() for _ in range(4)]
    raw.FPDFPageObj_GetBounds(run.handle, *sides)
    return [side.value for side in sides]


def _read_run(page_object: PageObject, order: int, font: Font) -> Run:
    handle = page_object.handle
    font_size = ctypes.c_float()
    raw.FPDFTextObj_GetFontSize(handle, font_size)
    em = PdfMatrix().scale(font_size.value, font_size.value).multiply(page_object.matrix())

    em_width = math.hypot(em.a, em.b)
    em_area = abs(em.a * em.d - em.b * em.c)
    has_area = 0 < em_area < math.inf
    shear = (em.a * em.c + em.b * em.d) / em_area if has_area else 0

    mode = raw.FPDFTextObj_GetTextRenderMode(handle)
    *channels, alpha = colour_of(handle, stroke=mode in _OUTLINED_MODES)
    darkness = 1 - sum(share * channel for share, channel in zip(_LUMA, channels, strict=True)) / 255
    return Run(
        handle=handle,
        order=order,
        font=font,
        size=em_area / em_width if has_area else 0,
        em_width=em_width,
        shear=shear,
        degrees=round(math.degrees(math.atan2(em.b, em.a)), 1) % 360 if has_area else 0,
        render_mode=mode,
        painted=has_area and alpha > 0 and mode not in _UNPAINTED_MODES,
        brightness=1 - darkness * alpha / 255,
        bold=font.bold or mode in _THICKENED_MODES,
        italic=font.italic or abs(shear) >= _MIN_ITALIC_SHEAR,
    )
