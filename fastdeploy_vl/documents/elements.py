"""What a page is made of."""

from dataclasses import dataclass
from typing import TypeAlias

Box: TypeAlias = tuple[int, int, int, int]  # left, top, right, bottom
Size: TypeAlias = tuple[int, int]  # width, height

PICTURE, TABLE, FORMULA, CHART, TEXT = "Picture", "Table", "Formula", "Chart", "Text"
MARGINS = ("Page-header", "Page-footer")


@dataclass(frozen=True)
class Element:
    category: str  # dots.ocr's names, and Chart
    text: str  # as the model wrote it: LaTeX for a formula, HTML for a table, else Markdown
    box: Box | None  # in the page's pixels; None if the model gave no usable one
