"""Lays a crop of a page on a canvas that DeepSeek-OCR takes as it is.

The model's processor stretches an image to the nearest grid of tiles. That does little to a page, but would
make the letters of a single line several times too tall.
"""

import math
from typing import NamedTuple

from PIL import Image

from fastdeploy_vl.core.elements import Box, Size, size_of
from fastdeploy_vl.models.recipe import Crop, PageView, paper_colour, scaled

# This is version 1's tile, in pixels. Version 2's is larger, and it finds the same grid for the same shape.
_TILE = 640
_MAX_TILES = 6
_MARGIN = 24  # This many pixels of paper lie around the crop.
# These are heights of a line, in pixels. A page of 10-point type has about the best one on its six tiles.
_MIN_LINE = 16
_BEST_LINE = 22

_GRIDS = sorted(
    ((columns, rows) for columns in range(1, _MAX_TILES + 1) for rows in range(1, _MAX_TILES // columns + 1)),
    key=math.prod,
)


class Canvas(NamedTuple):
    image: Image.Image
    frame: Box  # This is the part of the page that it would show, were it all page.


def canvas_for(page: PageView, crop: Crop) -> Canvas:
    """Centres the crop on the fewest tiles that keep its lines legible."""
    size = size_of(crop.box)
    legible = [grid for grid in _GRIDS if _fitting_scale(size, grid) * crop.line_height >= _MIN_LINE]
    grid = legible[0] if legible else max(_GRIDS, key=lambda grid: _fitting_scale(size, grid))
    scale = min(_BEST_LINE / crop.line_height, _fitting_scale(size, grid))

    part = page.cut(crop.box, scaled(size, scale))
    image = Image.new("RGB", (grid[0] * _TILE, grid[1] * _TILE), paper_colour(part))
    left = (image.width - part.width) // 2
    top = (image.height - part.height) // 2
    image.paste(part, (left, top))

    x = crop.box[0] - left / scale
    y = crop.box[1] - top / scale
    return Canvas(
        image, (round(x), round(y), round(x + image.width / scale), round(y + image.height / scale))
    )


def _fitting_scale(size: Size, grid: tuple[int, int]) -> float:
    """Gives the largest scale at which a crop fits on this many columns and rows of tiles."""
    return min((tiles * _TILE - 2 * _MARGIN) / side for side, tiles in zip(size, grid, strict=True))
