"""DeepSeek-VL2's `<|ref|>label<|/ref|><|det|>[[x1, y1, x2, y2], ...]<|/det|>` as labelled boxes.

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

_FAR_EDGE = 999
_UNMARKED = r"(?:(?!<\|/?(?:ref|det)\|>).)*"
_FIND = re.compile(
    rf"(?=<\|(?:ref|det)\|>)(?:<\|ref\|>({_UNMARKED})(?:<\|/ref\|>\s*)?)?(?:<\|det\|>({_UNMARKED}))?",
    re.DOTALL,
)
# An innermost list, or text outside any.
_ITEM = re.compile(r"\[[^\[\]]*\]|[^\[\],\s][^\[\]]*")
_BOX = re.compile(r"\[" + ",".join([r"\s*([0-9]{1,3})\s*"] * 4) + r"\]")


@dataclass(frozen=True)
class Grounding:
    boxes: list[tuple[str, Box]]  # in the reply's order; a label repeats for each of its boxes
    problems: list[str]  # one for each thing that was left out


def find_boxes(text: str, image: "ImageSource | Size") -> Grounding:
    """The boxes of a reply, in pixels of the upright image. `image` may be just its (width, height)."""
    if not isinstance(text, str):
        raise InputError(f"text must be a string, such as a reply's `text`, not {type(text).__name__}")
    width, height = _size(image)
    boxes, problems = [], []
    for find in _FIND.finditer(text):
        label, items = (find[1] or "").strip(), _ITEM.findall(find[2] or "")
        name = brief(label) if label else "no label"
        if not items:
            problems.append(f"{name}: no box was given")
        for item in items:
            if not (numbers := _BOX.fullmatch(item)):
                problems.append(f"{name}: {brief(item)} is not four whole numbers from 0 to {_FAR_EDGE}")
                continue
            left, top, right, bottom = map(int, numbers.groups())
            if left > right or top > bottom:
                problems.append(f"{name}: {brief(item)} has its corners in the wrong order")
                continue
            left, right = left * width // _FAR_EDGE, right * width // _FAR_EDGE
            top, bottom = top * height // _FAR_EDGE, bottom * height // _FAR_EDGE
            boxes.append((label, (left, top, right, bottom)))
    return Grounding(boxes, problems)


def _size(image: "ImageSource | Size") -> Size:
    if not isinstance(image, tuple | list):
        from fastdeploy_vl.inputs.images import load_image  # keeps NumPy out of `--help`

        return load_image(image).size
    if len(image) != 2:
        raise InputError(f"a size must be (width, height), not {brief(image)}")
    return whole_number("width", image[0], 1), whole_number("height", image[1], 1)
