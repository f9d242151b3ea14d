"""Reads dynamic XFA forms. Their only page asks for another viewer, but their values are there as XML."""

import ctypes
import html
from typing import Any
from xml.etree import ElementTree

from pypdfium2 import raw  # type: ignore[import-untyped]

from fastdeploy_vl.core.elements import TABLE, Element, Size
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.documents.sources.xfa_binding import shown_values

PROBLEM = "this XFA form cannot be drawn, so it has only the names and values of its fields"


def data_of(document: Any) -> list[tuple[str, str]] | None:
    """Returns the name and value of each filled field, or None if the PDF is not a dynamic XFA form."""
    if document.get_formtype() != raw.FORMTYPE_XFA_FULL:
        return None
    fields = _filled_fields(_read_xml(document))
    if not fields:
        raise InputError(
            "it is an XFA form without values, which cannot be drawn: print it to PDF in Acrobat first"
        )
    return fields


def filled_in(fields: list[tuple[str, str]], size: Size) -> list[Element]:
    """Returns the form's elements: one table of its fields, which covers a page of this size."""
    header = "<tr><th>Field</th><th>Value</th></tr>"
    rows = "".join(
        f"<tr><td>{html.escape(name)}</td><td>{html.escape(value)}</td></tr>" for name, value in fields
    )
    width, height = size
    return [Element(TABLE, f"<table>{header}{rows}</table>", (0, 0, width, height))]


def _read_xml(document: Any) -> bytes:
    """Returns the form's XML, which a PDF may store in several packets."""
    packets = []
    length = ctypes.c_ulong()
    for index in range(raw.FPDF_GetXFAPacketCount(document)):
        # Without a buffer, PDFium gives only the packet's length.
        raw.FPDF_GetXFAPacketContent(document, index, None, 0, length)
        packet = ctypes.create_string_buffer(length.value)
        raw.FPDF_GetXFAPacketContent(document, index, packet, length, length)
        packets.append(packet.raw)
    return b"".join(packets)


def _filled_fields(xml: bytes) -> list[tuple[str, str]]:
    """Returns the name and text of each value that the form shows. Damaged XML has none."""
    try:
        return shown_values(ElementTree.fromstring(xml))
    except (ElementTree.ParseError, RecursionError):
        return []
