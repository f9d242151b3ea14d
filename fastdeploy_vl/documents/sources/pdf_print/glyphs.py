"""Reads a PDF page's glyphs from PDFium. Hidden ones are among them, until `visibility` tells them apart.

PDFium's text page guesses spaces and line ends, and reorders right-to-left text. None of that is used here.
A glyph has only its characters and its place.
"""

import ctypes
import math
import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from pypdfium2 import PdfMatrix, raw  # type: ignore[import-untyped]

from fastdeploy_vl.core.elements import Box, around
from fastdeploy_vl.documents.sources.pdf_print import characters
from fastdeploy_vl.documents.sources.pdf_print.fonts import Font
from fastdeploy_vl.documents.sources.pdf_print.objects import Point, address_of, box_around
from fastdeploy_vl.documents.sources.pdf_print.runs import Run, embolden_doubled

# An italic letter's ink hangs over its advance by at most this many ems. That of an f hangs over by 0.15.
_MAX_OVERHANG = 0.19
# PDFium gives a glyph without any outline a height of a thousandth of an em. This is a little more.
_MAX_BLANK_HEIGHT = 0.005
# A font's superior and inferior forms are its ready-made superscripts and subscripts.
# A letter or digit is a superior form if its ink is this many ems above the baseline.
_MIN_SUPERIOR_RISE = 0.24
# A digit is an inferior form if its ink ends below this many ems, and sinks by this many.
_MAX_INFERIOR_TOP = 0.36
_MIN_INFERIOR_SINK = 0.08
_MIN_FLAT_ASPECT = 3  # A glyph that is this many times as wide as it is high is a dash.
_RADICAL_DEPTH = 0.2  # A root's sign reaches this many ems below its text's baseline.
_SAME_PLACE = 0.01  # Two places that differ by fewer pixels than this differ only by rounding.
_SMALL_FORM_SIZE = 0.65  # Such forms are drawn at about this share of the font's size.
# A tall letter is about this many ems high. That gives the size of a Type 3 font, whose units are its own.
_TALL_LETTER_HEIGHT = 0.7
# A Type 3 font's stated size is believed if its tall glyphs have a height in this range, in ems.
_PLAUSIBLE_HEIGHTS = (0.35, 1.4)


@dataclass(eq=False, slots=True)
class Glyph:
    """One drawn shape. Its place is also measured along and across its line, whatever that line's angle."""

    text: str  # A ligature has several characters, and a letter may have its accents.
    run: Run
    box: Box  # This is the box of its ink.
    start: float  # Its advance begins here, along the line.
    end: float
    baseline: float  # This is measured across the line, and grows towards the next line.
    ink_start: float
    ink_end: float
    ink_top: float
    ink_bottom: float
    size: float  # This is the font size, in pixels.
    order: int = 0  # Glyphs are numbered as they are drawn.
    space_before: bool = False  # The PDF has a space character on its left.
    sound: bool = True  # Its characters can be believed to be what its shape shows.
    in_logical_order: bool = False  # The PDF vouches for the order of its characters.
    doubled: bool = False  # It is drawn twice, which imitates bold type.
    struck: bool = False  # It is struck through.
    link: str = ""

    @property
    def is_blank(self) -> bool:
        """Tells whether it has no outline. Some fonts map their space to a sign or a letter."""
        return self.ink_bottom - self.ink_top < _MAX_BLANK_HEIGHT * self.size

    @property
    def advance(self) -> float:
        """Gives its width in ems of its font, whatever the type's size and stretch."""
        return (self.end - self.start) / (self.run.em_width * self.size / self.run.size)

    def absorb(self, other: "Glyph", text: str) -> None:
        """Makes one glyph of the two, with the given characters."""
        self.text = text
        self.box = around([self.box, other.box])
        self.sound = self.sound and other.sound


def read_glyphs(text_page: Any, runs: list[Run], to_pixels: PdfMatrix) -> list[Glyph]:
    """Gives the glyphs of the painted runs in the order in which they are drawn, without the spaces."""
    glyphs_by_run = _read_text_page(text_page, runs, to_pixels)
    _resize_type3_fonts(glyphs_by_run)
    embolden_doubled(runs, glyphs_by_run)

    drawn: list[Glyph] = []
    for run in runs:
        run_glyphs = glyphs_by_run.get(run, [])
        for glyph in run_glyphs:
            glyph.text = characters.cleaned(glyph.text, run.font.name)
            glyph.sound = characters.UNKNOWN not in glyph.text
        if any(characters.is_right_to_left(glyph.text) for glyph in run_glyphs):
            run_glyphs.sort(key=lambda glyph: glyph.start)
        if _stand_in_a_column(run_glyphs):
            _measure_down_the_column(run, run_glyphs)
        drawn += run_glyphs

    glyphs = _without_spaces(drawn)
    _lower_radicals(glyphs)
    for order, glyph in enumerate(glyphs):
        glyph.order = order
    return glyphs


