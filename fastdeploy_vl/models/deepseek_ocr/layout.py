"""Turns DeepSeek-OCR's grounded reply, which says where on the page each part lies, into elements.

The reply is a series of references. Each has a label and boxes, and the text that follows is its content:

    <|ref|>title<|/ref|><|det|>[[11, 29, 270, 38]]<|/det|>
    # Annual report
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fastdeploy_vl.core.elements import (
    CAPTION,
    CODE,
    FOOTER,
    FOOTNOTE,
    FORMULA,
    HEADER,
    HEADINGS,
    LIST_ITEM,
    PICTURE,
    SECTION_HEADER,
    TABLE,
    TEXT,
    TITLE,
    Box,
    Element,
    around,
    line_as_markdown,
)
from fastdeploy_vl.models.deepseek_ocr import tidying
from fastdeploy_vl.models.deepseek_ocr.references import (
    Reference,
    Span,
    names_category,
    references_in,
    without_stray_markers,
)
from fastdeploy_vl.models.recipe import Answer

_CATEGORIES = {  # Any other label stands for text.
    **dict.fromkeys(("image", "figure", "chart"), PICTURE),
    **dict.fromkeys(("equation", "formula"), FORMULA),
    **dict.fromkeys(("image_caption", "table_caption", "figure_title"), CAPTION),
    **dict.fromkeys(("footnote", "image_footnote", "table_footnote"), FOOTNOTE),
    **dict.fromkeys(("footer", "page_number"), FOOTER),
    **dict.fromkeys(("table", "table_body"), TABLE),
    "header": HEADER,
    "text": TEXT,
    "title": TITLE,
    "sub_title": SECTION_HEADER,
}
_HEADING_MARKS = {TITLE: "#", SECTION_HEADER: "##"}
_ATTACHED = (CAPTION, FOOTNOTE)  # Their references may come between a table's and its content.

_TABLE_TAG_OR_FENCE = re.compile(r"<table[\s>]|</table>|```")
_SOLE_CODE_BLOCK = re.compile(r"```(?:(?!```).)*```", re.DOTALL)

_NO_LAYOUT = "the reply is plain text, not a layout"
_NO_BOX = "an element has no usable box"
_NOT_LOCATED = "the reply has no usable box"
_EMPTY_TABLE = "a table has no content"
_NO_CELLS = "a table has no cells, as when a server drops special tokens"


class Layout(NamedTuple):
    elements: list[Element]
    problems: list[str]  # This is empty for a clean reply.


class _Part(NamedTuple):
    """An HTML table, or the text between two."""

    span: Span
    is_table: bool


def read_layout(answer: Answer, frame: Box, *, is_crop: bool = False) -> Layout:
    """Reads a reply whose labels are categories. `frame` is the part of the page that the model saw."""
    references = references_in(answer.text, frame)
    # A list is split into an element for each item, and they all get the list's box. But a crop's elements,
    # and the last of an unfinished reply, are later compared with the ink in their boxes. So a list that
    # starts at or after this position in the reply stays one element.
    whole_lists_from = len(answer.text)
    if is_crop:
        whole_lists_from = 0
    elif answer.is_unfinished:
        whole_lists_from = _start_of_last_content(references, answer)

    reader = _Reader(answer, whole_lists_from)
    for reference in references:
        reader.add(reference)
    elements, problems = reader.finish()

    has_markers = len(references) > 1  # The first reference only holds the text before any marker.
    if elements and not has_markers:
        # The reply is a plain transcription, so its box is all that the model saw.
        return Layout([replace(element, box=frame) for element in elements], [_NO_LAYOUT, *problems])
    if any(element.box is None for element in elements):
        problems.append(_NO_BOX)
    return Layout(elements, problems)


def read_lines(answer: Answer, frame: Box) -> Layout:
    """Reads a reply to "OCR this image.", whose labels are the page's lines."""
    elements = []
    for reference in references_in(answer.text, frame):
        if reference.label:
            elements.append(_label_element(reference, answer))
        content = _text_of(reference.content, answer)
        if content:
            elements.append(Element(TEXT, content, _box_of(reference), answer.confidence(*reference.content)))
    lacks_box = any(element.box is None for element in elements)
    return Layout(elements, [_NO_BOX] if lacks_box else [])


