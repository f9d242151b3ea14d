"""Reads the straight lines, rectangles and images that a PDF page draws, whether they show or not."""

import ctypes
import math
from dataclasses import dataclass, field
from itertools import pairwise

from pypdfium2 import raw  # type: ignore[import-untyped]

from fastdeploy_vl.core.elements import Box, area, expand, intersection, size_of
from fastdeploy_vl.documents.sources.pdf_print.objects import (
    Colour,
    PageObject,
    Point,
    box_around,
    colour_of,
    end_of,
)

# A page's paths are read up to this many segments, which takes about a second. Only a map or a plot has more.
_MAX_SEGMENTS = 100_000
# A path with more segments than this is a drawing. The grid of a large table has fewer.
_MAX_SEGMENTS_PER_PATH = 10_000
# A rule is at most this many points thick. Anything thicker is a shade.
_MAX_RULE_POINTS = 3.2
# The ends of a level or upright line differ by at most this many pixels across it.
_MAX_SLOPE_PIXELS = 1
# An outline is a rectangle if it fills this share of its bounds. That allows round corners, but no circle.
_MIN_RECTANGLE_FILL = 0.94


@dataclass(frozen=True)
class Fill:
    """A filled rectangle."""

    box: Box
    colour: Colour


@dataclass
class Shapes:
    """The shapes that a page draws apart from text, in drawing order."""

    strokes: list[Box] = field(default_factory=list)  # These are level and upright pieces of lines.
    fills: list[Fill] = field(default_factory=list)
    frames: list[Box] = field(default_factory=list)  # These are the outlines of rectangles.
    images: list[Box] = field(default_factory=list)


@dataclass
class _Subpath:
    points: list[Point]  # The control points of its curves are among them.
    straight: list[tuple[Point, Point]] = field(default_factory=list)

    def is_rectangle(self) -> bool:
        xs, ys = zip(*self.points, strict=True)
        bounds_area = (max(xs) - min(xs)) * (max(ys) - min(ys))
        sides = pairwise([*self.points, self.points[0]])
        own_area = abs(sum(x1 * y2 - x2 * y1 for (x1, y1), (x2, y2) in sides)) / 2
        return bool(own_area >= _MIN_RECTANGLE_FILL * bounds_area > 0)


def read_shapes(objects: list[PageObject], page_box: Box, pixels_per_point: float) -> Shapes:
    """Gives the shapes of a page's paths and images."""
    reader = _ShapeReader(page_box, _MAX_RULE_POINTS * pixels_per_point)
    segments_left = _MAX_SEGMENTS
    for page_object in objects:
        if page_object.kind == raw.FPDF_PAGEOBJ_IMAGE:
            reader.add_image(page_object)
        elif page_object.kind == raw.FPDF_PAGEOBJ_PATH and segments_left > 0:
            count = raw.FPDFPath_CountSegments(page_object.handle)
            if count <= _MAX_SEGMENTS_PER_PATH:
                segments_left -= count
                reader.add_path(page_object, count)
    return reader.shapes


