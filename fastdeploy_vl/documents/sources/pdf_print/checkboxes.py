"""Finds the small squares that a page draws beside text, and tells whether they are ticked."""

from collections.abc import Sequence
from enum import Enum, auto

import numpy as np
from PIL import Image

from fastdeploy_vl.core.elements import Box, area, expand, intersection, size_of
from fastdeploy_vl.documents.sources.pdf_print.accents import TICKS
from fastdeploy_vl.documents.sources.pdf_print.glyphs import Glyph
from fastdeploy_vl.documents.sources.pdf_print.grid import Grid
from fastdeploy_vl.documents.sources.pdf_print.objects import centre_of, contains
from fastdeploy_vl.documents.sources.printed import Checkbox

_SIDE_POINTS = (5.5, 22)  # A checkbox's side is in this range. A smaller square is a bullet or a marker.
_MAX_ASPECT = 1.2  # Its longer side is at most this many times its shorter one.
_MAX_SQUARES = 2_000  # A page with more squares than this is a plot.
# These lengths are in sides of the square.
_MAX_LABEL_DISTANCE = 3
_LEGEND_REACH = 12  # The keys of one legend lie within this distance of each other.
_BORDER = 0.22  # This much of each side is left out when looking for a tick.
_MAX_OWN_RULE_OVERRUN = 0.3  # A rule that goes on for longer belongs to a table.

_MIN_INK_CONTRAST = 40  # Ink differs from the paper around the square by this many of 255 levels.
_MIN_TICK_SHARE = 0.06  # A tick covers at least this share of the inside.
_MAX_FILL_SPREAD = 16  # The pixels of an even fill are within this many levels of each other.


class _Inside(Enum):
    EMPTY = auto()
    TICKED = auto()
    FILLED = auto()  # It is a key in a chart's legend.


def find_checkboxes(
    frames: list[Box], rules: list[Box], glyphs: list[Glyph], image: Image.Image, pixels_per_point: float
) -> list[Checkbox]:
    """Gives the checkboxes among the outlines of rectangles. `rules` are the lines that show."""
    squares = [frame for frame in dict.fromkeys(frames) if _is_small_square(frame, pixels_per_point)]
    if not 0 < len(squares) <= _MAX_SQUARES:
        return []
    rule_grid: Grid[Box] = Grid(image.size)
    for rule in rules:
        rule_grid.add(rule, rule)
    glyph_grid: Grid[Glyph] = Grid(image.size)
    for glyph in glyphs:
        glyph_grid.add(glyph.box, glyph)

    insides = {
        square: _look_inside(square, image)
        for square in squares
        if _stands_alone(square, rule_grid) and _has_label(square, glyph_grid)
    }
    keys = [square for square, inside in insides.items() if inside is _Inside.FILLED]
    checkboxes = [
        Checkbox(square, ticked=inside is _Inside.TICKED)
        for square, inside in insides.items()
        if not any(_is_in_legend_with(square, key) for key in keys)
    ]
    return without_repeats(checkboxes, image)


def without_repeats(checkboxes: Sequence[Checkbox], image: Image.Image) -> list[Checkbox]:
    """Keeps the first of the checkboxes in each place, and none that is off the page."""
    grid: Grid[Box] = Grid(image.size)
    kept = []
    for checkbox in checkboxes:
        centre = centre_of(checkbox.box)
        if contains((0, 0, *image.size), centre) and not any(
            contains(box, centre) for box in grid.near(checkbox.box)
        ):
            grid.add(checkbox.box, checkbox.box)
            kept.append(checkbox)
    return kept


def without_their_parts(
    checkboxes: list[Checkbox], glyphs: list[Glyph], rules: list[Box], image: Image.Image
) -> tuple[list[Glyph], list[Box]]:
    """Gives the glyphs and the rules that are not a checkbox's tick or one of its sides."""
    grid: Grid[Box] = Grid(image.size)
    for checkbox in checkboxes:
        grid.add(checkbox.box, _with_its_sides(checkbox.box))

    def is_inside(box: Box) -> bool:
        return any(intersection(box, square) == box for square in grid.near(box))

    other_glyphs = [glyph for glyph in glyphs if not (_may_be_tick(glyph) and is_inside(glyph.box))]
    return other_glyphs, [rule for rule in rules if not is_inside(rule)]


def _may_be_tick(glyph: Glyph) -> bool:
    return glyph.text in TICKS or not glyph.text.isalnum()


def _with_its_sides(square: Box) -> Box:
    return expand(square, _MAX_OWN_RULE_OVERRUN * size_of(square)[0])


def _is_small_square(box: Box, pixels_per_point: float) -> bool:
    shorter, longer = sorted(size_of(box))
    smallest, largest = _SIDE_POINTS
    return smallest <= shorter / pixels_per_point <= largest and longer <= _MAX_ASPECT * shorter


def _stands_alone(square: Box, rules: Grid[Box]) -> bool:
    """Tells whether a square's four sides show, and are no part of a grid."""
    touching = {rule for rule in rules.near(square) if area(intersection(rule, square))}
    own = [rule for rule in touching if intersection(rule, _with_its_sides(square)) == rule]
    return len(own) >= 4


def _has_label(square: Box, glyphs: Grid[Glyph]) -> bool:
    """Tells whether text stands beside a square, and none but a tick inside it."""
    left, top, right, bottom = square
    reach = _MAX_LABEL_DISTANCE * (right - left)
    row = (left - reach, top, right + reach, bottom)
    in_row = [glyph for glyph in glyphs.near(row) if area(intersection(glyph.box, row))]
    inside = [glyph for glyph in in_row if contains(square, centre_of(glyph.box))]
    return len(in_row) > len(inside) and all(_may_be_tick(glyph) for glyph in inside)


def _look_inside(square: Box, image: Image.Image) -> _Inside:
    side = size_of(square)[0]
    inside = np.asarray(image.crop(expand(square, -_BORDER * side)), dtype=np.int16).reshape(-1, 3)
    around = np.asarray(image.crop(_with_its_sides(square)), dtype=np.int16)
    paper = np.median(np.concatenate([around[0], around[-1]]), axis=0)

    if np.ptp(inside, axis=0).max() <= _MAX_FILL_SPREAD:
        is_white = inside.min() >= 255 - _MAX_FILL_SPREAD
        is_paper = np.abs(inside[0] - paper).max() < _MIN_INK_CONTRAST
        return _Inside.EMPTY if is_white or is_paper else _Inside.FILLED
    is_ink = (inside.max(axis=0) - inside).max(axis=1) >= _MIN_INK_CONTRAST
    return _Inside.TICKED if is_ink.mean() >= _MIN_TICK_SHARE else _Inside.EMPTY


def _is_in_legend_with(square: Box, key: Box) -> bool:
    """Tells whether a square is a filled key, or stands in a row or a column with one."""
    side = size_of(key)[0]
    nearer, farther = sorted((abs(square[0] - key[0]), abs(square[1] - key[1])))
    return nearer < side / 2 and farther < _LEGEND_REACH * side
