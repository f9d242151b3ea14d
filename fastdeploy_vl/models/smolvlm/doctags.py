"""Reads DocTags, in which granite-docling writes a page's elements in reading order.

An element is a tag, four locations from 0 to 500, and its content:

    <text><loc_58><loc_44><loc_426><loc_91>Some words.</text>

The locations are the left, top, right and bottom. A table is in OTSL, which `models/otsl.py` describes.
"""

import re
from dataclasses import dataclass, field

from fastdeploy_vl.core.elements import (
    CAPTION,
    CHART,
    CODE,
    FOOTER,
    FOOTNOTE,
    FORMULA,
    HEADER,
    HEADINGS,
    LIST_ITEM,
    MAX_HEADING_LEVEL,
    PICTURE,
    SECTION_HEADER,
    TABLE,
    TEXT,
    TITLE,
    Box,
    Element,
    Size,
    as_markdown,
)
from fastdeploy_vl.models.otsl import otsl_to_html
from fastdeploy_vl.models.recipe import Answer
from fastdeploy_vl.models.smolvlm.spacing import tidy_cjk_punctuation, tidy_inline_math, tidy_latex

_MAX_LOCATION = 500  # Locations run from 0 to this, whatever the image's size.
# A caption that reaches this many of the page's pixels into its table or picture still counts as above it.
_MAX_CAPTION_OVERLAP = 5

# The keys are patterns for the names of tags.
_CATEGORIES = {
    "text": TEXT,
    "paragraph": TEXT,
    "references?": TEXT,
    "handwritten_text": TEXT,
    "checkbox_(?:un)?selected": TEXT,
    r"key_\d+": TEXT,
    r"value_\d+": TEXT,
    "smiles": TEXT,
    "title": TITLE,
    r"section_header(?:_level_\d)?": SECTION_HEADER,
    "caption": CAPTION,
    "footnote": FOOTNOTE,
    "page_header": HEADER,
    "page_footer": FOOTER,
    "list_item": LIST_ITEM,
    "formula": FORMULA,
    "code": CODE,
    "picture": PICTURE,
    "chart": PICTURE,
    "otsl": TABLE,
    "document_index": TABLE,
}
# These tags make no element of their own.
_GROUPS = (
    "doctag",
    "(?:un)?ordered_list",
    "inline",
    "group",
    "form",
    "key_value_region",
    "page_break",
    r"link_\d+",
)
# An element with one of these tags may hold a caption or a footnote.
_PARENT_TAGS = ("otsl", "picture", "chart", "code")

_TAG = re.compile(rf"<(?P<closing>/?)(?P<name>{'|'.join([*_CATEGORIES, *_GROUPS])})>")
_LOCATION = re.compile(r"</?loc_(\d{1,4})>")
_TRUNCATED_TAG = re.compile(r"</?(?:loc_\d*|[a-z_]*)\Z")
_CODE_LANGUAGE = re.compile(r"\s*<_([^<>]{1,30})_>")
_MARKDOWN_BLOCK_START = re.compile(r"\A(?=[#>]|[-+] )")
_SPACE_BEFORE_STOP = re.compile(r"(?<=\w) ([.,])(?=\s[^.]|\Z)")
_MATH = re.compile(r"(\$[^$\n]+\$)")
_MATH_IN_CELL = re.compile(r"\$(?:(?!<[a-z]+>)[^$\n])+\$")
# A list item may begin with its printed label. Markdown knows "1." and "1)", but not "a)", "(iv)" or "(1)".
_MARKDOWN_NUMBER = re.compile(r"\d{1,9}[.)] ")
_OTHER_LABEL = re.compile(r"\(?(?:[a-z]|[ivx]+)\) |\(\d{1,3}\) ")
_BOX_GLYPH = re.compile(r"(?:(?P<ticked>[☒☑⊠🗹🗷✅])|[☐□▢◻❏❑])\s*")


@dataclass
class _RawElement:
    """An element as the reply has it. Its content still holds the locations."""

    tag: str
    start: int  # `start` and `end` are positions in the reply.
    end: int
    marker: str = ""  # An item of an ordered list has its number here.
    parent: "_RawElement | None" = None  # This is the table or picture that it is in.
    pieces: list[str] = field(default_factory=list)