def read_located(answer: Answer, frame: Box) -> Layout:
    """Reads a reply to "Locate <|ref|>...<|/ref|> in the image.". Each place that was found is an element."""
    elements = []
    for reference in references_in(answer.text, frame):
        label = _label_element(reference, answer)
        elements += [replace(label, box=box) for box in reference.boxes]
        content = _text_of(reference.content, answer)
        if content:
            elements.append(Element(TEXT, content, None, answer.confidence(*reference.content)))
    has_box = any(element.box for element in elements)
    return Layout(elements, [] if has_box else [_NOT_LOCATED])


class _Reader:
    """Pairs contents with references.

    Version 1 often gives the references of a table and of its caption first, and then the content of both.
    """

    def __init__(self, answer: Answer, whole_lists_from: int) -> None:
        self._answer = answer
        self._whole_lists_from = whole_lists_from  # Lists from this position in the reply on are not split.
        self._elements: list[Element] = []
        self._problems: list[str] = []
        self._waiting: list[Reference] = []  # These are a table's and its caption's, without content so far.

    def add(self, reference: Reference) -> None:
        """Adds the next reference's elements, or keeps it waiting if its content may come later."""
        category = _category_of(reference)
        if category not in _ATTACHED:
            self._give_up_waiting()
        if self._is_label_text(reference):
            self._elements.append(_label_element(reference, self._answer))

        if category == PICTURE:
            self._elements += [Element(PICTURE, "", box) for box in reference.boxes]
            # Without the label, any text after the picture is read as plain text.
            self._add_content([reference._replace(label="")])
        elif self._has_content(reference):
            self._add_content([*self._waiting, reference])
        elif category in (TABLE, *_ATTACHED):
            self._waiting.append(reference)

    def finish(self) -> Layout:
        self._give_up_waiting()
        return Layout(self._elements, list(dict.fromkeys(self._problems)))

    def _is_label_text(self, reference: Reference) -> bool:
        """Tells whether a label is some of the page's text, unlike "seal", or "table C1" before a table."""
        if names_category(reference.label):
            return False
        return not (_first_word(reference.label) in _CATEGORIES and self._has_content(reference))

    def _has_content(self, reference: Reference) -> bool:
        return bool(_text_of(reference.content, self._answer))

    def _give_up_waiting(self) -> None:
        if any(_category_of(reference) == TABLE for reference in self._waiting):
            self._problems.append(_EMPTY_TABLE)
        self._waiting = []

    def _add_content(self, group: Sequence[Reference]) -> None:
        """Shares the content of the group's last reference among them all."""
        last = group[-1]
        by_category = {_category_of(reference): reference for reference in group}
        parts = [
            part for part in _parts_of(last.content, self._answer.text) if _text_of(part.span, self._answer)
        ]
        has_table = any(part.is_table for part in parts)

        # Prose takes the category and box of its owner: the caption before a table, and the footnote after.
        owner = by_category.get(CAPTION, last) if has_table else last
        for part in parts:
            if part.is_table:
                self._add_table(part.span, by_category.get(TABLE, last))
                owner = by_category.get(FOOTNOTE, owner)
            else:
                self._add_prose(part.span, owner)

        # A table's content may yet come after its footnote's reference.
        if has_table or _category_of(last) == TABLE:
            self._waiting = []
        else:
            self._waiting = [each for each in group if _category_of(each) == TABLE]

    def _add_table(self, span: Span, reference: Reference) -> None:
        html = tidying.tidy_table(_text_of(span, self._answer))
        if "<tr" in html or "</td>" in html:
            self._append(TABLE, html, span, reference)
            return
        text = tidying.without_table_tags(html)
        self._problems.append(_NO_CELLS if text else _EMPTY_TABLE)
        self._append(TEXT, text, span, reference)

    def _add_prose(self, span: Span, reference: Reference) -> None:
        """Adds text that lies outside any table. Its form, such as a lone formula, may overrule its label."""
        text = _text_of(span, self._answer)
        category = _category_of(reference)
        latex = tidying.sole_formula(text)
        if latex is not None:
            self._append(FORMULA, latex, span, reference)
        elif category == FORMULA:
            self._append(FORMULA, tidying.without_delimiters(text), span, reference)
        elif _SOLE_CODE_BLOCK.fullmatch(text):
            self._append(CODE, text, span, reference)
        elif "</td>" in text and "`" not in text:
            self._append(TABLE, tidying.rows_as_table(text), span, reference)
        elif category in HEADINGS:
            heading, _, rest = tidying.tidy_prose(text).partition("\n\n")
            self._append(category, tidying.as_heading(heading, _HEADING_MARKS[category]), span, reference)
            self._append(TEXT, rest.strip(), span, reference)
        elif category == TEXT and tidying.is_section_heading(text):
            self._append(SECTION_HEADER, tidying.tidy_prose(text), span, reference)
        elif category == TEXT and reference.label:
            self._add_paragraphs(tidying.tidy_prose(text), span, reference)
        else:
            self._append(TEXT if category == TABLE else category, tidying.tidy_prose(text), span, reference)

    def _add_paragraphs(self, text: str, span: Span, reference: Reference) -> None:
        if span.start >= self._whole_lists_from:
            self._append(TEXT, tidying.with_literal_hash(text), span, reference)
            return
        for block in tidying.split_at_list_items(text):
            category = LIST_ITEM if tidying.is_list_item(block) else TEXT
            self._append(category, tidying.with_literal_hash(block), span, reference)

    def _append(self, category: str, text: str, span: Span, reference: Reference) -> None:
        if text:
            self._elements.append(Element(category, text, _box_of(reference), self._answer.confidence(*span)))


