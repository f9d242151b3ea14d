"""Dynamic XFA forms. Their only page asks for another viewer, but what was filled in is there as XML."""

import ctypes
import html
from typing import Any
from xml.etree import ElementTree

from pypdfium2 import raw  # type: ignore[import-untyped]

from fastdeploy_vl.core.elements import TABLE, Element, Size
from fastdeploy_vl.core.errors import InputError

PROBLEM = "this XFA form cannot be drawn, so it has only the names and values of its fields"
_DATA = "{http://www.xfa.org/schema/xfa-data/1.0/}data"


def data_of(document: Any) -> list[tuple[str, str]] | None:
    """Each filled field's name and value. None for any other kind of PDF."""
    if document.get_formtype() != raw.FORMTYPE_XFA_FULL:
        return None
    packets, length = [], ctypes.c_ulong()
    for index in range(raw.FPDF_GetXFAPacketCount(document)):
        raw.FPDF_GetXFAPacketContent(document, index, None, 0, length)
        raw.FPDF_GetXFAPacketContent(
            document, index, packet := ctypes.create_string_buffer(length.value), length, length
        )
        packets.append(packet.raw)
    try:
        nodes = [
            node for data in ElementTree.fromstring(b"".join(packets)).iter(_DATA) for node in data.iter()
        ]
    except ElementTree.ParseError:
        nodes = []
    if fields := [
        (node.tag.rpartition("}")[2], value) for node in nodes if (value := (node.text or "").strip())
    ]:
        return fields
    raise InputError(
        "it is an XFA form without values, which cannot be drawn: print it to PDF in Acrobat first"
    )


def filled_in(fields: list[tuple[str, str]], size: Size) -> list[Element]:
    rows = "".join(
        f"<tr><td>{html.escape(name)}</td><td>{html.escape(value)}</td></tr>" for name, value in fields
    )
    return [Element(TABLE, f"<table><tr><th>Field</th><th>Value</th></tr>{rows}</table>", (0, 0, *size))]