class _ShapeReader:
    def __init__(self, page_box: Box, max_rule_pixels: float) -> None:
        self.shapes = Shapes()
        self._page_box = page_box
        self._max_thickness = max_rule_pixels + 1  # Boxes are rounded outwards.

    def add_image(self, image: PageObject) -> None:
        left, top, right, bottom = image.matrix().on_rect(0, 0, 1, 1)
        box = intersection(image.clipped(box_around([(left, top), (right, bottom)])), self._page_box)
        if not area(box):
            return
        # Some writers draw each rule as a stretched image.
        if self._is_thin(box):
            self.shapes.strokes.append(box)
        else:
            self.shapes.images.append(box)

    def add_path(self, path: PageObject, segment_count: int) -> None:
        fill_mode = ctypes.c_int()
        is_stroked = ctypes.c_int()
        raw.FPDFPath_GetDrawMode(path.handle, fill_mode, is_stroked)
        subpaths = _read_subpaths(path, segment_count)
        if fill_mode.value != raw.FPDF_FILLMODE_NONE:
            self._add_filled(path, subpaths)
        if is_stroked.value:
            self._add_stroked(path, subpaths)

    def _add_filled(self, path: PageObject, subpaths: list[_Subpath]) -> None:
        rectangles = []
        for subpath in subpaths:
            box = box_around(subpath.points)
            # The sides of a mitred border are trapezoids, so a thin shape need not be a rectangle.
            if self._is_thin(box) and subpath.straight:
                self.shapes.strokes.append(box)
            elif subpath.is_rectangle():
                rectangles.append(box)

        if len(rectangles) == 2 and self._add_frame(*sorted(rectangles, key=area)):
            return
        for rectangle in rectangles:
            box = intersection(path.clipped(rectangle), self._page_box)
            if area(box) and self._is_thin(box):
                self.shapes.strokes.append(box)
            elif area(box):
                self.shapes.fills.append(Fill(box, colour_of(path.handle)))

    def _add_frame(self, inner: Box, outer: Box) -> bool:
        """Adds the sides of a frame that is filled between two rectangles. It tells whether these are one."""
        fits = intersection(inner, outer) == inner
        if not fits or intersection(expand(inner, self._max_thickness), outer) != outer:
            return False
        left, top, right, bottom = outer
        self.shapes.frames.append(outer)
        self.shapes.strokes += [
            (left, top, right, inner[1] + 1),
            (left, inner[3] - 1, right, bottom),
            (left, top, inner[0] + 1, bottom),
            (inner[2] - 1, top, right, bottom),
        ]
        return True

    def _add_stroked(self, path: PageObject, subpaths: list[_Subpath]) -> None:
        width = ctypes.c_float()
        raw.FPDFPageObj_GetStrokeWidth(path.handle, width)
        matrix = path.matrix()
        # PDFium draws no line thinner than a pixel.
        reach_x = max(width.value * math.hypot(matrix.a, matrix.c), 1) / 2
        reach_y = max(width.value * math.hypot(matrix.b, matrix.d), 1) / 2

        for subpath in subpaths:
            if len(subpath.straight) >= 4 and subpath.is_rectangle():
                self.shapes.frames.append(expand(box_around(subpath.points), reach_x))
            for (x1, y1), (x2, y2) in subpath.straight:
                if abs(y2 - y1) <= _MAX_SLOPE_PIXELS < abs(x2 - x1):
                    box = box_around([(x1, y1 - reach_y), (x2, y1 + reach_y)])
                elif abs(x2 - x1) <= _MAX_SLOPE_PIXELS < abs(y2 - y1):
                    box = box_around([(x1 - reach_x, y1), (x1 + reach_x, y2)])
                else:
                    continue
                if self._is_thin(box):
                    self.shapes.strokes.append(box)
                elif area(box := intersection(box, self._page_box)):
                    self.shapes.fills.append(Fill(box, colour_of(path.handle, stroke=True)))

    def _is_thin(self, box: Box) -> bool:
        return min(size_of(box)) <= self._max_thickness


def _read_subpaths(path: PageObject, segment_count: int) -> list[_Subpath]:
    """Gives a path's connected parts. PDFium has already added the line that closes each."""
    matrix = path.matrix()
    subpaths: list[_Subpath] = []
    for index in range(segment_count):
        segment = raw.FPDFPath_GetPathSegment(path.handle, index)
        kind = raw.FPDFPathSegment_GetType(segment)
        point = end_of(segment, matrix)
        if kind == raw.FPDF_SEGMENT_MOVETO or not subpaths:
            subpaths.append(_Subpath([point]))
            continue
        if kind == raw.FPDF_SEGMENT_LINETO:
            subpaths[-1].straight.append((subpaths[-1].points[-1], point))
        subpaths[-1].points.append(point)
    return subpaths
