"""Finds a page's lines of text, and its larger shapes, from its pixels alone.

Ink is wherever the colour changes sharply, so light text on a dark ground counts too, and shading does not.

A mark is a connected patch of ink of a letter's height, and a line is a row of marks. A shape is a patch that
is too large for a letter, such as a drawing. A line's extent is its width divided by its height, which
measures the amount of text at any font size.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from PIL import Image
from scipy import ndimage

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.elements import Box
from fastdeploy_vl.documents.reading.ink import geometry
from fastdeploy_vl.documents.reading.ink.segmentation import (
    EIGHT_CONNECTED,
    MIN_LETTER_HEIGHT,
    contrast_of,
    find_lines,
    find_marks,
)
from fastdeploy_vl.models.recipe import scaled

MAX_LETTERS_PER_EXTENT = 3.2  # No script fits more letters into a length of line that equals its height.

# The page is scaled until its short side is in this range.
_MIN_SHORT_SIDE = 1000
_MAX_SHORT_SIDE = 1600
_MAX_ENLARGEMENT = 3
_MAX_PIXELS = 30_000_000
_MAX_ENLARGED_PIXELS = 6_000_000  # A narrow page is enlarged no further, as each pixel takes several bytes.
_MAX_SNIPPET_SIDE = 200  # An image whose short side is no longer than this is never enlarged.

# The sizes from here on are in pixels of the scaled page.
_KNOWN_INK_MARGIN = 3  # The edges of known ink reach this many pixels beyond its box.
_MIN_PATCH_PIXELS = 20  # Fewer pixels of edges are a speck.

# A contrast is a change over two pixels, of at most 255.
_STRONG_CONTRAST = 130  # A long line with this contrast is surely text.
_SHARP_CONTRAST = 48  # Above this, a pixel is an edge of ordinary print.
_FAINT_CONTRAST = 20  # Above this, a pixel is ink at all.
# The greys of a bare box, and those of a blank page, span less than these ranges.
_BARE_GREY_RANGE = 14
_BLANK_GREY_RANGE = 60

# An aspect is a line's width divided by its height.
_PROSE_ASPECT = 10
_MIN_PROSE_LINES = 3
_MIN_SURE_TEXT_ASPECT = 4  # A shorter line is not plainly text, however strong its contrast is.

# These serve to find a page's orientation.
_MIN_TEXT_LENGTH = 300  # A page whose long lines add up to fewer pixels is taken as upright.
_CLEAR_ASCENT = 0.1  # An `_ascent_score` beyond this shows which way is up.
_CLEAR_FLUSH = 0.2  # A `_flush_left_score` beyond this does too.
_MIN_ASCENT_ASPECT = 3  # Shorter lines do not count for `_ascent_score`.
_PIECE_ASPECT = 8  # Lines may slope, so their ascenders are measured in pieces of this aspect.
_MAX_COMPARED_LINES = 2000  # `_flush_left_score` compares each of these with all others.
_MAX_LINE_PITCH = 3  # The line above begins less than this many line heights further up.
_MIN_ALIGNED_LINES = 4  # Fewer aligned lines cannot give a full `_flush_left_score`.


class Ink:
    """The ink on one page. Boxes are rows of an array, and the public ones are in the page's pixels."""

    def __init__(self, image: Image.Image, known: Sequence[Box] = (), min_stray_height: float = 0) -> None:
        """Finds the ink outside the `known` boxes, which are those of a PDF's words and rules.

        Marks that are lower than `min_stray_height`, in the page's pixels, do not count as `strays`.
        """
        self._min_stray_height = min_stray_height
        self._factor = _scale_factor(image.size)
        working = image
        if self._factor != 1:
            working = image.resize(scaled(image.size, self._factor), Image.Resampling.BICUBIC)
        self._grey = np.asarray(working.convert("L"))
        self._contrast = contrast_of(working)
        del working

        self._is_known = np.zeros(self._contrast.shape, bool)
        for box in known:
            self._is_known[self._slices(box, _KNOWN_INK_MARGIN)] = True
        self._contrast[self._is_known] = 0

        self._edges, self._marks, shapes = find_marks(self._contrast > _SHARP_CONTRAST)
        self._lines = find_lines(self._marks, self._edges)
        if not len(self._lines) and not known:  # The print may be faint.
            self._edges, self._marks, _ = find_marks(self._contrast > _FAINT_CONTRAST)
            self._lines = find_lines(self._marks, self._edges)
        self.lines = self._in_page_pixels(self._lines)
        self.shapes = self._in_page_pixels(shapes)

    def _in_page_pixels(self, boxes: Array) -> Array:
        scaled_back: Array = np.rint(boxes / self._factor).astype(int)
        return scaled_back

    @cached_property
    def strays(self) -> Array:
        """Gives the marks of a letter's size that are in no line."""
        is_in_line = np.zeros(self._grey.shape, bool)
        for left, top, right, bottom in self._lines.tolist():
            is_in_line[top:bottom, left:right] = True
        middle_xs, middle_ys = (self._marks[:, :2] + self._marks[:, 2:]).T // 2
        strays = self._in_page_pixels(self._marks[~is_in_line[middle_ys, middle_xs]])
        high_enough: Array = strays[geometry.heights_of(strays) >= self._min_stray_height]
        return high_enough

    def patches(self, explained: Sequence[Box], max_gap: float) -> list[Box]:
        """Gives a box for each patch of ink outside the `explained` boxes. A patch has no wider gap in it."""
        edges = self._contrast > _FAINT_CONTRAST
        if not edges.any():
            return []
        for box in explained:
            edges[self._slices(box, _KNOWN_INK_MARGIN)] = False
        rows, columns = np.divmod(np.flatnonzero(edges), edges.shape[1])
        if not len(rows):
            return []

        # Ink in neighbouring squares of a coarse grid is one patch.
        side = max(round(max_gap * self._factor / 2), 1)
        squares = np.zeros((edges.shape[0] // side + 1, edges.shape[1] // side + 1), bool)
        squares[rows // side, columns // side] = True
        labels, count = ndimage.label(squares, EIGHT_CONNECTED)
        owners = labels[rows // side, columns // side] - 1

        places = np.stack([columns, rows], axis=1)
        starts = np.full((count, 2), max(edges.shape))
        ends = np.zeros((count, 2), int)
        np.minimum.at(starts, owners, places)
        np.maximum.at(ends, owners, places + 1)
        boxes = np.hstack([starts, ends])[np.bincount(owners) >= _MIN_PATCH_PIXELS]
        scaled_back = self._in_page_pixels(boxes).tolist()
        return [(left, top, right, bottom) for left, top, right, bottom in scaled_back]

    def lines_in(self, box: Box) -> Array:
        lines: Array = self.lines[geometry.covered(self.lines, [box])]
        return lines

    def max_letters_in(self, box: Box) -> float:
        """Gives the most letters that the lines and the lone marks in a box can be."""
        strays = self.strays[geometry.centred_in(self.strays, [box]).any(1)]
        return MAX_LETTERS_PER_EXTENT * (extent(self.lines_in(box)) + extent(strays))

    def has_letters_in(self, box: Box) -> bool:
        """Tells whether a line of text, or a lone mark of a letter's size, lies in a box."""
        return bool(len(self.lines_in(box)) or geometry.centred_in(self.strays, [box]).any())

    def _slices(self, box: Box, margin: int = 0) -> tuple[slice, slice]:
        """Gives the rows and columns of a box in the scaled page."""
        left, top, right, bottom = (round(edge * self._factor) for edge in box)
        rows = slice(max(top - margin, 0), max(bottom + margin, 0))
        columns = slice(max(left - margin, 0), max(right + margin, 0))
        return rows, columns

    def letter_height(self, box: Box) -> float:
        """Gives the median height of the marks in a box, on a scale that serves only to compare."""
        scaled_box = np.array(box) * self._factor
        is_inside = (self._marks[:, :2] >= scaled_box[:2]) & (self._marks[:, 2:] <= scaled_box[2:])
        marks = self._marks[is_inside.all(1)]
        if not len(marks):
            return 0
        return float(np.median(geometry.heights_of(marks)))

    def is_surely_text(self, lines: Array) -> Array:
        """Tells for each line whether it is surely text.

        A photograph has patches that look a little like text, but they are short or dim.
        """
        is_prose = len(long_lines(lines, _PROSE_ASPECT)) >= _MIN_PROSE_LINES
        if is_prose:
            return np.ones(len(lines), bool)
        scaled_lines = np.rint(lines * self._factor).astype(int).clip(min=0)
        return np.array([self._is_long_and_high_contrast(line) for line in scaled_lines.tolist()], bool)

    def _is_long_and_high_contrast(self, scaled_line: Sequence[int]) -> bool:
        left, top, right, bottom = scaled_line
        height = bottom - top
        if height <= 0 or right - left < _MIN_SURE_TEXT_ASPECT * height:
            return False
        return bool(np.percentile(self._contrast[top:bottom, left:right], 95) >= _STRONG_CONTRAST)

    @cached_property
    def is_blank(self) -> bool:
        """Tells whether the page is blank, apart from specks, rules and a scanner's borders.

        A soft photograph is not blank, although it has no edges.
        """
        has_high_marks = (geometry.heights_of(self._marks) >= 2 * MIN_LETTER_HEIGHT).any()
        if len(self.lines) or len(self.shapes) or has_high_marks:
            return False
        # This samples every fourth row and column, and leaves out a tenth of the page at each border.
        height, width = self._grey.shape
        rows = slice(height // 10, height - height // 10, 4)
        columns = slice(width // 10, width - width // 10, 4)
        darkest, lightest = np.percentile(self._grey[rows, columns], [2, 98])
        return bool(lightest - darkest < _BLANK_GREY_RANGE and min(height, width) > 4 * MIN_LETTER_HEIGHT)

    def is_bare(self, box: Box) -> bool:
        """Tells whether nothing is to be seen in a box, apart from the known ink."""
        part = self._slices(box)
        edge_pixels = (self._contrast[part] > _FAINT_CONTRAST).sum()
        if not self._grey[part].size or edge_pixels >= MIN_LETTER_HEIGHT:
            return False
        grey = self._grey[part][~self._is_known[part]]
        if not grey.size:
            return True
        darkest, lightest = np.percentile(grey, [1, 99])
        return bool(lightest - darkest < _BARE_GREY_RANGE)

    def likely_turns(self) -> list[int]:
        """Gives the clockwise turns, in degrees, that may make the page upright. The likeliest comes first.

        There is only one if the page is plainly upright.
        """
        transposed_lines = find_lines(self._marks[:, [1, 0, 3, 2]], self._edges.T)
        level_length = _length_of_long_lines(self._lines)
        sideways_length = _length_of_long_lines(transposed_lines)
        if max(level_length, sideways_length) < _MIN_TEXT_LENGTH:
            return [0]
        if sideways_length <= 2 * level_length:
            return _turns_of_level_text(self._lines, self._edges)

        # The transposed page, flipped from top to bottom, is the page after a turn by 270 degrees.
        edges = self._edges.T[::-1]
        lefts, tops, rights, bottoms = transposed_lines.T
        lines = np.stack([lefts, len(edges) - bottoms, rights, len(edges) - tops], axis=1)
        return _turns_of_sideways_text(lines, edges)


def _scale_factor(size: tuple[int, int]) -> float:
    """Gives the factor by which a page is scaled before its ink is looked for."""
    short_side = min(size)
    pixels = math.prod(size)
    wanted = min(max(short_side, _MIN_SHORT_SIDE), _MAX_SHORT_SIDE) / short_side
    max_enlargement = min(max(math.sqrt(_MAX_ENLARGED_PIXELS / pixels), 1), _MAX_ENLARGEMENT)
    if short_side <= _MAX_SNIPPET_SIDE:
        max_enlargement = 1
    return min(wanted, max_enlargement, math.sqrt(_MAX_PIXELS / pixels))


def extent(lines: Array) -> float:
    """Gives the sum of each line's width divided by its height, as a measure of the amount of text."""
    heights = np.maximum(geometry.heights_of(lines), 1)
    return float((geometry.widths_of(lines) / heights).sum())


def long_lines(lines: Array, aspect: float = 6) -> Array:
    """Gives the lines that are at least `aspect` times as wide as they are high."""
    chosen: Array = lines[geometry.widths_of(lines) >= aspect * geometry.heights_of(lines)]
    return chosen


def _length_of_long_lines(lines: Array) -> int:
    return int(geometry.widths_of(long_lines(lines)).sum())


def _turns_of_level_text(lines: Array, edges: Array) -> list[int]:
    """Gives the likely turns of a page whose lines run across."""
    ascent = _ascent_score(lines, edges)
    flush_left = _flush_left_score(lines)
    if _is_upright(ascent, flush_left):
        return [0]
    if _is_upside_down(ascent, flush_left):
        return [180, 0]
    # Some scripts have no ascenders.
    return [0] if flush_left > _CLEAR_FLUSH else [0, 180]


def _turns_of_sideways_text(lines: Array, edges: Array) -> list[int]:
    """Gives the likely turns of a page whose lines run down, from its ink after a turn by 270 degrees."""
    ascent = _ascent_score(lines, edges)
    flush_left = _flush_left_score(lines)
    if _is_upright(ascent, flush_left):
        return [270, 90, 0]
    if _is_upside_down(ascent, flush_left):
        return [90, 270, 0]
    # Some scripts have no ascenders, and some are written downwards.
    return [0, 270, 90] if flush_left > 0 else [0, 90, 270]


def _is_upright(ascent: float, flush_left: float) -> bool:
    return ascent > _CLEAR_ASCENT and flush_left > -_CLEAR_FLUSH


def _is_upside_down(ascent: float, flush_left: float) -> bool:
    return ascent < -_CLEAR_ASCENT and flush_left < _CLEAR_FLUSH


def _ascent_score(lines: Array, edges: Array) -> float:
    """Scores from -1 to 1 how much more ink lies above the small letters than below them.

    Upright Latin script scores high.
    """
    above = 0
    below = 0
    for left, top, right, bottom in long_lines(lines, _MIN_ASCENT_ASPECT).tolist():
        piece_width = _PIECE_ASPECT * (bottom - top)
        for start in range(left, right, piece_width):
            end = min(start + piece_width, right)
            ink_by_row = edges[top:bottom, start:end].sum(1)
            # The small letters fill the densest rows. One more row on each side counts as theirs.
            dense_rows = np.flatnonzero(ink_by_row >= ink_by_row.max() / 2)
            above += int(ink_by_row[: max(dense_rows[0] - 1, 0)].sum())
            below += int(ink_by_row[dense_rows[-1] + 2 :].sum())
    return (above - below) / max(above + below, 1)


def _flush_left_score(lines: Array) -> float:
    """Scores from -1 to 1 whether the lines are aligned more on the left (1) or on the right (-1)."""
    lines = long_lines(lines)[:_MAX_COMPARED_LINES]
    heights = geometry.heights_of(lines)[:, None]
    drops = lines[:, None, 1] - lines[:, 1]  # [line, other line]
    is_just_below = (drops > 0) & (drops < _MAX_LINE_PITCH * heights)

    def count_aligned(xs: Array) -> int:
        is_aligned = np.abs(xs[:, None] - xs) < heights / 2
        return int((is_just_below & is_aligned).any(1).sum())

    aligned_starts = count_aligned(lines[:, 0])
    aligned_ends = count_aligned(lines[:, 2])
    return (aligned_starts - aligned_ends) / max(aligned_starts + aligned_ends, _MIN_ALIGNED_LINES)
