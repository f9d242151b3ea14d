"""Finds a page's lines of text, and its larger shapes, from its pixels alone.

Ink is wherever the colour changes sharply, so light text on a dark ground counts too, and shading does not.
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
from fastdeploy_vl.models.recipe import scaled

MAX_LETTERS_PER_EXTENT = 3.2  # No script fits more letters into a length of line that equals its height.

_KNOWN_INK_MARGIN = 3  # The edges of known ink reach this many pixels beyond its box.
_SHORT_SIDES = 1000, 1600  # the page is scaled into this range, and the sizes below are in those pixels
_MAX_PIXELS = 30_000_000
_MAX_ENLARGED_PIXELS = 6_000_000  # A narrow page is enlarged no further, as each pixel takes several bytes.
_BOLD, _SHARP, _FAINT = 130, 48, 20  # changes over two pixels, of 255
_FLAT = 14  # a range of greys
_RULE = 120  # the length from which a straight edge is no letter's
_MIN_HEIGHT, _MAX_HEIGHT = 6, 200  # of a letter
_COARSE = 4  # rows that are taken as one in looking for gutters
_MIN_PATCH_PIXELS = 20  # Fewer pixels of edges are a speck.
_CONNECTED = np.ones((3, 3))


class Ink:
    """Boxes are rows of an array, in the page's pixels."""

    def __init__(self, image: Image.Image, known: Sequence[Box] = (), min_stray_height: float = 0) -> None:
        """Ink in the `known` boxes, such as a PDF's words and rules, is left out."""
        self._min_stray_height = min_stray_height
        short = min(image.size)
        factor = min(
            float(np.clip(short, *_SHORT_SIDES)) / short, 3, math.sqrt(_MAX_PIXELS / math.prod(image.size))
        )
        max_enlargement = max(math.sqrt(_MAX_ENLARGED_PIXELS / math.prod(image.size)), 1)
        factor = min(factor, max_enlargement)
        self._factor = factor = factor if min(image.size) > 200 else min(factor, 1)
        working = image if factor == 1 else image.resize(scaled(image.size, factor), Image.Resampling.BICUBIC)
        self._grey, self._change = np.asarray(working.convert("L")), _change(working)
        del working
        self._is_known = np.zeros(self._change.shape, bool)
        for box in known:
            self._is_known[self._slices(box, _KNOWN_INK_MARGIN)] = True
        self._change[self._is_known] = 0
        self._edges, self._marks, large = _marks(self._change > _SHARP)
        self._lines = _lines(self._marks, self._edges)
        if not len(self._lines) and not known:
            self._edges, self._marks, _ = _marks(self._change > _FAINT)
            self._lines = _lines(self._marks, self._edges)
        self.lines, self.shapes = (np.rint(boxes / factor).astype(int) for boxes in (self._lines, large))

    @cached_property
    def strays(self) -> Array:
        """Marks of a letter's size that are in no line."""
        lined = np.zeros(self._grey.shape, bool)
        for left, top, right, bottom in self._lines.tolist():
            lined[top:bottom, left:right] = True
        xs, ys = (self._marks[:, :2] + self._marks[:, 2:]).T // 2
        strays: Array = np.rint(self._marks[~lined[ys, xs]] / self._factor).astype(int)
        high_enough: Array = strays[strays[:, 3] - strays[:, 1] >= self._min_stray_height]
        return high_enough

    def patches(self, explained: Sequence[Box], max_gap: float) -> list[Box]:
        """Gives a box for each patch of ink outside the `explained` boxes. A patch has no wider gap in it."""
        edges = self._change > _FAINT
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
        labels, count = ndimage.label(squares, _CONNECTED)
        owners = labels[rows // side, columns // side] - 1

        places = np.stack([columns, rows], axis=1)
        starts = np.full((count, 2), max(edges.shape))
        ends = np.zeros((count, 2), int)
        np.minimum.at(starts, owners, places)
        np.maximum.at(ends, owners, places + 1)
        boxes = np.hstack([starts, ends])[np.bincount(owners) >= _MIN_PATCH_PIXELS]
        scaled_back = np.rint(boxes / self._factor).astype(int).tolist()
        return [(left, top, right, bottom) for left, top, right, bottom in scaled_back]

    def lines_in(self, box: Box) -> Array:
        lines: Array = self.lines[geometry.covered(self.lines, [box])]
        return lines

    def room_in(self, box: Box) -> float:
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
        """The median, on a scale that serves only to compare."""
        edges = np.array(box) * self._factor
        marks = self._marks[((self._marks[:, :2] >= edges[:2]) & (self._marks[:, 2:] <= edges[2:])).all(1)]
        return float(np.median(marks[:, 3] - marks[:, 1])) if len(marks) else 0

    def plainly_text(self, lines: Array) -> Array:
        """For each line. A photograph has patches that look a little like text, but they are short or dim."""
        prose, plain = len(long_lines(lines, 10)) >= 3, []
        for left, top, right, bottom in np.rint(lines * self._factor).astype(int).clip(min=0).tolist():
            patch = self._change[top:bottom, left:right]
            plain.append(
                prose or (right - left >= 4 * (bottom - top) > 0 and np.percentile(patch, 95) >= _BOLD)
            )
        return np.array(plain, bool)

    @cached_property
    def is_blank(self) -> bool:
        """Specks, rules and a scanner's borders leave a page blank. A soft photograph is not."""
        if (
            len(self.lines)
            or len(self.shapes)
            or (self._marks[:, 3] - self._marks[:, 1] >= 2 * _MIN_HEIGHT).any()
        ):
            return False
        height, width = self._grey.shape
        darkest, lightest = np.percentile(
            self._grey[height // 10 : height - height // 10 : 4, width // 10 : width - width // 10 : 4],
            [2, 98],
        )
        return bool(lightest - darkest < 60 and min(height, width) > 4 * _MIN_HEIGHT)

    def is_bare(self, box: Box) -> bool:
        """Tells whether nothing is to be seen in a box, apart from the known ink."""
        part = self._slices(box)
        if not self._grey[part].size or (self._change[part] > _FAINT).sum() >= _MIN_HEIGHT:
            return False
        grey = self._grey[part][~self._is_known[part]]
        return bool(not grey.size or np.ptp(np.percentile(grey, [1, 99])) < _FLAT)

    def likely_turns(self) -> list[int]:
        """The turns, clockwise, that may make the page upright, likeliest first. Just one if it is plain."""
        across = _lines(self._marks[:, [1, 0, 3, 2]], self._edges.T)
        level, sideways = _length_of_long(self._lines), _length_of_long(across)
        if max(level, sideways) < 300:
            return [0]
        turned = sideways > 2 * level
        lines, edges = (
            (across[:, [0, 3, 2, 1]] * [1, -1, 1, -1], self._edges.T[::-1])
            if turned
            else (self._lines, self._edges)
        )
        lines = lines + (
            [0, len(edges), 0, len(edges)] if turned else 0
        )  # now as after a turn by 270 degrees
        rise, flush, first = _rise(lines, edges), _flush_left(lines), 270 * turned
        if rise > 0.1 and flush > -0.2:
            return [first] if not turned else [first, 90, 0]
        if rise < -0.1 and flush < 0.2:
            return [(first + 180) % 360, first, 0][: 2 + turned]
        # Some scripts have no ascenders, and some are written downwards.
        return [0, *([270, 90] if flush > 0 else [90, 270])] if turned else [0] if flush > 0.2 else [0, 180]


def _change(image: Image.Image) -> Array:
    """The largest difference between a pixel's opposite neighbours, in any channel."""
    change = np.zeros((image.height, image.width), np.uint8)
    for band in image.getbands():
        channel = np.asarray(image.getchannel(band))
        for values, target in ((channel, change), (channel.T, change.T)):
            before, after = values[:-2], values[2:]
            np.maximum(target[1:-1], np.maximum(before, after) - np.minimum(before, after), out=target[1:-1])
    return change


def _marks(edges: Array) -> tuple[Array, Array, Array]:
    """The edges without rules; their connected parts of a letter's height; and those that are larger."""
    if not edges.any():  # The words of most PDFs explain all their ink.
        return edges, _no_boxes(), _no_boxes()
    for axis in range(2):
        cores = ndimage.minimum_filter1d(edges.view(np.uint8), _RULE + 1, axis)
        if cores.any():
            edges = edges & ~ndimage.maximum_filter1d(cores, _RULE + 1, axis).view(bool)
    labels, _ = ndimage.label(edges, _CONNECTED)
    sizes, boxes = np.bincount(labels[edges])[1:], _boxes(labels)
    widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
    large = (np.minimum(widths, heights) > _MAX_HEIGHT) & (sizes > 0.02 * widths * heights)
    return (
        edges,
        boxes[(heights >= _MIN_HEIGHT) & (heights <= _MAX_HEIGHT) & (sizes >= 20) & (widths > 3)],
        boxes[large],
    )


def _no_boxes() -> Array:
    return np.zeros((0, 4), int)


def _boxes(labels: Array) -> Array:
    return np.array(
        [(x.start, y.start, x.stop, y.stop) for y, x in ndimage.find_objects(labels)], int
    ).reshape(-1, 4)


def _gutters(marks: Array, shape: tuple[int, ...]) -> Array:
    """Empty strips, several lines high, with text close on both sides. They may be as narrow as a space."""
    inked = np.zeros((-(-shape[0] // _COARSE), shape[1]), np.float32)
    for left, top, right, bottom in marks.tolist():
        inked[top // _COARSE : -(-bottom // _COARSE), left:right] = 1
    letter = int(np.median(marks[:, 3] - marks[:, 1])) if len(marks) else _MIN_HEIGHT
    tall = 12 * letter // _COARSE | 1
    share = ndimage.uniform_filter1d(inked, tall, 0)
    empty = ndimage.maximum_filter1d(share, letter // 2 | 1, 1) < 0.5 / tall
    beside = [
        ndimage.maximum_filter1d(share, 2 * letter + 1, 1, origin=side) > 0.3 for side in (-letter, letter)
    ]
    strips: Array = ndimage.maximum_filter1d(empty & beside[0] & beside[1], tall, 0)
    return strips.repeat(_COARSE, 0)[: shape[0]]


def _lines(marks: Array, edges: Array) -> Array:
    """Marks that follow each other closely, and whose middles are crossed by many strokes."""
    if not len(marks):
        return _no_boxes()
    joined = np.zeros(edges.shape, bool)
    for left, top, right, bottom in marks.tolist():
        reach, inset = min(bottom - top, 3 * (right - left)) // 2, (bottom - top) // 3
        joined[top + inset : bottom - inset, max(left - reach, 0) : right + reach] = True
    labels, count = ndimage.label(joined & ~_gutters(marks, edges.shape))
    own = labels[(marks[:, 1] + marks[:, 3]) // 2, marks[:, 0]] - 1
    starts, ends = np.full((count, 2), np.iinfo(int).max), np.zeros((count, 2), int)
    np.minimum.at(starts, own, marks[:, :2])
    np.maximum.at(ends, own, marks[:, 2:])
    lines = []
    for left, top, right, bottom in np.hstack([starts, ends])[ends[:, 0] > 0].tolist():
        inside, width, height = edges[top:bottom, left:right], right - left, bottom - top
        strokes = (
            np.count_nonzero(np.diff(inside[height // 3 : height - height // 3], axis=1))
            / 2
            / (height - height // 3 * 2)
        )
        if width >= 1.2 * height and strokes >= max(2, 0.6 * width / height) and inside.mean() > 0.1:
            lines.append((left, top, right, bottom))
    return np.array(lines, int).reshape(-1, 4)


def extent(lines: Array) -> float:
    """The lines' length in their own heights. Any script has a letter or more for each."""
    return float(((lines[:, 2] - lines[:, 0]) / np.maximum(lines[:, 3] - lines[:, 1], 1)).sum())


def long_lines(lines: Array, aspect: float = 6) -> Array:
    chosen: Array = lines[lines[:, 2] - lines[:, 0] >= aspect * (lines[:, 3] - lines[:, 1])]
    return chosen


def _length_of_long(lines: Array) -> int:
    return int(np.diff(long_lines(lines)[:, ::2]).sum())


def _rise(lines: Array, edges: Array) -> float:
    """From -1 to 1: how much more ink lies above the small letters than below. In Latin script, much."""
    above = below = 0
    for left, top, right, bottom in long_lines(lines, 3).tolist():
        for start in range(left, right, 8 * (bottom - top)):  # in short pieces, as lines may slope
            rows = edges[top:bottom, start : min(start + 8 * (bottom - top), right)].sum(1)
            core = np.flatnonzero(rows >= rows.max() / 2)
            above, below = (
                above + int(rows[: max(core[0] - 1, 0)].sum()),
                below + int(rows[core[-1] + 2 :].sum()),
            )
    return (above - below) / max(above + below, 1)


def _flush_left(lines: Array) -> float:
    """From -1 to 1: how much more often a line begins where the one above does, than it ends so."""
    lines = long_lines(lines)[:2000]
    tolerance = (lines[:, 3] - lines[:, 1])[:, None] / 2
    rise = lines[:, None, 1] - lines[:, 1]
    near = (rise > 0) & (rise < 6 * tolerance)
    starts, ends = (
        (near & (np.abs(lines[:, None, i] - lines[:, i]) < tolerance)).any(1).sum() for i in (0, 2)
    )
    return float((starts - ends) / max(starts + ends, 4))
