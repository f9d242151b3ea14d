"""Defines the elements that a page is made of, with the geometry of their boxes and their escaping."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from fastdeploy_vl.core.tables import INLINE_TAG

Box: TypeAlias = tuple[int, int, int, int]  # left, top, right, bottom
Size: TypeAlias = tuple[int, int]  # width, height
Polygon: TypeAlias = tuple[tuple[int, int], ...]  # Each corner is an x and a y.

# These are the categories of elements: dots.ocr's names, and Chart and Code.
PICTURE = "Picture"
TABLE = "Table"
FORMULA = "Formula"
CHART = "Chart"
CODE = "Code"
TEXT = "Text"
HEADER = "Page-header"
FOOTER = "Page-footer"
LIST_ITEM = "List-item"
FOOTNOTE = "Footnote"
CAPTION = "Caption"
TITLE = "Title"
SECTION_HEADER = "Section-header"
MARGINS = (HEADER, FOOTER)
HEADINGS = (TITLE, SECTION_HEADER)
MAX_HEADING_LEVEL = 6  # Markdown has no deeper headings.

# Between two dollar signs, only a command or an index shows that they are not those of prices.
_INLINE_MATH = re.compile(r"(\\\((?:(?!\\\().)+?\\\)|\$[^$\\^_]*[\\^_][^$]*\$)")
# This finds the sign that would begin a heading, a quotation, a list's item or a rule.
_BLOCK_MARK = re.compile(
    r"\A(?=#{1,6}(?:\s|\Z)|>|[-+*](?:\s|\Z)|[-*_][-*_\s]+\Z|\d{1,9}[.)](?:\s|\Z))(?P<number>\d*)(?P<sign>.)"
)
# This finds a backslash, a backtick, an asterisk, an underscore at a word's edge, or an HTML entity's "&".
_MARKUP = re.compile(r"[\\`*]|(?<![^\W_])_|_(?![^\W_])|&(?=#?\w+;)")


@dataclass(frozen=True)
class Typeset:
    """How a PDF prints an element. The structure of the whole document is worked out from this."""

    size: float  # Most of its letters have this size, in points.
    bold: bool = False
    italic: bool = False
    outline_depth: int | None = None  # This is set if the PDF's outline names it. The outermost depth is 0.
    # Each word was broken at a line's end, such as "long-term", and the text has it without its hyphen.
    broken_words: tuple[str, ...] = ()
    column_edges: tuple[int, ...] = ()  # A table's columns part at these places, in the page's pixels.


@dataclass(frozen=True)
class Element:
    """A block of a page, such as a paragraph, a table or a picture."""

    category: str  # This is one of dots.ocr's names, or Chart or Code.
    text: str  # A formula has LaTeX, a table has HTML, and all others have Markdown.
    box: Box | None  # It is in the page's pixels, or None if the model gave no usable one.
    confidence: float | None = None  # This is the geometric mean of its tokens' probabilities.
    doubt: str = ""  # This says why it may be wrong or incomplete.
    typeset: Typeset | None = None  # This is set only if the text was written from a PDF's words.
    # This is its outline, if the model or its detector gave one. Saved pages' keys hold elements' reprs.
    polygon: Polygon | None = field(default=None, repr=False)


def as_markdown(plain: str) -> str:
    """Escapes plain text, so that none of it reads as emphasis or code."""
    return _MARKUP.sub(r"\\\g<0>", plain)


def line_as_markdown(plain: str) -> str:
    """Escapes a line of text, so that it is also no heading, rule, list or link. Its inline math stays."""
    pieces = _INLINE_MATH.split(plain)  # Text and math alternate, and text comes first.
    pieces[0::2] = [_without_inline_markup(piece) for piece in pieces[0::2]]
    return _BLOCK_MARK.sub(r"\g<number>\\\g<sign>", "".join(pieces))


def _without_inline_markup(plain: str) -> str:
    markdown = as_markdown(plain).replace("~~", r"\~\~").replace("](", "]&#40;")
    return INLINE_TAG.sub(lambda tag: tag[0].replace("<", "&lt;"), markdown)


def area(box: Box) -> int:
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def size_of(box: Box) -> Size:
    return box[2] - box[0], box[3] - box[1]


def intersection(one: Box, other: Box) -> Box:
    """Gives the box that both cover. Its area is 0 if they do not meet."""
    return max(one[0], other[0]), max(one[1], other[1]), min(one[2], other[2]), min(one[3], other[3])


def around(boxes: Iterable[Box]) -> Box:
    """Gives the smallest box that holds all the boxes."""
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def expand(box: Box, by: float) -> Box:
    margin = round(by)
    return box[0] - margin, box[1] - margin, box[2] + margin, box[3] + margin


def turned_box(box: Box, page_size: Size, degrees: int) -> Box:
    """Gives a box's place after its page has turned clockwise by a multiple of 90 degrees."""
    width, height = page_size
    for _ in range(degrees // 90):
        left, top, right, bottom = box
        box = (height - bottom, left, height - top, right)
        width, height = height, width
    return box


def moved(box: Box, right: int, down: int) -> Box:
    return box[0] + right, box[1] + down, box[2] + right, box[3] + down
