"""Draws labelled boxes on a copy of a picture."""

import contextlib
import functools
from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw, ImageFont

from fastdeploy_vl.core.elements import Box, Polygon, Size

# White text has a contrast of 4.5 or more on each. The web page uses the same ones.
COLOURS = ("#d62828", "#1d5fd1", "#18803c", "#8a3ffc", "#b45309", "#0b7a85", "#c2187a", "#5c6b00")

_MAX_LABEL_CHARACTERS = 60  # A longer label would hide much of the picture.
_MIN_FONT_PIXELS = 14  # Smaller text is hard to read.
_MIN_OUTLINE_PIXELS = 2  # A thinner outline is easy to miss.
# The font grows with the picture, so that labels stay legible when it is scaled to fit a screen.
# The shorter side limits it too, or one label would cover a narrow strip.
_TEXT_LINES_PER_LONG_SIDE = 60
_MIN_TEXT_LINES_PER_SHORT_SIDE = 8
# These are the widths of an outline and of the padding around a label, as divisors of the font size.
_OUTLINE_DIVISOR = 7
_PADDING_DIVISOR = 4

# Pillow's own font has little beyond ASCII, so these are looked for among the system's fonts.
_UNICODE_FONTS = (
    "NotoSansCJK-Regular.ttc",
    "wqy-microhei.ttc",
    "Arial Unicode.ttf",
    "msyh.ttc",
    "DejaVuSans.ttf",
)

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def draw_boxes(
    image: Image.Image, boxes: Sequence[tuple[str, Box]], polygons: Mapping[int, Polygon] | None = None
) -> Image.Image:
    """Returns an RGB copy of the image with each box outlined and labelled.

    Labels that are equal but for a leading number share a colour. A box whose index is in `polygons` is
    drawn as that polygon.
    """
    picture = image.convert("RGB")
    font_size = _font_size(picture.size)
    labels = [label for label, _ in boxes]
    clipped_boxes = [_clip(box, picture.size) for _, box in boxes]
    colours = _assign_colours(labels)

    thickness = max(_MIN_OUTLINE_PIXELS, font_size // _OUTLINE_DIVISOR)
    for index, (box, colour) in enumerate(zip(clipped_boxes, colours, strict=True)):
        polygon = polygons.get(index) if polygons else None
        if polygon:
            ImageDraw.Draw(picture).line([*polygon, polygon[0]], fill=colour, width=thickness)
        else:
            _draw_outline(picture, box, colour, thickness)
    # The labels come last, so that no outline crosses them.
    for label, box, colour in zip(labels, clipped_boxes, colours, strict=True):
        _draw_label(picture, label, box, colour, font_size)
    return picture


def _font_size(picture_size: Size) -> int:
    preferred = max(picture_size) // _TEXT_LINES_PER_LONG_SIDE
    limit = min(picture_size) // _MIN_TEXT_LINES_PER_SHORT_SIDE
    return max(_MIN_FONT_PIXELS, min(preferred, limit))


def _assign_colours(labels: Sequence[str]) -> list[str]:
    """Returns a colour for each label. The colours are reused when there are more kinds than colours."""
    colour_by_kind: dict[str, str] = {}
    colours = []
    for label in labels:
        kind = label.lstrip("0123456789.: ") or label
        if kind not in colour_by_kind:
            colour_by_kind[kind] = COLOURS[len(colour_by_kind) % len(COLOURS)]
        colours.append(colour_by_kind[kind])
    return colours


def _clip(box: Box, picture_size: Size) -> Box:
    """Moves a box's edges into the picture, and puts swapped edges in order."""
    width, height = picture_size
    x1, y1, x2, y2 = box
    left, right = sorted(min(max(x, 0), width - 1) for x in (x1, x2))
    top, bottom = sorted(min(max(y, 0), height - 1) for y in (y1, y2))
    return left, top, right, bottom


def _draw_outline(picture: Image.Image, box: Box, colour: str, thickness: int) -> None:
    left, top, right, bottom = box
    # An outline grows inwards, and a thicker one than this would spill out of a small box.
    max_thickness = min(right - left, bottom - top) // 2 + 1
    ImageDraw.Draw(picture).rectangle(box, outline=colour, width=min(thickness, max_thickness))


def _draw_label(picture: Image.Image, label: str, box: Box, colour: str, font_size: int) -> None:
    """Draws a label above its box, or inside it if there is no room above."""
    text = _printable_line(label)
    if not text:
        return
    font = _load_font(font_size, text.isascii())
    padding = font_size // _PADDING_DIVISOR
    text = _shorten_to_width(text, font, picture.width - 2 * padding)
    width = int(font.getlength(text)) + 2 * padding
    height = font_size + 2 * padding

    left, top, _, _ = box
    x = max(0, min(left, picture.width - width))
    y = top - height if top >= height else top
    draw = ImageDraw.Draw(picture)
    draw.rectangle((x, y, x + width, y + height), fill=colour)
    draw.text((x + padding, y + height / 2), text, fill="white", font=font, anchor="lm")


def _printable_line(label: str) -> str:
    text = " ".join(label.split())
    if len(text) > _MAX_LABEL_CHARACTERS:
        text = text[:_MAX_LABEL_CHARACTERS] + "..."
    return "".join(character if character.isprintable() else "?" for character in text)


def _shorten_to_width(text: str, font: Font, max_width: int) -> str:
    shown = text
    while len(text) > 1 and font.getlength(shown) > max_width:
        text = text[:-1]
        shown = text + "..."
    return shown


@functools.lru_cache(maxsize=16)
def _load_font(size: int, ascii_only: bool) -> Font:
    if not ascii_only:
        for name in _UNICODE_FONTS:
            with contextlib.suppress(OSError):
                return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)
