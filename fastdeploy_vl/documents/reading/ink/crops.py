"""Describes a page, or the part of it that is to be read again, by the size of its print."""

import numpy as np

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.elements import Box, expand, intersection
from fastdeploy_vl.documents.reading.ink import geometry
from fastdeploy_vl.documents.reading.ink.finding import extent, long_lines
from fastdeploy_vl.models.recipe import Crop

_MARGIN = 0.2  # A crop has this many line heights of paper around its ink.
_MAX_ENLARGEMENT = 1.5  # The usual line of a crop counts as at most this much higher than its smallest.
_SMALL_PRINT_PERCENTILE = 15  # Still lower lines are mostly those without ascenders or descenders.

# These many tokens suffice for any script and any family's markup, and end a runaway soon.
_BASE_TOKENS = 100
_TOKENS_PER_LINE = 30
_TOKENS_PER_EXTENT = 5


def with_margin(box: Box, line_height: float, page_box: Box) -> Box:
    return intersection(expand(box, _MARGIN * line_height), page_box)


def crop_of(box: Box, lines: Array) -> Crop:
    """Gives the crop for a box that holds these lines."""
    heights = geometry.heights_of(long_lines(lines))
    smallest = max(heights.min(initial=box[3] - box[1]), 1)
    line_height = min(geometry.line_height(lines), _MAX_ENLARGEMENT * smallest)
    max_tokens = _BASE_TOKENS + _TOKENS_PER_LINE * len(lines) + _TOKENS_PER_EXTENT * extent(lines)
    return Crop(box, line_height, max_tokens=round(max_tokens))


def small_print_of(lines: Array) -> float:
    """Gives the height of a page's small lines, or 0 if it has no long line to judge by."""
    heights = geometry.heights_of(long_lines(lines))
    if not len(heights):
        return 0
    return float(np.percentile(heights, _SMALL_PRINT_PERCENTILE))
