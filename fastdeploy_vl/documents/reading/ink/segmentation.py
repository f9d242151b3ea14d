"""Segments a scaled page: from pixels to edges, from edges to marks, and from marks to lines of text.

An edge is a pixel of high contrast. A mark is a connected component of edges that is about as high as a
letter, and a shape is a much larger one. A gutter is the empty strip between two columns of text.

Boxes are (left, top, right, bottom) rows of an array, and all sizes are in pixels of the scaled page.
"""

import math

import numpy as np
from PIL import Image
from scipy import ndimage

from fastdeploy_vl.core.dtypes import Array

EIGHT_CONNECTED = np.ones((3, 3))

MIN_LETTER_HEIGHT = 6
_MAX_LETTER_HEIGHT = 200
_MIN_MARK_WIDTH = 4
_MIN_MARK_PIXELS = 20
_MIN_SHAPE_DENSITY = 0.02  # A large shape's edges fill more than this share of its box.
_MAX_STROKE_LENGTH = 120  # A longer straight edge is a rule, and no part of a letter.

_ROWS_PER_CELL = 4  # The search for gutters takes this many rows as one.
_MIN_GUTTER_HEIGHT = 12  # This is in letter heights.
_MIN_INK_BESIDE_GUTTER = 0.3  # On each side of a gutter, some column has ink in more than this share of rows.

_MIN_LINE_ASPECT = 1.2  # A line is at least this many times as wide as it is high.
_MIN_STROKES = 2  # This many strokes cross the middle of even the shortest line.
_MIN_STROKES_PER_EXTENT = 0.6  # This many cross it in each length that equals its height.
_MIN_LINE_DENSITY = 0.1  # A line's edges fill more than this share of its box.


def contrast_of(image: Image.Image) -> Array:
    """Gives, for each pixel, the largest difference between two opposite neighbours in any channel."""
    contrast = np.zeros((image.height, image.width), np.uint8)
    for band in image.getbands():
        channel = np.asarray(image.getchannel(band))
        _add_vertical_contrast(channel, contrast)
        _add_vertical_contrast(channel.T, contrast.T)
    return contrast


def _add_vertical_contrast(channel: Array, contrast: Array) -> None:
    """Raises `contrast` to the difference between the pixels above and below, where that is larger."""
    above = channel[:-2]
    below = channel[2:]
    difference = np.maximum(above, below) - np.minimum(above, below)
    np.maximum(contrast[1:-1], difference, out=contrast[1:-1])


def find_marks(edges: Array) -> tuple[Array, Array, Array]:
    """Gives the mask of edges without the rules, the boxes of its marks, and those of its larger shapes."""
    if not edges.any():  # The words of most PDFs explain all their ink.
        return edges, _no_boxes(), _no_boxes()
    for axis in range(2):
        edges = _without_rules(edges, axis)

    labels, _ = ndimage.label(edges, EIGHT_CONNECTED)
    pixels = np.bincount(labels[edges])[1:]
    boxes = _boxes_of(labels)
    widths, heights = (boxes[:, 2:] - boxes[:, :2]).T

    has_letter_height = (heights >= MIN_LETTER_HEIGHT) & (heights <= _MAX_LETTER_HEIGHT)
    is_mark = has_letter_height & (pixels >= _MIN_MARK_PIXELS) & (widths >= _MIN_MARK_WIDTH)
    is_large = np.minimum(widths, heights) > _MAX_LETTER_HEIGHT
    is_shape = is_large & (pixels > _MIN_SHAPE_DENSITY * widths * heights)
    return edges, boxes[is_mark], boxes[is_shape]


def _without_rules(edges: Array, axis: int) -> Array:
    """Removes the long straight edges along one axis, which a morphological opening finds."""
    rule_length = _MAX_STROKE_LENGTH + 1
    eroded = ndimage.minimum_filter1d(edges.view(np.uint8), rule_length, axis)
    if not eroded.any():
        return edges
    remaining: Array = edges & ~ndimage.maximum_filter1d(eroded, rule_length, axis).view(bool)
    return remaining


def _no_boxes() -> Array:
    return np.zeros((0, 4), int)