def _parts_of(content: Span, reply: str) -> Iterator[_Part]:
    """Cuts a content around its outermost HTML tables, except those in code. One may lack its end."""
    start = content.start
    depth = 0
    in_code = False
    for tag in _TABLE_TAG_OR_FENCE.finditer(reply, *content):
        if tag[0] == "```":
            in_code = not in_code and depth == 0
        elif in_code:
            continue
        elif tag[0] != "</table>":
            if depth == 0:
                yield _Part(Span(start, tag.start()), is_table=False)
                start = tag.start()
            depth += 1
        elif depth > 0:
            depth -= 1
            if depth == 0:
                yield _Part(Span(start, tag.end()), is_table=True)
                start = tag.end()
    yield _Part(Span(start, content.end), is_table=depth > 0)


def _start_of_last_content(references: Sequence[Reference], answer: Answer) -> int:
    starts = [reference.content.start for reference in references if _text_of(reference.content, answer)]
    return max(starts, default=0)


def _label_element(reference: Reference, answer: Answer) -> Element:
    """Makes an element of a label that is itself the page's text."""
    confidence = answer.confidence(*reference.label_span)
    return Element(TEXT, line_as_markdown(reference.label), _box_of(reference), confidence)


def _category_of(reference: Reference) -> str:
    return _CATEGORIES.get(_first_word(reference.label), TEXT)


def _first_word(label: str) -> str:
    return label.partition(" ")[0]


def _box_of(reference: Reference) -> Box | None:
    return around(reference.boxes) if reference.boxes else None


def _text_of(span: Span, answer: Answer) -> str:
    return without_stray_markers(answer.text[span.start : span.end]).strip()