def read_doctags(answer: Answer, frame: Box) -> tuple[list[Element], list[str]]:
    """Returns a reply's elements, and what was wrong with it. `frame` is the image's place on the page.

    The caption of a table or picture follows it, unless it lies above it on the page.
    """
    elements: list[Element] = []
    parent_index = 0  # This is where the last element without a parent stands.
    for raw in _Splitter().split(answer.text):
        content = _TRUNCATED_TAG.sub("", "".join(raw.pieces))
        category = _category_of(raw.tag)
        box = _read_box(content, frame)
        content = _LOCATION.sub("", content)
        if category == PICTURE and "<fcel>" in content:  # This tag opens a table's cell.
            # A chart with its values makes two elements: the picture, and a table.
            elements.append(Element(PICTURE, "", box))
            category = CHART
            content = content[content.index("<fcel>") :]

        text = _write_content(raw, category, content)
        is_placed_picture = category == PICTURE and box is not None
        if not text and not is_placed_picture:
            continue
        element = Element(category, text, box, answer.confidence(raw.start, raw.end))
        if raw.parent is None:
            parent_index = len(elements)
            elements.append(element)
        elif elements and _lies_above(box, elements[parent_index].box):
            elements.insert(parent_index, element)
            parent_index += 1
        else:
            elements.append(element)

    has_tags = _TAG.search(answer.text) or _LOCATION.search(answer.text)
    if elements and not has_tags:
        return elements, ["the reply is plain text, not a layout"]
    return elements, []


def locations(box: Box, size: Size) -> str:
    """Writes a box on an image of this size as four location tags."""
    width, height = size
    tags = []
    for edge, side in zip(box, (width, height, width, height), strict=True):
        tags.append(f"<loc_{round(edge * _MAX_LOCATION / side)}>")
    return "".join(tags)


class _Splitter:
    """Splits one reply at its tags. An element that is never closed ends where the next begins."""

    def __init__(self) -> None:
        self._elements: list[_RawElement] = []
        self._current: _RawElement | None = None  # Text goes to this element.
        self._open_lists: list[int | None] = []  # An ordered list has its count of items here, another None.

    def split(self, reply: str) -> list[_RawElement]:
        """Returns the elements in the order of their opening tags."""
        position = 0
        for tag in _TAG.finditer(reply):
            self._add_text(reply[position : tag.start()], position, tag.end())
            self._follow_tag(tag)
            position = tag.end()
        self._add_text(reply[position:], position, len(reply))
        return self._elements

    def _add_text(self, text: str, start: int, end: int) -> None:
        """Adds text to the current element. Words outside of any element start one of their own."""
        if self._current is None:
            words = _TRUNCATED_TAG.sub("", _LOCATION.sub("", text))
            if not words.strip():
                return
            self._current = _RawElement("text", start, end)
            self._elements.append(self._current)
        self._current.pieces.append(text)
        self._current.end = end

    def _follow_tag(self, tag: re.Match[str]) -> None:
        name = tag["name"]
        is_closing = bool(tag["closing"])
        current_tag = self._current.tag if self._current else None
        if name.startswith("link_"):
            return  # The current element goes on after a link.
        if name == "otsl" and not is_closing and current_tag in ("chart", "picture"):
            return  # A chart's values are part of its content.

        if name.endswith("ordered_list"):
            self._follow_list_tag(name, is_closing=is_closing)
        elif is_closing and self._current and name == current_tag:
            self._current = self._current.parent
        elif is_closing or any(re.fullmatch(group, name) for group in _GROUPS):
            self._current = None
        else:
            self._open_element(name, tag.start(), tag.end())

    def _follow_list_tag(self, name: str, *, is_closing: bool) -> None:
        self._current = None
        if not is_closing:
            self._open_lists.append(0 if name == "ordered_list" else None)
        elif self._open_lists:
            self._open_lists.pop()

    def _open_element(self, name: str, start: int, end: int) -> None:
        element = _RawElement(name, start, end)
        if name in ("caption", "footnote") and self._current:
            outer = self._current.parent or self._current
            if outer.tag in _PARENT_TAGS:
                element.parent = outer
        if name == "list_item" and self._open_lists and self._open_lists[-1] is not None:
            self._open_lists[-1] += 1
            element.marker = f"{self._open_lists[-1]}. "
        self._elements.append(element)
        self._current = element


def _category_of(tag: str) -> str:
    return next(category for pattern, category in _CATEGORIES.items() if re.fullmatch(pattern, tag))


