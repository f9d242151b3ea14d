"""Tells which glyphs leave a mark that can be read, by comparing two renderings of a page."""

from PIL import Image, ImageChops

from fastdeploy_vl.core.elements import Box, area, intersection, size_of

# Ink must change a white background by this many of 255 grey levels. Fainter text cannot be read.
_MIN_CHANGE_ON_WHITE = 24
# A black background needs more. The blacks of CMYK and RGB are 32 levels apart, and look the same.
_MIN_CHANGE_ON_BLACK = 52
# A change in red or blue alone counts for this share. Brightness by itself would miss red on green.
_COLOUR_WEIGHT = 1 / 3
# A dot or a hairline covers only a part of its pixels, so this many grey levels are a trace of it.
_MIN_TRACE = 8
# The changed pixels must span this share of a glyph's width and height, or it is partly covered.
_MIN_SPAN = 0.6
# A span gets this many pixels for free, since boxes are rounded outwards and a glyph's edge is faint.
_SPAN_ALLOWANCE = 1

_LEVELS = range(256)
_NEEDED_CHANGE = [
    round(_MIN_CHANGE_ON_BLACK + (_MIN_CHANGE_ON_WHITE - _MIN_CHANGE_ON_BLACK) * level / 255)
    for level in _LEVELS
]
_COLOUR_TO_GREY = (_COLOUR_WEIGHT, 0, _COLOUR_WEIGHT, 0)


class Ink:
    """The pixels that some text changes."""

    def __init__(self, with_text: Image.Image, without_text: Image.Image, shown: Image.Image) -> None:
        """`shown` is the page as a reader gets it. `with_text` may be a rendering of a copy."""
        difference = ImageChops.difference(with_text, without_text)
        change = ImageChops.lighter(difference.convert("L"), difference.convert("L", _COLOUR_TO_GREY))
        if shown is not with_text:
            # A pixel counts only if the reader's page is nearer to the copy with the text than without it.
            from_text = ImageChops.difference(shown, with_text).convert("L")
            from_background = ImageChops.difference(shown, without_text).convert("L")
            agrees = ImageChops.subtract(from_background, from_text).point(lambda level: 255 if level else 0)
            change = ImageChops.darker(change, agrees)
        needed = without_text.convert("L").point(_NEEDED_CHANGE)
        self._change = change
        self._readable = ImageChops.subtract(change, needed, offset=1)
        self._page: Box = (0, 0, *change.size)

    def spans(self, box: Box) -> bool:
        """Tells whether readable ink reaches across most of a glyph's height and width."""
        on_page = intersection(box, self._page)
        inked = self._readable.crop(on_page).getbbox() if area(on_page) else None
        if inked is None:
            return False
        width, height = size_of(box)
        inked_width, inked_height = size_of(inked)
        spans_width = inked_width + _SPAN_ALLOWANCE >= _MIN_SPAN * width
        return spans_width and inked_height + _SPAN_ALLOWANCE >= _MIN_SPAN * height

    def has_trace(self, box: Box) -> bool:
        """Tells whether anything is drawn in a box. PDFium may draw a glyph a pixel higher or lower."""
        left, top, right, bottom = box
        on_page = intersection((left, top - 1, right, bottom + 1), self._page)
        return area(on_page) > 0 and any(self._change.crop(on_page).histogram()[_MIN_TRACE:])
