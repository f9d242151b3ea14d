"""The words that a PDF page visibly draws. Hidden text goes no further than this file.

The page is rendered again without its text. A character counts only if that changes the pixels all over its
box, which rules out invisible, clipped and covered text, and text in the colour of its ground.
"""

import ctypes
import math
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageChops
from pypdfium2 import raw  # type: ignore[import-untyped]

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.elements import Box, area, around, common, size_of
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.documents.sources.page import Word

_MOST_CHARACTERS = 200_000  # beyond these a page is checked by its ink alone
_LEAST_CHANGE = 24  # of 255
_BROKEN = "\x02\ufffe\xad"  # a hyphen at the end of a line
_UNPAINTED = raw.FPDF_TEXTRENDERMODE_INVISIBLE, raw.FPDF_TEXTRENDERMODE_CLIP
_CELL = 32  # pixels


@dataclass
class _Run:
    """What the characters of one text object share."""

    font: str
    embedded: bool
    painted: bool
    turn: int


@dataclass
class _Character:
    text: str
    box: Box
    run: _Run
    space: str  # before it: none, "real", or "guessed" by PDFium
    visible: bool = False


def read(page: Any, image: Image.Image, render: Callable[[], Image.Image]) -> tuple[list[Word], list[str]]:
    """The words, and what could not be drawn. It spoils `page`."""
    text = page.get_textpage()
    if not 0 < text.count_chars() <= _MOST_CHARACTERS:
        return [], []
    objects: dict[int, Any] = {}
    characters = list(_characters(page, text, image.size, objects))
    if not any(character.run.painted for character in characters):
        return [], []
    for drawn in objects.values():
        raw.FPDFTextObj_SetTextRenderMode(drawn, raw.FPDF_TEXTRENDERMODE_INVISIBLE)
    changed = np.asarray(ImageChops.difference(image, render()).convert("L")) >= _LEAST_CHANGE
    for character in characters:
        character.visible = character.run.painted and _fills(changed, character.box)
    problems = _missing_fonts(characters)
    _hide_overprinted(characters)
    return list(_words(characters)), problems


def _characters(page: Any, text: Any, size: tuple[int, int], objects: dict[int, Any]) -> Iterator[_Character]:
    """Adds each text object to `objects`, by its address."""
    to_pixels, runs, space, handle = _transform(page, size), dict[int, _Run](), "real", text.raw
    left, right, bottom, top = edges = [ctypes.c_double() for _ in range(4)]
    for index in range(text.count_chars()):
        letter = chr(min(raw.FPDFText_GetUnicode(handle, index), 0x10FFFF))
        if letter.isspace():
            space = "guessed" if space != "real" and raw.FPDFText_IsGenerated(handle, index) else "real"
            continue
        drawn = raw.FPDFText_GetTextObject(handle, index)
        if not (drawn and raw.FPDFText_GetCharBox(handle, index, *edges)):
            continue
        if (address := ctypes.addressof(drawn.contents)) not in runs:
            objects[address], runs[address] = drawn, _run_of(drawn, handle, index, page.get_rotation())
        (x1, y1), (x2, y2) = to_pixels(left.value, top.value), to_pixels(right.value, bottom.value)
        if not math.isfinite(x1 + y1 + x2 + y2):
            continue
        box = math.floor(min(x1, x2)), math.floor(min(y1, y2)), math.ceil(max(x1, x2)), math.ceil(max(y1, y2))
        yield _Character(
            "\ufffd" if raw.FPDFText_HasUnicodeMapError(handle, index) else letter, box, runs[address], space
        )
        space = ""


def _transform(page: Any, size: tuple[int, int]) -> Callable[[float, float], tuple[float, float]]:
    """From the page's space to pixels, whatever its rotation and crop box."""
    corners, x, y = [], ctypes.c_double(), ctypes.c_double()
    for pixel in ((0, 0), (size[0], 0), (0, size[1])):
        raw.FPDF_DeviceToPage(page, 0, 0, *size, 0, *pixel, x, y)
        corners.append([x.value, y.value, 1])
    (a, b), (c, d), (e, f) = np.linalg.solve(corners, [(0, 0), (size[0], 0), (0, size[1])]).tolist()
    return lambda x, y: (a * x + c * y + e, b * x + d * y + f)


