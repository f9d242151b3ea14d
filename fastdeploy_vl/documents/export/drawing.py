"""Labelled boxes on a copy of a picture."""

import contextlib
import functools
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from fastdeploy_vl.core.elements import Box

# White text has a contrast of 4.5 or more on each. The web page uses the same ones.
COLOURS = ("#d62828", "#1d5fd1", "#18803c", "#8a3ffc", "#b45309", "#0b7a85", "#c2187a", "#5c6b00")
_LONGEST_LABEL = 60
# Pillow's own font has little beyond ASCII. These are looked for among the system's.
_WIDE_FONTS = (
    "NotoSansCJK-Regular.ttc",
    "wqy-microhei.ttc",
    "Arial Unicode.ttf",
    "msyh.ttc",
    "DejaVuSans.ttf",
)

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def draw_boxes(image: Image.Image, boxes: Sequence[tuple[str, Box]]) -> Image.Image:
    """An RGB copy of the same size. Labels that are equal but for a leading number share a colour."""
    picture = image.convert("RGB")
    draw = ImageDraw.Draw(picture)
    text_size = max(14, min(max(picture.size) // 60, min(picture.size) // 8))
    colours: dict[str, str] = {}
    tags = []
    for label, box in boxes:
        kind = label.lstrip("0123456789.: ") or label
        colour = colours.setdefault(kind, COLOURS[len(colours) % len(COLOURS)])
        left, right = sorted(min(max(x, 0), picture.width - 1) for x in box[0::2])
        top, bottom = sorted(min(max(y, 0), picture.height - 1) for y in box[1::2])
        line = min(max(2, text_size // 7), (right - left) // 2 + 1, (bottom - top) // 2 + 1)
        draw.rectangle((left, top, right, bottom), outline=colour, width=line)
        tags.append((_one_line(label), left, top, colour))
    for text, left, top, colour in tags:  # last, so that no outline crosses them
        if not text:
            continue
        font, margin = _font(text_size, text.isascii()), text_size // 4
        text = _fitted(text, font, picture.width - 2 * margin)
        width, height = int(font.getlength(text)) + 2 * margin, text_size + 2 * margin
        x, y = max(0, min(left, picture.width - width)), top - height if top >= height else top
        draw.rectangle((x, y, x + width, y + height), fill=colour)
        draw.text((x + margin, y + height / 2), text, fill="white", font=font, anchor="lm")
    return picture


def _one_line(label: str) -> str:
    text = " ".join(label.split())
    text = text if len(text) <= _LONGEST_LABEL else text[:_LONGEST_LABEL] + "..."
    return "".join(character if character.isprintable() else "?" for character in text)


def _fitted(text: str, font: Font, width: int) -> str:
    shown = text
    while len(text) > 1 and font.getlength(shown) > width:
        text = text[:-1]
        shown = text + "..."
    return shown


@functools.lru_cache(maxsize=16)
def _font(size: int, ascii_only: bool) -> Font:
    for name in () if ascii_only else _WIDE_FONTS:
        with contextlib.suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)
