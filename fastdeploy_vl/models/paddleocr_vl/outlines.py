"""Turns PP-DocLayoutV3's masks into the polygons along which regions are cut out.

On a skewed or warped page, a region's box also holds parts of its neighbours. As in the authors' pipeline,
a region gets the simplest shape that fits its mask: its box, a tilted rectangle, or else the mask's outline.

A mask is a coarse grid over the whole page, whose cells tell where the region lies.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.elements import Box, Polygon, Size, area, size_of
from fastdeploy_vl.models.paddleocr_vl import polygons

# These are the authors' thresholds.
_TOLERANCE = 0.004  # An outline may stray from its mask by this share of its perimeter.
_MAX_NOTCH_WIDTH = 0.3  # A dent within this share of the widest region's width is noise.
_MIN_IOU_OF_UPRIGHT = 0.95  # A tilted rectangle that is so like the box is no better than it.
_MIN_FILL_OF_RECTANGLE = 0.8  # An outline that fills this share of a rectangle has that shape.
_MIN_CROWDING = 0.01  # A neighbour crowds a box if they share this much of the smaller one's area.

# These are ours. Text outside a polygon is never read, so a doubtful mask must not cut any off.
_MIN_PIECE_CELLS = 4  # A smaller piece of a mask is a speck, and no word.
_MIN_SPAN = 0.6  # A mask that spans less of its box's width or height has missed a part of the region.


def polygons_of(boxes: Sequence[Box], masks: Sequence[Array], page_size: Size) -> list[Polygon | None]:
    """Gives each region's polygon, or None where its box will do. Each mask covers the whole page."""
    max_notch = _MAX_NOTCH_WIDTH * max((size_of(box)[0] for box in boxes), default=0)
    outlines = [_outline_of(mask, box, page_size, max_notch) for box, mask in zip(boxes, masks, strict=True)]
    shapes: list[Array | None] = []
    for index, (box, outline) in enumerate(zip(boxes, outlines, strict=True)):
        if outline is None:
            shapes.append(None)
            continue
        # In reading order, the regions before and after one are those that touch it.
        before = outlines[max(index - 1, 0) : index]
        after = outlines[index + 1 : index + 2]
        neighbours = [each for each in before + after if each is not None]
        previous = _shape_or_box(shapes[-1], boxes[index - 1]) if index else None
        shapes.append(_simplest_shape(box, outline, previous, neighbours))
    return [None if shape is None else _in_whole_pixels(shape) for shape in shapes]


def cut_out(page: Image.Image, box: Box, polygon: Polygon | None) -> Image.Image:
    """Gives a region's box, in which all that lies outside its polygon is white."""
    crop = page.crop(box)
    if polygon is None:
        return crop
    left, top, _, _ = box
    inside = Image.new("1", crop.size)
    corners = [(x - left, y - top) for x, y in polygon]
    pen = ImageDraw.Draw(inside)
    pen.polygon(corners, fill=1)
    pen.line([*corners, corners[0]], fill=1)  # Pillow's filling leaves out some pixels of the border.
    return Image.composite(crop, Image.new("RGB", crop.size, "white"), inside)


def _shape_or_box(shape: Array | None, box: Box) -> Array:
    return polygons.corners_of(box) if shape is None else shape


def _in_whole_pixels(shape: Array) -> Polygon:
    return tuple((round(x), round(y)) for x, y in shape.tolist())