def _read_text_page(text_page: Any, runs: list[Run], to_pixels: PdfMatrix) -> dict[Run, list[Glyph]]:
    handle = text_page.raw
    runs_by_address = {address_of(run.handle): run for run in runs if run.painted}
    reader = _GlyphReader(handle, to_pixels)
    glyphs_by_run: dict[Run, list[Glyph]] = defaultdict(list)
    for index in range(text_page.count_chars()):
        object_handle = raw.FPDFText_GetTextObject(handle, index)
        run = runs_by_address.get(address_of(object_handle)) if object_handle else None
        if run is None:
            continue
        glyph = reader.read(index, run)
        if glyph is None:
            continue
        run_glyphs = glyphs_by_run[run]
        # PDFium lists a ligature once for each of its characters.
        if run_glyphs and run_glyphs[-1].start == glyph.start and run_glyphs[-1].box == glyph.box:
            run_glyphs[-1].text += glyph.text
        else:
            run_glyphs.append(glyph)
    return glyphs_by_run


class _GlyphReader:
    """Reads one character after another from a text page. It keeps the variables that PDFium writes into."""

    def __init__(self, handle: Any, to_pixels: PdfMatrix) -> None:
        self._handle = handle
        self._to_pixels = to_pixels
        self._to_line_by_degrees: dict[float, PdfMatrix] = {}
        self._origin = [ctypes.c_double() for _ in range(2)]
        self._ink = [ctypes.c_double() for _ in range(4)]
        self._loose = raw.FS_RECTF()

    def read(self, index: int, run: Run) -> Glyph | None:
        """Gives a character as a glyph, or None if PDFium made it up or it has no place."""
        text = self._text(index)
        if text is None:
            return None
        raw.FPDFText_GetCharOrigin(self._handle, index, *self._origin)
        raw.FPDFText_GetCharBox(self._handle, index, *self._ink)
        # The loose box holds both the glyph's advance and its ink.
        raw.FPDFText_GetLooseCharBox(self._handle, index, self._loose)
        left, right, bottom, top = [side.value for side in self._ink]
        loose = self._loose

        to_line = self._to_line(run.degrees)
        start, baseline = to_line.on_point(self._origin[0].value, self._origin[1].value)
        ink_start, ink_top, ink_end, ink_bottom = _bounds(to_line, left, bottom, right, top)
        _, loose_top, end, _ = _bounds(to_line, loose.left, loose.bottom, loose.right, loose.top)
        if not math.isfinite(start + baseline + end + ink_start + ink_end + ink_top + ink_bottom):
            return None

        # The boxes of sheared type lean with it, so they are wider than its glyphs.
        end -= max(run.shear, 0) * (baseline - loose_top)
        ink_start += max(run.shear, 0) * (ink_bottom - baseline)
        ink_end -= max(run.shear, 0) * (baseline - ink_top)
        end = _end_of_advance(text, run, start, end, ink_end)

        box = box_around([self._to_pixels.on_point(left, top), self._to_pixels.on_point(right, bottom)])
        if run.degrees == 0 and not run.font.is_embedded and start < end < ink_end:
            # A substitute font's glyph is squeezed when it is drawn, so its box is cut back to match.
            overhang = _MAX_OVERHANG * run.size if run.italic else 0
            box = (box[0], box[1], max(min(box[2], math.ceil(end + overhang)), box[0] + 1), box[3])
        return Glyph(text, run, box, start, end, baseline, ink_start, ink_end, ink_top, ink_bottom, run.size)

    def _text(self, index: int) -> str | None:
        text = chr(min(raw.FPDFText_GetUnicode(self._handle, index), sys.maxunicode))
        if text.isspace() and raw.FPDFText_IsGenerated(self._handle, index):
            return None
        if raw.FPDFText_HasUnicodeMapError(self._handle, index):
            return characters.UNKNOWN
        # PDFium puts this control code in place of a hyphen that it takes to end a line.
        if text == "\x02" and raw.FPDFText_IsHyphen(self._handle, index):
            return "-"
        return text

    def _to_line(self, degrees: float) -> PdfMatrix:
        """Gives the map from the page's coordinates to pixels along and across a line at this angle."""
        if degrees not in self._to_line_by_degrees:
            self._to_line_by_degrees[degrees] = self._to_pixels.rotate(degrees)
        return self._to_line_by_degrees[degrees]


def _end_of_advance(text: str, run: Run, start: float, loose_end: float, ink_end: float) -> float:
    """Asks the font where a glyph ends if its loose box reaches farther.

    The font is asked by character, so it may answer for another glyph. Only a plausible answer is taken.
    """
    if run.degrees % 90 != 0:
        max_excess = run.size  # The boxes of diagonal text are upright, so they are far too wide.
    elif not text.isascii() or not math.isclose(loose_end, ink_end, abs_tol=_SAME_PLACE):
        return loose_end
    elif not run.font.is_embedded:
        max_excess = run.size  # A substitute's glyph is squeezed when it is drawn, but its box is not.
    elif run.italic:
        max_excess = _MAX_OVERHANG * run.size
    else:
        return loose_end
    end = start + run.font.advance_of(text) * run.em_width
    return end if start < end and 0 < loose_end - end < max_excess else loose_end


