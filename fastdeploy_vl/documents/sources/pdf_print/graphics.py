"""Finds the rules, shades and pictures that really show, by looking at the page without its text."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.elements import Box, area, around, expand, intersection, size_of
from fastdeploy_vl.documents.sources.pdf_print.paths import Fill

# A rule is at least this many points long. TeX's underscore is about as long.
_MIN_RULE_POINTS = 2.8
# Pieces of one rule are at most this many points apart, as dashes are, or the sides of a crossing.
_MAX_BREAK_POINTS = 3.2
# Pieces of a rule that are drawn one by one are joined across this many points. Column heads have more.
_MAX_JOIN_POINTS = 1.5
# The middles of the pieces of one rule are at most this many pixels apart across it.
_MAX_MIDDLE_OFFSET = 1
# A rule is compared with this many pixels on either side.
_SIDE_PIXELS = 2
# A rule differs from both its sides by this many of 255 levels, in some channel.
_MIN_RULE_CONTRAST = 10
# A shade differs from white paper by this many levels. The palest stripes of tables have about 5.
_MIN_SHADE_CONTRAST = 4
# A shade shows if this share of its pixels has its colour, to within this many levels.
_MIN_SHOWN_SHARE = 0.1
_MAX_COLOUR_ERROR = 12
# A shade or a picture is sampled at about this many places along each side.
_SAMPLES_PER_SIDE = 24
# A shade is compared with this many before it. Word draws one for each line inside a cell's own.
_SHADES_COMPARED = 32
# A page has at most this many rules in each direction, and as many shades and pictures. The largest are kept.
_MAX_COUNT = 5_000


class Backdrop:
    """The rendering of a page without its text."""

    def __init__(self, image: Image.Image, pixels_per_point: float) -> None:
        self._pixels = np.asarray(image)
        self._pixels_per_point = pixels_per_point
        self._page: Box = (0, 0, *image.size)

    def rules(self, strokes: list[Box]) -> list[Box]:
        """Joins pieces of lines into rules, and gives the stretches of them that show."""
        on_page = [box for stroke in strokes if area(box := intersection(stroke, self._page))]
        level = [box for box in on_page if size_of(box)[0] >= size_of(box)[1]]
        upright = [_transposed(box) for box in on_page if size_of(box)[0] <= size_of(box)[1]]
        level_rules = self._level_rules(level, self._pixels)
        upright_rules = self._level_rules(upright, self._pixels.swapaxes(0, 1))
        return level_rules + [_transposed(rule) for rule in upright_rules]

    def shades(self, fills: list[Fill]) -> list[Box]:
        """Gives the filled rectangles that can be told from the paper and from what lies under them."""
        largest = set(_largest([fill.box for fill in fills]))
        shown: list[Fill] = []
        for fill in dict.fromkeys(fills):
            if fill.box not in largest or not self._shows(fill):
                continue
            under = (old for old in shown[-_SHADES_COMPARED:] if old.colour == fill.colour)
            if not any(intersection(expand(old.box, 1), fill.box) == fill.box for old in under):
                shown.append(fill)
        return [fill.box for fill in shown]

    def pictures(self, images: list[Box]) -> list[Box]:
        """Gives the images that are not blank paper."""
        return [box for box in _largest(images) if not _is_white(self._sample(box, whole_rows=True)).all()]

    def _level_rules(self, pieces: list[Box], pixels: Array) -> list[Box]:
        min_length = _MIN_RULE_POINTS * self._pixels_per_point
        max_break = _MAX_BREAK_POINTS * self._pixels_per_point
        joined = _joined(pieces, _MAX_JOIN_POINTS * self._pixels_per_point)
        candidates = _largest([rule for rule in joined if size_of(rule)[0] >= min_length])
        stretches = [stretch for rule in candidates for stretch in _shown_stretches(rule, pixels, max_break)]
        return [rule for rule in stretches if size_of(rule)[0] >= max(min_length, 2 * size_of(rule)[1])]

    def _shows(self, fill: Fill) -> bool:
        *channels, alpha = fill.colour
        inside = self._sample(fill.box)
        if alpha < 255:
            return alpha > 0 and not _is_white(inside).all()
        has_colour = np.abs(inside - channels).max(axis=-1) <= _MAX_COLOUR_ERROR
        if has_colour.mean() < _MIN_SHOWN_SHARE:
            return False
        if not _is_white(inside[has_colour]).all():
            return True
        # A white rectangle shows only on colour, which must reach farther out than a rule does.
        left, top, right, bottom = expand(fill.box, 2 * _MAX_BREAK_POINTS * self._pixels_per_point)
        corners = [(x, y, x + 1, y + 1) for x in (left, right) for y in (top, bottom)]
        on_page = all(area(intersection(corner, self._page)) for corner in corners)
        return on_page and not any(_is_white(self._sample(corner)).all() for corner in corners)

    def _sample(self, box: Box, whole_rows: bool = False) -> Array:
        left, top, right, bottom = box
        step_x = max((right - left) // _SAMPLES_PER_SIDE, 1)
        step_y = max((bottom - top) // _SAMPLES_PER_SIDE, 1)
        if whole_rows:
            # A coarser sample could miss the thin lines of a drawing.
            step_x = 1
        return self._pixels[top:bottom:step_y, left:right:step_x].astype(np.int16)


def _is_white(pixels: Array) -> Array:
    is_white: Array = pixels.min(axis=-1) > 255 - _MIN_SHADE_CONTRAST
    return is_white


def _largest(boxes: list[Box]) -> list[Box]:
    """Gives at most `_MAX_COUNT` different boxes, in their order."""
    different = list(dict.fromkeys(boxes))
    kept = set(sorted(different, key=area, reverse=True)[:_MAX_COUNT])
    return [box for box in different if box in kept]


def _transposed(box: Box) -> Box:
    left, top, right, bottom = box
    return top, left, bottom, right


def _joined(pieces: list[Box], max_gap: float) -> list[Box]:
    """Joins the level pieces that continue each other, in one sweep from left to right."""
    rules: list[Box] = []
    last_in_row: dict[int, int] = {}  # It gives the index of the latest rule with its middle in each row.
    for piece in sorted(pieces):
        left, top, _, bottom = piece
        middle = (top + bottom) // 2
        rows = range(middle - _MAX_MIDDLE_OFFSET, middle + _MAX_MIDDLE_OFFSET + 1)
        reaching = [last_in_row[row] for row in rows if row in last_in_row]
        reaching = [index for index in reaching if left - rules[index][2] <= max_gap]
        if reaching:
            rules[reaching[0]] = around([rules[reaching[0]], piece])
        else:
            last_in_row[middle] = len(rules)
            rules.append(piece)
    return sorted(rules, key=lambda rule: (rule[1], rule[0]))


def _shown_stretches(rule: Box, pixels: Array, max_break: float) -> Iterator[Box]:
    """Yields the parts of a level rule that are darker than both its sides, or lighter than both."""
    left, top, right, bottom = rule
    own = pixels[top:bottom, left:right].astype(np.int16)
    sides = [
        pixels[max(top - _SIDE_PIXELS, 0) : top, left:right],
        pixels[bottom : bottom + _SIDE_PIXELS, left:right],
    ]
    sides = [side for side in sides if len(side)]
    if not sides:
        return
    darker_by = np.min([side.max(axis=0) for side in sides], axis=0) - own.min(axis=0)
    lighter_by = own.max(axis=0) - np.max([side.min(axis=0) for side in sides], axis=0)
    shown = np.flatnonzero(np.maximum(darker_by, lighter_by).max(axis=-1) >= _MIN_RULE_CONTRAST)
    if len(shown) == 0:
        return

    for stretch in np.split(shown, np.flatnonzero(np.diff(shown) > max_break + 1) + 1):
        start = left + int(stretch[0])
        end = left + int(stretch[-1]) + 1
        # A rule cannot be told from the one that it ends in, so it keeps its ends if it nearly reaches them.
        start = left if start - left <= max_break else start
        end = right if right - end <= max_break else end
        yield start, top, end, bottom
