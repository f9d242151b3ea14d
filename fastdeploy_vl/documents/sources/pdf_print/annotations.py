"""Reads what a PDF page's annotations add to its print: links, strikes, ticks, and the values of fields."""

import contextlib
import ctypes
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pypdfium2 as pdfium  # type: ignore[import-untyped]
from pypdfium2 import PdfMatrix, raw

from fastdeploy_vl.core.elements import Box, area
from fastdeploy_vl.documents.sources.pdf_print.objects import box_around
from fastdeploy_vl.documents.sources.printed import Checkbox

# Only this many of a page's annotations are read. An index with a link for each number has fewer.
_MAX_ANNOTATIONS = 5_000
_UNSEEN_FLAGS = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_TICKED_FIELDS = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
_PASSWORD_FLAG = 1 << 13  # This is a bit of a text field's /Ff.


@dataclass
class Annotations:
    """A page's annotations, as far as they bear on its print."""

    links: list[tuple[Box, str]] = field(default_factory=list)  # Each has its address.
    strikes: list[Box] = field(default_factory=list)  # These cover the text that is struck out.
    checkboxes: list[Checkbox] = field(default_factory=list)
    with_text: list[int] = field(default_factory=list)  # These are the indices of those that show text.
    without_text: list[int] = field(default_factory=list)  # These are the fields whose text is never read.


def read_annotations(page: Any, to_pixels: PdfMatrix) -> Annotations:
    annotations = Annotations()
    form = page.formenv.raw if page.formenv else None
    for index in range(min(raw.FPDFPage_GetAnnotCount(page), _MAX_ANNOTATIONS)):
        with _opened(page, index) as annotation:
            subtype = raw.FPDFAnnot_GetSubtype(annotation)
            if raw.FPDFAnnot_GetFlags(annotation) & _UNSEEN_FLAGS:
                annotations.without_text.append(index)
            elif subtype == raw.FPDF_ANNOT_LINK:
                if address := _address_of(page.pdf, annotation):
                    annotations.links += [(box, address) for box in _boxes_of(annotation, to_pixels)]
            elif subtype == raw.FPDF_ANNOT_STRIKEOUT:
                annotations.strikes += _boxes_of(annotation, to_pixels)
            elif subtype == raw.FPDF_ANNOT_FREETEXT:
                annotations.with_text.append(index)
            elif subtype == raw.FPDF_ANNOT_WIDGET:
                _add_field(annotations, form, annotation, index, to_pixels)
    return annotations


@contextlib.contextmanager
def flattened_copy(page: Any, number: int, annotations: Annotations) -> Iterator[Any | None]:
    """Gives a copy of a rendered page whose annotations are part of its content, or None if none has text.

    PDFium lists only the characters of a page's content. Flattening would change the open file for good.
    """
    if not annotations.with_text:
        yield None
        return
    with contextlib.closing(pdfium.PdfDocument.new()) as scratch:
        yield _flatten_into(scratch, page.pdf, number, annotations)


def _flatten_into(scratch: Any, document: Any, number: int, annotations: Annotations) -> Any | None:
    try:
        scratch.import_pages(document, [number - 1])
        with contextlib.closing(scratch[0]) as copy:
            count = raw.FPDFPage_GetAnnotCount(copy)
            for index in [*annotations.without_text, *range(_MAX_ANNOTATIONS, count)]:
                with _opened(copy, index) as annotation:
                    raw.FPDFAnnot_SetFlags(annotation, raw.FPDF_ANNOT_FLAG_HIDDEN)
            outcome = raw.FPDFPage_Flatten(copy, raw.FLAT_NORMALDISPLAY)
        # The new content is parsed only when the page is loaded again.
        return scratch[0] if outcome == raw.FLATTEN_SUCCESS else None
    except pdfium.PdfiumError:
        return None


@contextlib.contextmanager
def _opened(page: Any, index: int) -> Iterator[Any]:
    annotation = raw.FPDFPage_GetAnnot(page, index)
    try:
        yield annotation
    finally:
        raw.FPDFPage_CloseAnnot(annotation)


def _add_field(annotations: Annotations, form: Any, widget: Any, index: int, to_pixels: PdfMatrix) -> None:
    kind = raw.FPDFAnnot_GetFormFieldType(form, widget)
    if kind in _TICKED_FIELDS:
        ticked = _is_ticked(form, widget)
        annotations.checkboxes += [Checkbox(box, ticked) for box in _boxes_of(widget, to_pixels)]
        annotations.without_text.append(index)
    # A field that PDFium does not know has the flags -1, so it counts as a password too.
    elif raw.FPDFAnnot_GetFormFieldFlags(form, widget) & _PASSWORD_FLAG:
        annotations.without_text.append(index)
    else:
        annotations.with_text.append(index)


def _is_ticked(form: Any, widget: Any) -> bool:
    """Goes by the appearance that is drawn, and by the field's value only if none is chosen."""
    length = raw.FPDFAnnot_GetStringValue(widget, b"AS", None, 0)
    buffer = (raw.FPDF_WCHAR * (length // 2))()
    raw.FPDFAnnot_GetStringValue(widget, b"AS", buffer, length)
    state = bytes(buffer).decode("utf-16-le", "replace").rstrip("\0")
    return state != "Off" if state else bool(raw.FPDFAnnot_IsChecked(form, widget))


def _address_of(document: Any, annotation: Any) -> str:
    action = raw.FPDFLink_GetAction(raw.FPDFAnnot_GetLink(annotation))
    if not action or raw.FPDFAction_GetType(action) != raw.PDFACTION_URI:
        return ""
    address = ctypes.create_string_buffer(raw.FPDFAction_GetURIPath(document, action, None, 0))
    raw.FPDFAction_GetURIPath(document, action, address, len(address))
    return address.value.decode(errors="replace").strip()


def _boxes_of(annotation: Any, to_pixels: PdfMatrix) -> list[Box]:
    """Gives a box for each line that an annotation covers, or else its one rectangle."""
    boxes = []
    quad = raw.FS_QUADPOINTSF()
    for index in range(min(raw.FPDFAnnot_CountAttachmentPoints(annotation), _MAX_ANNOTATIONS)):
        raw.FPDFAnnot_GetAttachmentPoints(annotation, index, quad)
        corners = [(quad.x1, quad.y1), (quad.x2, quad.y2), (quad.x3, quad.y3), (quad.x4, quad.y4)]
        boxes.append(box_around(to_pixels.on_point(*corner) for corner in corners))
    if not boxes:
        rectangle = raw.FS_RECTF()
        raw.FPDFAnnot_GetRect(annotation, rectangle)
        corners = [(rectangle.left, rectangle.top), (rectangle.right, rectangle.bottom)]
        boxes.append(box_around(to_pixels.on_point(*corner) for corner in corners))
    return [box for box in boxes if area(box)]