def _run_of(drawn: Any, handle: Any, index: int, rotation: int) -> _Run:
    font, name = raw.FPDFTextObj_GetFont(drawn), ctypes.create_string_buffer(256)
    raw.FPDFFont_GetBaseFontName(font, name, len(name))
    mode, colour = raw.FPDFTextObj_GetTextRenderMode(drawn), [ctypes.c_uint(255) for _ in range(4)]
    stroked = mode in (raw.FPDF_TEXTRENDERMODE_STROKE, raw.FPDF_TEXTRENDERMODE_STROKE_CLIP)
    (raw.FPDFPageObj_GetStrokeColor if stroked else raw.FPDFPageObj_GetFillColor)(drawn, *colour)
    turn = -(round(math.degrees(raw.FPDFText_GetCharAngle(handle, index)) / 90) * 90 + rotation) % 360
    painted = mode not in _UNPAINTED and colour[3].value > 0
    return _Run(name.value.decode(errors="replace"), bool(raw.FPDFFont_GetIsEmbedded(font)), painted, turn)


def _fills(changed: Array, box: Box) -> bool:
    width, height = size_of(box)
    inside = changed[max(box[1], 0) : max(box[3], 0), max(box[0], 0) : max(box[2], 0)]
    rows, columns = np.flatnonzero(inside.any(1)), np.flatnonzero(inside.any(0))
    return bool(
        len(rows) and rows[-1] - rows[0] + 2 >= 0.6 * height and columns[-1] - columns[0] + 2 >= 0.6 * width
    )


def _hide_overprinted(characters: list[_Character]) -> None:
    """Pixels cannot tell which of two texts in one place shows, such as a redaction's label over a name."""
    cells, clashing = defaultdict[tuple[int, int], list[_Character]](list), list[_Character]()
    for one in (character for character in characters if character.visible and character.text.isalnum()):
        columns, rows = (range(one.box[i] // _CELL, one.box[i + 2] // _CELL + 1) for i in range(2))
        for cell in [cells[x, y] for x in columns for y in rows]:
            for other in cell[-64:]:
                if (
                    other.run is not one.run
                    and other.text != one.text
                    and (area(common(one.box, other.box)) > 0.4 * min(area(one.box), area(other.box)))
                ):
                    clashing += one, other
            cell.append(one)
    for character in clashing:
        character.visible = False


def _missing_fonts(characters: list[_Character]) -> list[str]:
    """PDFium has its own stand-ins for Latin letters, and takes others from the system if it can."""
    shown = defaultdict[str, bool](bool)
    for each in characters:
        if each.run.painted and not each.run.embedded and each.text.isalpha() and each.text > "\u024f":
            shown[each.run.font] |= each.visible
    return [
        f"its text in the font {brief(font)} is missing, as the PDF does not embed it: "
        "install a font for that script"
        for font in shown
        if not shown[font]
    ]


def _words(characters: list[_Character]) -> Iterator[Word]:
    """Those whose letters and digits are all visible and have a meaning."""
    groups: list[list[_Character]] = []
    for character in characters:
        before = groups[-1][-1] if groups else None
        if before and (
            before.text in _BROKEN
            or not character.space
            or (character.space == "guessed" and _touch(before, character))
        ):
            groups[-1].append(character)
        else:
            groups.append([character])
    for group in groups:
        letters = [each for each in group if each.text not in _BROKEN]
        sound = all(
            each.text != "\ufffd"
            and unicodedata.category(each.text)[0] != "C"
            and (each.visible or not each.text.isalnum())
            for each in letters
        )
        if sound and any(each.visible for each in letters):
            first_line = next(
                (group[:index] for index, each in enumerate(group) if index and each.text in _BROKEN), group
            )
            text = "".join(each.text for each in letters)
            yield Word(
                text, around(each.box for each in first_line), letters[0].run.font, letters[0].run.turn
            )


def _touch(before: _Character, after: _Character) -> bool:
    """As a superscript does."""
    height = max(size_of(before.box)[1], size_of(after.box)[1])
    return (
        abs(after.box[0] - before.box[2]) < 0.15 * height
        and after.box[1] < before.box[3]
        and before.box[1] < after.box[3]
    )
