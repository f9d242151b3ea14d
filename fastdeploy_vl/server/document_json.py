"""The parts of a reply of `/v1/documents`: a page, the whole document's text, and its fields."""

import base64
import io
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from PIL import Image

from fastdeploy_vl.documents.export.block import Block
from fastdeploy_vl.documents.export.blocks import document_blocks, markdown_of, page_markdown
from fastdeploy_vl.documents.export.page_json import page_json
from fastdeploy_vl.documents.export.spreadsheets import as_csv, grid_of
from fastdeploy_vl.documents.fields.record import Record
from fastdeploy_vl.documents.fields.schema import Schema
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.documents.store.rows import csv_header, csv_row
from fastdeploy_vl.documents.structure.spelling import Spelling
from fastdeploy_vl.server.rendering import html_of
from fastdeploy_vl.server.replies import Json

_PREVIEW_SIZE = (1800, 7200)  # A page's picture is sent at no more than this width and height.
_PREVIEW_QUALITY = 88
_MAX_EXACT_INTEGER = 2**53  # Many readers of JSON round a larger one without a word.


def page_reply(page: PageResult, spelling: Spelling, *, margins: bool) -> Json:
    """Gives a structured page with its Markdown and HTML. Unlike a file's JSON, it has every empty field."""
    reply = page_json(page)
    if page.failed:
        return reply

    reply["rotation"] = page.rotation
    reply["problem_causes"] = [doubt.cause.value for doubt in page.doubts]
    reply["markdown"] = page_markdown(page, margins=margins, spelling=spelling)
    for fields, element in zip(reply["elements"], page.elements, strict=True):
        fields.update(confidence=element.confidence, doubt=element.doubt, html=html_of(element))
    return reply


def preview_url(image: Image.Image) -> str:
    image.thumbnail(_PREVIEW_SIZE)
    file = io.BytesIO()
    image.save(file, "JPEG", quality=_PREVIEW_QUALITY)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getbuffer()).decode()}"


def text_reply(pages: Sequence[PageResult], *, margins: bool, tables: bool) -> Json:
    """Gives the Markdown of all pages, and with `tables` each table as CSV. Both go on across pages."""
    return blocks_reply(document_blocks(pages, margins=margins), tables=tables)


def blocks_reply(blocks: Sequence[Block], *, tables: bool) -> Json:
    """Gives the same as `text_reply`, from blocks that are already made."""
    reply: Json = {"markdown": "".join(markdown_of(blocks))}
    if not tables:
        return reply

    reply["tables"] = []
    for block in blocks:
        numbers = sorted({number for number, _ in block.places})
        for rows in block.tables():
            reply["tables"].append({"pages": numbers, "csv": as_csv(grid_of(rows)).decode()})
    return reply


def fields_reply(schema: Schema, record: Record, file_name: str) -> Json:
    table = [csv_header(schema.columns), csv_row(file_name, schema.columns, record, None)]
    return {
        "fields": _with_long_numbers_as_text(record.fields),
        "field_flags": record.flags,
        "field_evidence": record.evidence,
        "fields_csv": as_csv(table).decode(),
    }


def _with_long_numbers_as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_long_numbers_as_text(member) for name, member in value.items()}
    if isinstance(value, list):
        return [_with_long_numbers_as_text(member) for member in value]
    is_long = isinstance(value, Decimal) or (isinstance(value, int) and abs(value) > _MAX_EXACT_INTEGER)
    return str(value) if is_long else value
