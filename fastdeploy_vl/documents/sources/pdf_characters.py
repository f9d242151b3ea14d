"""Reads a PDF page's characters from PDFium, with their boxes and styles.

Hidden characters are among them, so this is for `text_layer` alone, which tells them apart.
"""

import ctypes
import enum
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from pypdfium2 import raw  # type: ignore[import-untyped]

from fastdeploy_vl.core.elements import Box, Size

REPLACEMENT_CHARACTER = "\ufffd"  # It stands for a glyph whose font does not say which letter it is.

_UNPAINTED_MODES = (raw.FPDF_TEXTRENDERMODE_INVISIBLE, raw.FPDF_TEXTRENDERMODE_CLIP)
_STROKED_MODES = (raw.FPDF_TEXTRENDERMODE_STROKE, raw.FPDF_TEXTRENDERMODE_STROKE_CLIP)
_MAX_FONT_NAME_BYTES = 256  # The PDF specification advises at most 127.

_ToPixels = Callable[[float, float], tuple[float, float]]


class Space(enum.Enum):
    """The kind of white space that stands before a character."""

    NONE = enum.auto()
    REAL = enum.auto()  # The PDF has a space there.
    GUESSED = enum.auto()  # PDFium inferred a space or a line break from the positions.


@dataclass
class TextObject:
    """One of the page's text objects: a run of characters in one style."""

    handle: Any  # PDFium's FPDF_PAGEOBJECT
    font: str
    font_is_embedded: bool
    painted: bool  # False if its render mode or a transparent colour leaves no mark.
    turn: int  # The degrees, clockwise, by which the page must turn for the text to be upright.


@dataclass
class Character:
    """A character other than white space."""

    text: str
    box: Box  # in the pixels of the rendered page
    text_object: TextObject
    space_before: Space
    visible: bool = False  # `text_layer` fills this in.


def read_characters(page: Any, text_page: Any, size: Size) -> tuple[list[Character], list[TextObject]]:
    """Returns the characters in PDFium's order, and their text objects, for a page rendered at `size`."""
    handle = text_page.raw
    to_pixels = _page_to_pixels(page, size)
    # PDFium writes each character's box into these.
    left, right, bottom, top = (ctypes.c_double() for _ in range(4))

    characters = []
    objects_by_address: dict[int, TextObject] = {}
    space = Space.REAL
    for index in range(text_page.count_chars()):
        text = chr(min(raw.FPDFText_GetUnicode(handle, index), sys.maxunicode))
        if text.isspace():
            if space is not Space.REAL:
                space = Space.GUESSED if raw.FPDFText_IsGenerated(handle, index) else Space.REAL
            continue

        object_handle = raw.FPDFText_GetTextObject(handle, index)
        if not object_handle or not raw.FPDFText_GetCharBox(handle, index, left, right, bottom, top):
            continue
        address = ctypes.addressof(object_handle.contents)
        if address not in objects_by_address:
            turn = _turn_to_upright(raw.FPDFText_GetCharAngle(handle, index), page.get_rotation())
            objects_by_address[address] = _read_text_object(object_handle, turn)

        box = _box_around(to_pixels(left.value, top.value), to_pixels(right.value, bottom.value))
        if box is None:
            continue
        if raw.FPDFText_HasUnicodeMapError(handle, index):
            text = REPLACEMENT_CHARACTER
        characters.append(Character(text, box, objects_by_address[address], space))
        space = Space.NONE
    return characters, list(objects_by_address.values())


def _page_to_pixels(page: Any, size: Size) -> _ToPixels:
    """Returns the affine map from the page's coordinates to pixels, whatever its rotation and crop box."""
    width, height = size
    pixel_corners = [(0, 0), (width, 0), (0, height)]
    page_corners = []
    for pixel_x, pixel_y in pixel_corners:
        page_x = ctypes.c_double()
        page_y = ctypes.c_double()
        raw.FPDF_DeviceToPage(page, 0, 0, width, height, 0, pixel_x, pixel_y, page_x, page_y)
        page_corners.append([page_x.value, page_y.value, 1])
    # The letters are those of a matrix in the PDF specification.
    (a, b), (c, d), (e, f) = np.linalg.solve(page_corners, pixel_corners).tolist()

    def to_pixels(x: float, y: float) -> tuple[float, float]:
        return a * x + c * y + e, b * x + d * y + f

    return to_pixels


def _box_around(corner: tuple[float, float], opposite: tuple[float, float]) -> Box | None:
    """Returns the box of whole pixels around two corners, or None if they are not finite."""
    x1, y1 = corner
    x2, y2 = opposite
    if not math.isfinite(x1 + y1 + x2 + y2):
        return None
    left, right = (x1, x2) if x1 <= x2 else (x2, x1)
    top, bottom = (y1, y2) if y1 <= y2 else (y2, y1)
    return math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)


def _turn_to_upright(text_radians: float, page_degrees: int) -> int:
    """Returns the clockwise turn, as a multiple of 90 degrees, that undoes both rotations."""
    text_degrees = 90 * round(math.degrees(text_radians) / 90)
    return -(text_degrees + page_degrees) % 360


def _read_text_object(handle: Any, turn: int) -> TextObject:
    font = raw.FPDFTextObj_GetFont(handle)
    font_name = ctypes.create_string_buffer(_MAX_FONT_NAME_BYTES)
    raw.FPDFFont_GetBaseFontName(font, font_name, len(font_name))
    return TextObject(
        handle=handle,
        font=font_name.value.decode(errors="replace"),
        font_is_embedded=bool(raw.FPDFFont_GetIsEmbedded(font)),
        painted=_is_painted(handle),
        turn=turn,
    )


def _is_painted(handle: Any) -> bool:
    """Tells whether a text object's render mode and colour can leave a mark."""
    mode = raw.FPDFTextObj_GetTextRenderMode(handle)
    if mode in _UNPAINTED_MODES:
        return False
    # If PDFium cannot tell the colour, it leaves these alone, and the text counts as opaque.
    red, green, blue, alpha = (ctypes.c_uint(255) for _ in range(4))
    if mode in _STROKED_MODES:
        raw.FPDFPageObj_GetStrokeColor(handle, red, green, blue, alpha)
    else:
        raw.FPDFPageObj_GetFillColor(handle, red, green, blue, alpha)
    return alpha.value > 0