def _lies_above(box: Box | None, parent_box: Box | None) -> bool:
    if box is None or parent_box is None:
        return False
    bottom = box[3]
    parent_top = parent_box[1]
    return bottom <= parent_top + _MAX_CAPTION_OVERLAP


def _read_box(content: str, frame: Box) -> Box | None:
    """Returns the box that the first four locations give, in the page's pixels."""
    values = _LOCATION.findall(content)
    if len(values) < 4:
        return None
    x1, y1, x2, y2 = map(int, values[:4])
    frame_left, frame_top, frame_right, frame_bottom = frame
    left, right = sorted(_to_pixels(x, frame_left, frame_right) for x in (x1, x2))
    top, bottom = sorted(_to_pixels(y, frame_top, frame_bottom) for y in (y1, y2))
    return left, top, right, bottom


def _to_pixels(location: int, start: int, end: int) -> int:
    """Maps a location to the pixels from `start` to `end`."""
    return start + round(min(location, _MAX_LOCATION) * (end - start) / _MAX_LOCATION)


def _write_content(raw: _RawElement, category: str, content: str) -> str:
    """Writes an element's content as HTML, LaTeX or Markdown, as suits its category."""
    if category == PICTURE:  # Its content only names the kind of picture.
        return ""
    if category in (TABLE, CHART):
        content = _MATH_IN_CELL.sub(lambda math: tidy_inline_math(math[0]), content)
        return otsl_to_html(tidy_cjk_punctuation(content.strip()))
    if category == FORMULA:
        return tidy_latex(content.strip())
    if category == CODE:
        return _code_block(content)

    text = _prose(content)
    if not text:
        return ""
    if category == LIST_ITEM:
        return _list_item(text, raw.marker)
    if category in HEADINGS:
        return _heading(text, raw.tag)
    if raw.tag.startswith("checkbox"):
        return _checkbox(text, ticked=raw.tag == "checkbox_selected")
    # A backslash keeps a paragraph from being read as a heading, a quotation or a list.
    return _MARKDOWN_BLOCK_START.sub(r"\\", text)


def _code_block(content: str) -> str:
    """Writes a fenced block of code. The content may begin with its language, as in `<_Python_>`."""
    language = ""
    language_tag = _CODE_LANGUAGE.match(content)
    if language_tag:
        language = re.sub(r"[^\w+#.-]|^unknown$", "", language_tag[1].lower())
        content = content[language_tag.end() :]
    code = content.strip("\n")
    if not code.strip():
        return ""
    return f"```{language}\n{code}\n```"


def _heading(text: str, tag: str) -> str:
    """Writes a heading on one line. A title has level 1, and the levels of sections come below it."""
    if tag == "title":
        level = 1
    elif tag[-1].isdigit():
        level = int(tag[-1]) + 1
    else:
        level = 2
    marks = "#" * min(level, MAX_HEADING_LEVEL)
    return f"{marks} {' '.join(text.split())}"


def _list_item(text: str, marker: str) -> str:
    """Begins an item with its printed number or letter, or else with its list's marker."""
    if _MARKDOWN_NUMBER.match(text):
        return text
    if _OTHER_LABEL.match(text):
        return f"- {text}"
    return (marker or "- ") + re.sub(r"\A[-•·▪◦●\u2013] ", "", text)


def _checkbox(text: str, *, ticked: bool) -> str:
    """Writes a task list's item. The model copies a box's glyph more reliably than it chooses the tag."""
    glyph = _BOX_GLYPH.match(text)
    if glyph:
        ticked = bool(glyph["ticked"])
        text = text[glyph.end() :]
    return f"- [{'x' if ticked else ' '}] {text}".rstrip()


def _prose(content: str) -> str:
    """Writes plain text with inline math as Markdown."""
    pieces = _MATH.split(content.strip())  # Text and math take turns in it.
    for index in range(0, len(pieces), 2):
        # The model sets a space where the font changes, even before a full stop.
        text = _SPACE_BEFORE_STOP.sub(r"\1", pieces[index])
        text = text.replace("''", '"')
        pieces[index] = as_markdown(tidy_cjk_punctuation(text))
    for index in range(1, len(pieces), 2):
        pieces[index] = tidy_inline_math(pieces[index])
    return "".join(pieces)