def along_and_across(point: Point, degrees: float) -> Point:
    """Measures a point of the rendering along and across a line at this angle."""
    measured: Point = PdfMatrix().rotate(degrees).on_point(*point)
    return measured


def _bounds(
    matrix: PdfMatrix, left: float, bottom: float, right: float, top: float
) -> tuple[float, float, float, float]:
    """Does what `PdfMatrix.on_rect` does in a third of its time, which counts for every glyph."""
    x, y = matrix.on_point((left + right) / 2, (bottom + top) / 2)
    half_width = (right - left) / 2
    half_height = (top - bottom) / 2
    reach_x = abs(matrix.a * half_width) + abs(matrix.c * half_height)
    reach_y = abs(matrix.b * half_width) + abs(matrix.d * half_height)
    return x - reach_x, y - reach_y, x + reach_x, y + reach_y


def _resize_type3_fonts(glyphs_by_run: dict[Run, list[Glyph]]) -> None:
    """Estimates a Type 3 font's size from its glyphs, if its stated size is implausible.

    Such a font has units of its own, and PDFium does not expose the matrix that scales them.
    """
    glyphs_by_font: dict[Font, list[Glyph]] = defaultdict(list)
    for run, glyphs in glyphs_by_run.items():
        if run.font.is_type3:
            glyphs_by_font[run.font] += glyphs

    for glyphs in glyphs_by_font.values():
        heights = sorted(_height_or_dash_width(glyph) / glyph.size for glyph in glyphs)
        tall_height = statistics.median(heights[len(heights) // 2 :])
        lowest, highest = _PLAUSIBLE_HEIGHTS
        if tall_height > 0 and not lowest <= tall_height <= highest:
            for glyph in glyphs:
                glyph.size *= tall_height / _TALL_LETTER_HEIGHT


def _height_or_dash_width(glyph: Glyph) -> float:
    """Gives a glyph's height, or its width if it is flat. A font's subset may hold nothing but dashes."""
    height = glyph.ink_bottom - glyph.ink_top
    width = glyph.ink_end - glyph.ink_start
    return width if width > _MIN_FLAT_ASPECT * height else height


def _lower_radicals(glyphs: list[Glyph]) -> None:
    """Gives a root's sign the baseline of its text. TeX hangs it from its bar, near the line above."""
    for glyph in glyphs:
        hangs = glyph.ink_bottom - glyph.baseline > glyph.baseline - glyph.ink_top
        if glyph.text == "√" and hangs:
            glyph.baseline = glyph.ink_bottom - _RADICAL_DEPTH * glyph.size


def shift_small_forms(glyphs: list[Glyph]) -> None:
    """Gives a font's superior and inferior forms the baseline and size of their ink.

    They are often mapped to plain digits, and "10" with a superior "6" must not become 106.
    """
    for glyph in glyphs:
        if not (glyph.text.isascii() and glyph.text.isalnum()) or glyph.run.degrees % 90 != 0:
            continue
        rise = (glyph.baseline - glyph.ink_bottom) / glyph.size
        top = (glyph.baseline - glyph.ink_top) / glyph.size
        is_inferior = glyph.text.isdigit() and top < _MAX_INFERIOR_TOP and rise < -_MIN_INFERIOR_SINK
        if rise > _MIN_SUPERIOR_RISE or is_inferior:
            glyph.baseline = glyph.ink_bottom
            glyph.size *= _SMALL_FORM_SIZE


def _stand_in_a_column(glyphs: list[Glyph]) -> bool:
    """Tells whether a run is in vertical writing mode, where each glyph's origin lies below the last."""
    if len(glyphs) < 2:
        return False
    first, last = glyphs[0], glyphs[-1]
    return last.baseline - first.baseline > max(abs(last.start - first.start), first.size / 2)


def _measure_down_the_column(run: Run, glyphs: list[Glyph]) -> None:
    """Measures upright glyphs along their column. Each fills a square of one em."""
    run.is_vertical = True
    column = -statistics.median(glyph.start for glyph in glyphs)
    for glyph in glyphs:
        glyph.start = glyph.ink_start = glyph.baseline - glyph.size
        glyph.end = glyph.ink_end = glyph.baseline
        glyph.baseline = glyph.ink_bottom = column
        glyph.ink_top = column - glyph.size


def _without_spaces(drawn: list[Glyph]) -> list[Glyph]:
    """Drops each space, and notes it on the neighbour that stands to its right."""
    for index, space in enumerate(drawn):
        if space.text != " ":
            continue
        for neighbour in drawn[max(index - 1, 0) : index + 2]:
            is_level = abs(neighbour.baseline - space.baseline) < space.size / 2
            if is_level and space.start < neighbour.start < space.end + 2 * space.size:
                neighbour.space_before = True
    return [glyph for glyph in drawn if glyph.text.strip()]
