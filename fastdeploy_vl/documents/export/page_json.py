"""A page as JSON, for the output folder and for the server."""

from dataclasses import asdict
from typing import Any

from fastdeploy_vl.core.elements import Element
from fastdeploy_vl.documents.export.blocks import NO_PICTURES, PicturePaths
from fastdeploy_vl.documents.records import PageResult


def page_json(
    page: PageResult, pictures: PicturePaths = NO_PICTURES, drawing: str | None = None
) -> dict[str, Any]:
    """Gives the object that docs/output.md describes. `drawing` is the path of the page with its boxes."""
    if page.failed:
        return {"page": page.number, "error": page.error}

    width, height = page.size
    elements = [
        _element_json(element, pictures.get((page.number, index)))
        for index, element in enumerate(page.elements)
    ]
    fields = {
        "page": page.number,
        "width": width,
        "height": height,
        "read_by": page.read_by.value,
        "problems": page.problems,
        "drawing": drawing,
        "elements": elements,
    }
    if page.rotation:
        fields["rotation"] = page.rotation
    if page.checks:
        fields["checks"] = [asdict(check) for check in page.checks]
    return fields


def _element_json(element: Element, picture: str | None) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "category": element.category,
        "text": element.text,
        "box": element.box,
        "picture": picture,
    }
    if element.polygon:
        fields["polygon"] = element.polygon
    if element.confidence is not None:
        fields["confidence"] = element.confidence
    if element.doubt:
        fields["doubt"] = element.doubt
    return fields
