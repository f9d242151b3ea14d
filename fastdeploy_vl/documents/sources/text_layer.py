"""Finds the words that a PDF page visibly draws. Hidden text goes no further than `read`.

The page is rendered again without its text. A character counts only if that changes the pixels all over its
box, which rules out invisible, clipped and covered text, and text in the colour of its background.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageChops
from pypdfium2 import raw  # type: ignore[import-untyped]

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.elements import Box, area, intersection, size_of
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.documents.sources.pdf_characters import Character, read_characters
from fastdeploy_vl.documents.sources.pdf_words import visible_words
from fastdeploy_vl.documents.sources.printed import Word

# A page with more characters would take too long, so it is checked by its ink alone.
_MAX_CHARACTERS = 200_000
# A pixel must change by this many of 255 grey levels. Fainter text cannot be read.
_MIN_PIXEL_CHANGE = 24
# The changed pixels must span this share of a character's width and height, or it is partly covered.
_MIN_INK_SPAN = 0.6
# A span gets this many pixels for free, since boxes are rounded outwards and a glyph's edge is faint.
_SPAN_ALLOWANCE = 1
# Two characters are in one place if they share more of the smaller box than this. Kerned ones share less.
_MAX_OVERLAP = 0.4
# Characters are compared within the squares of a grid. A square has this side in pixels, about one line.
_GRID_SIDE = 32
# A character is compared with this many others in a square, so that a heap of text takes linear time.
_MAX_NEIGHBOURS = 64
# Latin Extended-B ends here.
_LAST_LATIN_LETTER = "\u024f"


def read(page: Any, image: Image.Image, render: Callable[[], Image.Image]) -> tuple[list[Word], list[str]]:
    """Returns the page's visible words, and a problem for each font that could not be drawn.

    `image` is the rendered page, and `render` renders it again in the same way. The text of `page` is left
    invisible, so the page must be opened anew for any further use.
    """
    text_page = page.get_textpage()
    if not 0 < text_page.count_chars() <= _MAX_CHARACTERS:
        return [], []
    characters, text_objects = read_characters(page, text_page, image.size)
    if not any(character.text_object.painted for character in characters):
        return [], []

    for text_object in text_objects:
        raw.FPDFTextObj_SetTextRenderMode(text_object.handle, raw.FPDF_TEXTRENDERMODE_INVISIBLE)
    difference = ImageChops.difference(image, render()).convert("L")
    text_ink = np.asarray(difference) >= _MIN_PIXEL_CHANGE
    for character in characters:
        character.visible = character.text_object.painted and _ink_spans_box(text_ink, character.box)

    # Overprinted characters were drawn, so they still show that their font is there.
    problems = _missing_font_problems(characters)
    for character in _overprinted(characters):
        character.visible = False
    return visible_words(characters), problems


def _ink_spans_box(text_ink: Array, box: Box) -> bool:
    """Tells whether the ink in a character's box reaches across most of its height and width."""
    left, top, right, bottom = box
    inside = text_ink[max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)]
    inked_rows = np.flatnonzero(inside.any(axis=1))
    if len(inked_rows) == 0:
        return False
    inked_columns = np.flatnonzero(inside.any(axis=0))
    width, height = size_of(box)
    return _spans(inked_rows, height) and _spans(inked_columns, width)


def _spans(inked_positions: Array, length: int) -> bool:
    """Tells whether ascending pixel positions reach across most of `length`."""
    span = int(inked_positions[-1] - inked_positions[0]) + 1
    return span + _SPAN_ALLOWANCE >= _MIN_INK_SPAN * length


def _overprinted(characters: list[Character]) -> list[Character]:
    """Returns the letters and digits that share their place with another one.

    Pixels cannot tell which of the two shows, as when a redaction's label lies over a name.
    """
    grid: dict[tuple[int, int], list[Character]] = defaultdict(list)
    overprinted = []
    for character in characters:
        if not (character.visible and character.text.isalnum()):
            continue
        for square in _grid_squares(character.box):
            neighbours = grid[square]
            for neighbour in neighbours[-_MAX_NEIGHBOURS:]:
                # The same letter twice in one place is imitated bold type, and hides nothing.
                if neighbour.text_object is character.text_object or neighbour.text == character.text:
                    continue
                if _in_one_place(character.box, neighbour.box):
                    overprinted += [character, neighbour]
            neighbours.append(character)
    return overprinted


def _grid_squares(box: Box) -> list[tuple[int, int]]:
    """Returns the column and row of each square that a box touches."""
    left, top, right, bottom = box
    columns = range(left // _GRID_SIDE, right // _GRID_SIDE + 1)
    rows = range(top // _GRID_SIDE, bottom // _GRID_SIDE + 1)
    return [(column, row) for column in columns for row in rows]


def _in_one_place(box: Box, other: Box) -> bool:
    overlap = area(intersection(box, other))
    return overlap > _MAX_OVERLAP * min(area(box), area(other))


def _missing_font_problems(characters: list[Character]) -> list[str]:
    """Names each font that is not embedded, and of which no letter beyond Latin was drawn.

    PDFium has its own substitutes for Latin letters, and takes others from the system if it can.
    """
    was_drawn: dict[str, bool] = defaultdict(bool)
    for character in characters:
        style = character.text_object
        if style.font_is_embedded or not style.painted:
            continue
        if character.text.isalpha() and character.text > _LAST_LATIN_LETTER:
            was_drawn[style.font] |= character.visible
    return [
        f"its text in the font {brief(font)} is missing, as the PDF does not embed it: "
        "install a font for that script"
        for font, drawn in was_drawn.items()
        if not drawn
    ]
