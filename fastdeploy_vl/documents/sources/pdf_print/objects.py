"""Lists a PDF page's text objects, paths and images, with the matrices that place them in the rendering."""

import ctypes
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from pypdfium2 import PdfMatrix, raw  # type: ignore[import-untyped]

from fastdeploy_vl.core.elements import Box, Size, intersection

Point: TypeAlias = tuple[float, float]
Colour: TypeAlias = tuple[int, int, int, int]  # red, green, blue and alpha, each from 0 to 255

# A clipping path with more points than this is no frame, and is not worth reading.
_MAX_CLIP_POINTS = 32
# Only this many of an object's clipping paths are read, so that a heap of them takes linear time.
_MAX_CLIP_PATHS = 8
# A coordinate is cut off here, in pixels. That is far outside any page, and still fits a C integer.
_MAX_COORDINATE = 1_000_000


@dataclass(slots=True)
class PageObject:
    """A text object, a path or an image."""

    handle: Any  # This is PDFium's FPDF_PAGEOBJECT.
    kind: int  # This is one of PDFium's FPDF_PAGEOBJ_* constants.
    outer_matrix: PdfMatrix  # It maps the page or form XObject that holds the object to pixels.

    def matrix(self) -> PdfMatrix:
        """Gives the map from the object's own coordinates to pixels."""
        own = raw.FS_MATRIX()
        raw.FPDFPageObj_GetMatrix(self.handle, own)
        return PdfMatrix.from_raw(own).multiply(self.outer_matrix)

    def clipped(self, box: Box) -> Box:
        """Cuts a box down to the bounds of the object's clipping paths."""
        clip = raw.FPDFPageObj_GetClipPath(self.handle)
        for path in range(min(raw.FPDFClipPath_CountPaths(clip), _MAX_CLIP_PATHS)):
            count = raw.FPDFClipPath_CountPathSegments(clip, path)
            if not 0 < count <= _MAX_CLIP_POINTS:
                continue
            segments = (raw.FPDFClipPath_GetPathSegment(clip, path, index) for index in range(count))
            bounds = box_around(end_of(segment, self.outer_matrix) for segment in segments)
            box = intersection(box, bounds)
        return box


def page_to_pixels(page: Any, size: Size) -> PdfMatrix:
    """Gives the map from the page's coordinates to pixels, whatever its rotation and crop box."""
    width, height = size
    pixel_corners = [(0, 0), (width, 0), (0, height)]
    page_corners = []
    for pixel_x, pixel_y in pixel_corners:
        page_x = ctypes.c_double()
        page_y = ctypes.c_double()
        raw.FPDF_DeviceToPage(page, 0, 0, width, height, 0, pixel_x, pixel_y, page_x, page_y)
        page_corners.append([page_x.value, page_y.value, 1])
    return PdfMatrix(*np.linalg.solve(page_corners, pixel_corners).flatten().tolist())


def read_objects(page: Any, to_pixels: PdfMatrix) -> list[PageObject]:
    """Gives the page's objects in the order in which they are drawn, with those inside form XObjects."""
    count = raw.FPDFPage_CountObjects(page)
    handles = (raw.FPDFPage_GetObject(page.raw, index) for index in range(count))
    return list(_walk(handles, to_pixels))


def _walk(handles: Iterable[Any], outer_matrix: PdfMatrix) -> Iterator[PageObject]:
    """Opens each form XObject in turn. PDFium limits how deeply they nest."""
    for handle in handles:
        page_object = PageObject(handle, raw.FPDFPageObj_GetType(handle), outer_matrix)
        if page_object.kind == raw.FPDF_PAGEOBJ_FORM:
            count = raw.FPDFFormObj_CountObjects(handle)
            children = [raw.FPDFFormObj_GetObject(handle, index) for index in range(count)]
            yield from _walk(children, page_object.matrix())
        else:
            yield page_object


def address_of(handle: Any) -> int:
    """Gives the number by which two of PDFium's handles to one thing can be matched."""
    return ctypes.addressof(handle.contents)


def colour_of(handle: Any, *, stroke: bool = False) -> Colour:
    """Gives an object's fill or stroke colour. It is opaque black if PDFium cannot tell."""
    red, green, blue = (ctypes.c_uint(0) for _ in range(3))
    alpha = ctypes.c_uint(255)
    read = raw.FPDFPageObj_GetStrokeColor if stroke else raw.FPDFPageObj_GetFillColor
    read(handle, red, green, blue, alpha)
    return red.value, green.value, blue.value, alpha.value


def end_of(segment: Any, matrix: PdfMatrix) -> Point:
    """Gives the point to which a path's segment leads."""
    x = ctypes.c_float()
    y = ctypes.c_float()
    raw.FPDFPathSegment_GetPoint(segment, x, y)
    point: Point = matrix.on_point(x.value, y.value)
    return point


def box_around(points: Iterable[Point]) -> Box:
    """Gives the box of whole pixels around the points. It is empty if any of them is not finite."""
    xs, ys = zip(*points, strict=True)
    if not math.isfinite(sum(xs) + sum(ys)):
        return 0, 0, 0, 0
    left, top, right, bottom = min(xs), min(ys), max(xs), max(ys)
    if max(-left, -top, right, bottom) > _MAX_COORDINATE:
        left, top, right, bottom = np.clip([left, top, right, bottom], -_MAX_COORDINATE, _MAX_COORDINATE)
    return math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)


def centre_of(box: Box) -> Point:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def contains(box: Box, point: Point) -> bool:
    return box[0] <= point[0] <= box[2] and box[1] <= point[1] <= box[3]
