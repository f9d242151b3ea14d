"""The geometry of polygons. Each is an array of x and y, with a row for each corner, in clockwise order."""

import numpy as np
from PIL import Image, ImageDraw

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.elements import Box

# An overlap is measured on a grid with this many cells on each side, which is exact to about 1%.
_OVERLAP_GRID = 256


def corners_of(box: Box) -> Array:
    left, top, right, bottom = box
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)], float)


def polygon_area(polygon: Array) -> float:
    following = np.roll(polygon, -1, axis=0)
    return abs(float(_cross(polygon, following).sum())) / 2


def perimeter(polygon: Array) -> float:
    sides = np.roll(polygon, -1, axis=0) - polygon
    return float(np.linalg.norm(sides, axis=1).sum())


def shared_area(one: Array, other: Array) -> float:
    """Gives the area that both polygons cover."""
    origin = np.maximum(one.min(axis=0), other.min(axis=0))
    extent = np.minimum(one.max(axis=0), other.max(axis=0)) - origin
    if extent.min() <= 0:
        return 0.0

    def filled(polygon: Array) -> Array:
        grid = Image.new("1", (_OVERLAP_GRID, _OVERLAP_GRID))
        corners = (polygon - origin) / extent * _OVERLAP_GRID
        ImageDraw.Draw(grid).polygon(corners.ravel().tolist(), fill=1)
        return np.asarray(grid)

    return float((filled(one) & filled(other)).mean() * extent.prod())


def convex_hull(points: Array) -> Array:
    from scipy.spatial import ConvexHull  # It is slow to import, and every model loads this module.

    hull: Array = points[ConvexHull(points).vertices]
    return hull


def min_area_rectangle(polygon: Array) -> Array:
    """Gives the smallest rectangle around a polygon at any angle, beginning at its top left corner."""
    hull = convex_hull(polygon)
    # That rectangle lies along one of the hull's sides.
    rectangles = [_rectangle_along(side, hull) for side in np.roll(hull, -1, axis=0) - hull]
    smallest = min(rectangles, key=polygon_area)
    return np.roll(smallest, -int(smallest.sum(axis=1).argmin()), axis=0)


def _rectangle_along(direction: Array, points: Array) -> Array:
    cosine, sine = direction / np.linalg.norm(direction)
    axes = np.array([(cosine, sine), (-sine, cosine)])
    turned = points @ axes.T
    left, top = turned.min(axis=0)
    right, bottom = turned.max(axis=0)
    rectangle: Array = corners_of((left, top, right, bottom)) @ axes
    return rectangle


def simplified(polygon: Array, tolerance: float) -> Array:
    """Leaves out the corners within `tolerance` of the rest, by Douglas and Peucker's algorithm."""
    # The ring is split at two corners that lie far apart, since those are sure to stay.
    ring = np.roll(polygon, -_farthest_from_first(polygon), axis=0)
    opposite = _farthest_from_first(ring)
    path = np.vstack([ring, ring[:1]])

    kept = [0, opposite]
    stretches = [(0, opposite), (opposite, len(ring))]
    while stretches:
        start, end = stretches.pop()
        chord = path[end] - path[start]
        distances = np.abs(_cross(chord, path[start:end] - path[start])) / np.linalg.norm(chord)
        if distances.max() > tolerance:
            farthest = start + int(distances.argmax())
            kept.append(farthest)
            stretches += [(start, farthest), (farthest, end)]
    return ring[sorted(kept)]


def _farthest_from_first(points: Array) -> int:
    return int(np.linalg.norm(points - points[0], axis=1).argmax())


def without_notches(polygon: Array, max_width: float) -> Array:
    """Bridges each dent that is at most `max_width` wide."""
    incoming = polygon - np.roll(polygon, 1, axis=0)
    outgoing = np.roll(polygon, -1, axis=0) - polygon
    convex: list[int] = np.flatnonzero(_cross(incoming, outgoing) > 0).tolist()

    kept: list[int] = []
    for start, end in zip(convex, convex[1:] + convex[:1], strict=True):
        kept.append(start)
        if np.linalg.norm(polygon[end] - polygon[start]) > max_width:
            steps = (end - start) % len(polygon)
            kept += range(start + 1, start + steps)
    return polygon.take(kept, axis=0, mode="wrap")


def _cross(one: Array, other: Array) -> Array:
    product: Array = one[..., 0] * other[..., 1] - one[..., 1] * other[..., 0]
    return product
