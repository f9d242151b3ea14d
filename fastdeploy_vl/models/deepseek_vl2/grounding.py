"""Reads DeepSeek-VL2's `<|ref|>label<|/ref|><|det|>[[x1, y1, x2, y2], ...]<|/det|>` as labelled boxes.

server/static/grounding.js reads the same grammar.
"""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fastdeploy_vl.core.elements import Box, Size
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.validation import brief, whole_number

if TYPE_CHECKING:
    from fastdeploy_vl.inputs.images import ImageSource

# The model gives coordinates from 0 to this, whatever the image's size.
_MAX_COORDINATE = 999

_UP_TO_NEXT_MARKER = r"(?:(?!<\|/?(?:ref|det)\|>).)*"
# A reference is a label and its boxes. A reply may lack either of them, and any closing marker.
_REFERENCE = re.compile(
    r"(?=<\|(?:ref|det)\|>)"
    rf"(?:<\|ref\|>(?P<label>{_UP_TO_NEXT_MARKER})(?:<\|/ref\|>\s*)?)?"
    rf"(?:<\|det\|>(?P<boxes>{_UP_TO_NEXT_MARKER}))?",
    re.DOTALL,
)
# An item is what stands in a box's place: an innermost list, or text outside any.
_ITEM = re.compile(r"\[[^\[\]]*\]|[^\[\],\s][^\[\]]*")
_COORDINATE = r"\s*([0-9]{1,3})\s*"
_BOX = re.compile(rf"\[{_COORDINATE},{_COORDINATE},{_COORDINATE},{_COORDINATE}\]")


@dataclass(frozen=True)
class Grounding:
    """The labelled boxes of a reply, and what was wrong with those that had to be left out."""

    boxes: list[tuple[str, Box]]  # They are in the reply's order, and a label repeats for each of its boxes.
    problems: list[str]  # There is one for each thing that was left out.


def find_boxes(text: str, image: "ImageSource | Size") -> Grounding:
    """Returns a reply's boxes in pixels of the upright image. `image` may be just its (width, height)."""
    if not isinstance(text, str):
        raise InputError(f"text must be a string, such as a reply's `text`, not {type(text).__name__}")
    size = _image_size(image)

    boxes = []
    problems = []
    for reference in _REFERENCE.finditer(text):
        label = (reference["label"] or "").strip()
        shown_label = brief(label) if label else "no label"
        items = _ITEM.findall(reference["boxes"] or "")
        if not items:
            problems.append(f"{shown_label}: no box was given")
        for item in items:
            try:
                box = _parse_box(item)
            except ValueError as error:
                problems.append(f"{shown_label}: {error}")
            else:
                boxes.append((label, _in_pixels(box, size)))
    return Grounding(boxes, problems)


def _parse_box(item: str) -> Box:
    """Reads `[x1, y1, x2, y2]`, or raises a ValueError that says what is wrong with it."""
    match = _BOX.fullmatch(item)
    if match is None:
        raise ValueError(f"{brief(item)} is not four whole numbers from 0 to {_MAX_COORDINATE}")
    left, top, right, bottom = map(int, match.groups())
    if left > right or top > bottom:
        raise ValueError(f"{brief(item)} has its corners in the wrong order")
    return left, top, right, bottom


def _in_pixels(box: Box, size: Size) -> Box:
    """Scales a box from the model's coordinates to an image of this size."""
    left, top, right, bottom = box
    width, height = size
    return (
        left * width // _MAX_COORDINATE,
        top * height // _MAX_COORDINATE,
        right * width // _MAX_COORDINATE,
        bottom * height // _MAX_COORDINATE,
    )


def _image_size(image: "ImageSource | Size") -> Size:
    """Returns the size of the upright image, or checks a size that was given in its place."""
    if not isinstance(image, tuple | list):
        # The import is here so that `--help` does not wait for NumPy.
        from fastdeploy_vl.inputs.images import load_image

        return load_image(image).size
    if len(image) != 2:
        raise InputError(f"a size must be (width, height), not {brief(image)}")
    width = whole_number("width", image[0], 1)
    height = whole_number("height", image[1], 1)
    return width, height