def _simplest_shape(
    box: Box, outline: Array, previous: Array | None, neighbours: Sequence[Array]
) -> Array | None:
    """Returns the tilted rectangle or the outline along which to cut, or None if the box will do.

    `previous` is the shape chosen for the region before. `neighbours` are the outlines before and after.
    """
    upright = polygons.corners_of(box)
    tilted = polygons.min_area_rectangle(outline)
    tilted_area = polygons.polygon_area(tilted)
    is_rectangle = polygons.polygon_area(outline) >= _MIN_FILL_OF_RECTANGLE * tilted_area

    shared = polygons.shared_area(upright, tilted)
    is_upright = shared >= _MIN_IOU_OF_UPRIGHT * (area(box) + tilted_area - shared)
    if is_upright:
        # The authors always take the box here. But an evenly arched paragraph is upright too.
        is_arched = not is_rectangle and any(_crowds(each, box) for each in neighbours)
        return outline if is_arched else None

    is_crowded = previous is not None and _crowds(previous, box)
    return tilted if is_rectangle and not is_crowded else outline


def _crowds(neighbour: Array, box: Box) -> bool:
    smaller_area = min(polygons.polygon_area(neighbour), area(box))
    return polygons.shared_area(neighbour, polygons.corners_of(box)) >= _MIN_CROWDING * smaller_area


def _outline_of(mask: Array, box: Box, page_size: Size, max_notch: float) -> Array | None:
    """Gives the outline of the mask within a box in the page's pixels, or None if it is of no use."""
    cells = _cells_in(mask, box, page_size)
    border = _border_of(cells) if cells.any() else None
    if border is None:
        return None
    cell_counts = np.array(cells.shape[::-1])
    if (np.ptp(border, axis=0) < _MIN_SPAN * cell_counts).any():
        return None

    # The cells are stretched to fill the box, whose edges are more exact than the mask's.
    outline = border / cell_counts * size_of(box) + box[:2]
    outline = polygons.simplified(outline, _TOLERANCE * polygons.perimeter(outline))
    if len(outline) < 4:  # The region is so thin that it was simplified to a line or a triangle.
        return None
    return polygons.without_notches(outline, max_notch)


def _cells_in(mask: Array, box: Box, page_size: Size) -> Array:
    """Returns the part of a mask that lies under a box."""
    cells_per_pixel = np.array(mask.shape[::-1]) / page_size
    edges = np.rint(np.reshape(box, (2, 2)) * cells_per_pixel).astype(int)
    left, top, right, bottom = edges.clip(min=0).ravel()
    return mask[top:bottom, left:right]


def _border_of(cells: Array) -> Array | None:
    """Returns the contour of a mask's set cells as (x, y) corners, or None if it has only specks.

    The authors keep only the largest connected piece. We take the convex hull if there are several.
    """
    from scipy import ndimage  # It is slow to import, and every model loads this module.

    pieces, _ = ndimage.label(cells)
    sizes = np.bincount(pieces.ravel())[1:]
    numbers = 1 + np.flatnonzero(sizes >= _MIN_PIECE_CELLS)
    if len(numbers) == 0:
        return None
    filled = ndimage.binary_fill_holes(np.isin(pieces, numbers))
    edges = _outer_edges(filled)
    if len(numbers) > 1:
        return polygons.convex_hull(np.array([start for start, _ in edges], float))

    # One piece without holes has one edge that leaves each corner.
    following = dict(edges)
    corners = [min(following)]
    while following[corners[-1]] != corners[0]:
        corners.append(following[corners[-1]])
    return np.array(corners, float)


def _outer_edges(cells: Array) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """Lists the start and end of each cell's side that borders on no other cell. They run clockwise."""
    padded = np.pad(cells, 1)
    # Each side has the cells beyond it, and its start and end within a cell.
    sides = (
        (padded[:-2, 1:-1], (0, 0), (1, 0)),
        (padded[1:-1, 2:], (1, 0), (1, 1)),
        (padded[2:, 1:-1], (1, 1), (0, 1)),
        (padded[1:-1, :-2], (0, 1), (0, 0)),
    )
    edges = []
    for beyond, (start_x, start_y), (end_x, end_y) in sides:
        for y, x in np.argwhere(cells & ~beyond).tolist():
            edges.append(((x + start_x, y + start_y), (x + end_x, y + end_y)))
    return edges
