"""Cuts a very tall page between its lines, since a model would shrink it until nothing can be read."""

from itertools import pairwise

import numpy as np
from PIL import Image

from fastdeploy_vl.core.elements import Box

_MAX_ASPECT = 2.5  # A page is cut if its height is more than this many of its widths.
_PIECE_ASPECT = 1.4  # A piece has at most the shape of a sheet of paper.
_MIN_PIECE_HEIGHT = 1400  # A narrow page's pieces may still be this many pixels high.
_MAX_LAST_PIECE = 1.3  # The last piece may be this much higher than the others, so that no sliver is left.

# These weights cover 31 rows and favour the middle one, so that a cut lies in the middle of a gap.
_ROW_WEIGHTS = np.bartlett(33)[1:-1] ** 4


def pieces_of(image: Image.Image) -> list[Box]:
    """Lists the pieces from top to bottom. An ordinary page is one piece."""
    width, height = image.size
    if height <= _MAX_ASPECT * width:
        return [(0, 0, width, height)]

    piece_height = max(round(_PIECE_ASPECT * width), _MIN_PIECE_HEIGHT)
    cuts = [0]
    while height - cuts[-1] > _MAX_LAST_PIECE * piece_height:
        last_third = cuts[-1] + piece_height * 2 // 3
        cuts.append(_calmest_row(image, last_third, cuts[-1] + piece_height))
    cuts.append(height)
    return [(0, top, width, bottom) for top, bottom in pairwise(cuts)]


def _calmest_row(image: Image.Image, top: int, bottom: int) -> int:
    """Finds the row around which the brightness changes least from left to right."""
    strip = image.crop((0, top, image.width, bottom)).convert("L")
    rows = np.asarray(strip).astype(np.int16)
    change_by_row = np.abs(np.diff(rows, axis=1)).sum(1)
    smoothed = np.convolve(change_by_row, _ROW_WEIGHTS, "valid")
    return top + len(_ROW_WEIGHTS) // 2 + int(smoothed.argmin())