def _boxes_of(labels: Array) -> Array:
    """Gives the box of each labelled component."""
    slices = ndimage.find_objects(labels)
    boxes = [(columns.start, rows.start, columns.stop, rows.stop) for rows, columns in slices]
    return np.array(boxes, int).reshape(-1, 4)


def find_lines(marks: Array, edges: Array) -> Array:
    """Gives the lines of text: marks that follow each other closely, and whose middle many strokes cross."""
    if not len(marks):
        return _no_boxes()
    lines = []
    for left, top, right, bottom in _join_marks(marks, edges.shape).tolist():
        if _looks_like_text(edges[top:bottom, left:right]):
            lines.append((left, top, right, bottom))
    return np.array(lines, int).reshape(-1, 4)


def _join_marks(marks: Array, shape: tuple[int, ...]) -> Array:
    """Gives a box around each run of marks that stand side by side, with no gutter between them."""
    # Each mark's middle third is smeared sideways, so that it touches its neighbours.
    smeared = np.zeros(shape, bool)
    for left, top, right, bottom in marks.tolist():
        height = bottom - top
        reach = min(height, 3 * (right - left)) // 2
        inset = height // 3
        smeared[top + inset : bottom - inset, max(left - reach, 0) : right + reach] = True
    labels, count = ndimage.label(smeared & ~_gutters(marks, shape))

    middle_rows = (marks[:, 1] + marks[:, 3]) // 2
    run_of_mark = labels[middle_rows, marks[:, 0]] - 1
    # Each run's box reaches from the least top left corner of its marks to the greatest bottom right one.
    starts = np.full((count, 2), np.iinfo(int).max)
    ends = np.zeros((count, 2), int)
    np.minimum.at(starts, run_of_mark, marks[:, :2])
    np.maximum.at(ends, run_of_mark, marks[:, 2:])
    has_marks = ends[:, 0] > 0
    boxes: Array = np.hstack([starts, ends])[has_marks]
    return boxes


def _looks_like_text(edges: Array) -> bool:
    """Tells whether the edges in one box are wide and dense enough, and have enough strokes."""
    height, width = edges.shape
    if width < _MIN_LINE_ASPECT * height:
        return False
    middle = edges[height // 3 : height - height // 3]
    # A row changes twice where it crosses a stroke.
    strokes = np.count_nonzero(np.diff(middle, axis=1)) / 2 / len(middle)
    min_strokes = max(_MIN_STROKES, _MIN_STROKES_PER_EXTENT * width / height)
    return bool(strokes >= min_strokes and edges.mean() > _MIN_LINE_DENSITY)


def _gutters(marks: Array, shape: tuple[int, ...]) -> Array:
    """Gives a mask of the empty strips, several lines high, that have text close by on both sides.

    Such a strip may be as narrow as a space.
    """
    height, width = shape
    inked = np.zeros((math.ceil(height / _ROWS_PER_CELL), width), np.float32)
    for left, top, right, bottom in marks.tolist():
        inked[top // _ROWS_PER_CELL : math.ceil(bottom / _ROWS_PER_CELL), left:right] = 1

    letter_height = int(np.median(marks[:, 3] - marks[:, 1]))
    strip_height = _odd(_MIN_GUTTER_HEIGHT * letter_height // _ROWS_PER_CELL)
    strip_width = _odd(letter_height // 2)
    ink_share = ndimage.uniform_filter1d(inked, strip_height, 0)

    # Less than half a cell of ink is none.
    is_middle = ndimage.maximum_filter1d(ink_share, strip_width, 1) < 0.5 / strip_height
    reach = 2 * letter_height + 1
    for origin in (-letter_height, letter_height):  # These shift the window to each side in turn.
        is_middle &= ndimage.maximum_filter1d(ink_share, reach, 1, origin=origin) > _MIN_INK_BESIDE_GUTTER
    strips: Array = ndimage.maximum_filter1d(is_middle, strip_height, 0)
    return strips.repeat(_ROWS_PER_CELL, 0)[:height]


def _odd(size: int) -> int:
    """Rounds a filter's size up to an odd number, so that it has a middle."""
    return size | 1
