"""DocTags: elements in reading order, each a tag, four locations from 0 to 500, and its content."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from fastdeploy_vl.core.elements import (
    CHART,
    CODE,
    FOOTER,
    FORMULA,
    HEADER,
    LIST_ITEM,
    PICTURE,
    TABLE,
    TEXT,
    Box,
    Element,
    Size,
    as_markdown,
)
from fastdeploy_vl.models.otsl import otsl_to_html
from fastdeploy_vl.models.recipe import Answer
from fastdeploy_vl.models.smolvlm.spacing import tidy_cjk_punctuation, tidy_inline_math, tidy_latex

_GRID = 500
_CATEGORIES = {
    **dict.fromkeys(
        ("text", "paragraph", "references?", "handwritten_text", "checkbox_(?:un)?selected"), TEXT
    ),
    r"key_\d+": TEXT,
    r"value_\d+": TEXT,
    "smiles": TEXT,
    "title": "Title",
    r"section_header(?:_level_\d)?": "Section-header",
    "caption": "Caption",
    "footnote": "Footnote",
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
_TAG = re.compile(rf"<(/?)({'|'.join([*_CATEGORIES, *_GROUPS])})>")
_LOCATION = re.compile(r"</?loc_(\d{1,4})>")
_CUT_TAG = re.compile(r"</?(?:loc_\d*|[a-z_]*)\Z")
_MATH = re.compile(r"(\$[^$\n]+\$)")
_MATH_IN_CELL = re.compile(r"\$(?:(?!<[a-z]+>)[^$\n])+\$")
_OWN_MARKER = re.compile(r"\d{1,9}[.)] ")
_OWN_LETTER = re.compile(r"\(?(?:[a-z]|[ivx]+)\) |\(\d{1,3}\) ")
_BOX_GLYPH = re.compile(r"(?:(?P<ticked>[☒☑⊠🗹🗷✅])|[☐□▢◻❏❑])\s*")


@dataclass
class _Open:
    tag: str
    start: int  # in the reply
    end: int
    marker: str = ""  # of a list item
    parent: "_Open | None" = None  # the table or picture that it is in
    parts: list[str] = field(default_factory=list)


def read_doctags(answer: Answer, frame: Box) -> tuple[list[Element], list[str]]:
    """Also what was wrong with the reply. A table's or picture's caption follows it, unless it lies above."""
    elements: list[Element] = []
    parent_at = 0
    for found in _parts(answer.text):
        content = _CUT_TAG.sub("", "".join(found.parts))
        category = next(category for tag, category in _CATEGORIES.items() if re.fullmatch(tag, found.tag))
        box, content = _box(content, frame), _LOCATION.sub("", content)
        if category == PICTURE and "<fcel>" in content:  # a chart with its values
            elements.append(Element(PICTURE, "", box))
            category, content = CHART, content[content.index("<fcel>") :]
        element = Element(
            category, _text(found, category, content), box, answer.confidence(found.start, found.end)
        )
        above = (
            found.parent and box and elements and (over := elements[parent_at].box) and box[3] <= over[1] + 5
        )
        if element.text or (category == PICTURE and box):
            elements.insert(parent_at if above else len(elements), element)
            parent_at = parent_at + bool(above) if found.parent else len(elements) - 1
    plain = bool(elements) and not _TAG.search(answer.text) and not _LOCATION.search(answer.text)
    return elements, ["the reply is plain text, not a layout"] * plain


def locations(box: Box, size: Size) -> str:
    return "".join(f"<loc_{round(edge * _GRID / size[index % 2])}>" for index, edge in enumerate(box))


def _parts(reply: str) -> Iterator[_Open]:
    """In the order of their opening tags. An element that is never closed ends where the next begins."""
    opened: list[_Open] = []
    current: _Open | None = None
    lists: list[int | None] = []  # of each open list, its count of items if it is ordered
    done = 0
    for tag in [*_TAG.finditer(reply), None]:
        text, end = reply[done : tag.start() if tag else None], tag.end() if tag else len(reply)
        if not current and _CUT_TAG.sub("", _LOCATION.sub("", text)).strip():
            opened.append(current := _Open("text", done, end))
        if current:
            current.parts.append(text)
            current.end = end
        if not tag:
            break
        closing, name, done = tag[1], tag[2], end
        if name.endswith("ordered_list"):
            lists[:] = lists[:-1] if closing else [*lists, 0 if name == "ordered_list" else None]
            current = None
        elif closing or any(re.fullmatch(group, name) for group in _GROUPS):
            current = (
                current.parent
                if current and closing and name == current.tag
                else current
                if name.startswith("link_")
                else None
            )
        elif not (name == "otsl" and current and current.tag in ("chart", "picture")):
            holder = current and (current.parent or current)
            holds = (
                holder
                and holder.tag in ("otsl", "picture", "chart", "code")
                and name in ("caption", "footnote")
            )
            opened.append(current := _Open(name, tag.start(), end, parent=holder if holds else None))
            if name == "list_item" and lists and lists[-1] is not None:
                lists[-1] += 1
                current.marker = f"{lists[-1]}. "
    return iter(opened)


def _box(content: str, frame: Box) -> Box | None:
    if len(values := _LOCATION.findall(content)[:4]) < 4:
        return None
    x1, y1, x2, y2 = (
        frame[i % 2] + round(min(int(value), _GRID) * (frame[i % 2 + 2] - frame[i % 2]) / _GRID)
        for i, value in enumerate(values)
    )
    return min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)


def _text(found: _Open, category: str, content: str) -> str:
    if category == PICTURE:  # it holds only its class
        return ""
    if category in (TABLE, CHART):
        content = _MATH_IN_CELL.sub(lambda math: tidy_inline_math(math[0]), content)
        return otsl_to_html(tidy_cjk_punctuation(content.strip()))
    if category == FORMULA:
        return tidy_latex(content.strip())
    if category == CODE:
        named = re.match(r"\s*<_([^<>]{1,30})_>", content)
        language = re.sub(r"[^\w+#.-]|^unknown$", "", named[1].lower()) if named else ""
        code = content[named.end() if named else 0 :].strip("\n")
        return f"```{language}\n{code}\n```" if code.strip() else ""
    if not (text := _prose(content)):
        return ""
    if category == LIST_ITEM:
        return _list_item(text, found.marker)
    if category in ("Title", "Section-header"):
        level = 0 if category == "Title" else int(found.tag[-1]) if found.tag[-1].isdigit() else 1
        return f"{'#' * min(level + 1, 6)} {' '.join(text.split())}"
    if found.tag.startswith("checkbox"):
        return _checkbox(text, ticked=found.tag == "checkbox_selected")
    return re.sub(r"\A(?=[#>]|[-+] )", r"\\", text)


def _list_item(text: str, marker: str) -> str:
    """Begins an item with its printed number or letter, or else with its list's marker."""
    if _OWN_MARKER.match(text):
        return text
    if _OWN_LETTER.match(text):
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
    """It is plain text with math. The model sets a space where the type changes, even before a full stop."""
    pieces = _MATH.split(content.strip())
    for index in range(0, len(pieces), 2):
        tidied = re.sub(r"(?<=\w) ([.,])(?=\s[^.]|\Z)", r"\1", pieces[index]).replace("''", '"')
        pieces[index] = as_markdown(tidy_cjk_punctuation(tidied))
    for index in range(1, len(pieces), 2):
        pieces[index] = tidy_inline_math(pieces[index])
    return "".join(pieces)
