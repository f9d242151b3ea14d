"""Writes paragraphs, headings, list items and code from their printed lines."""

import re
from collections.abc import Sequence
from dataclasses import replace

from fastdeploy_vl.core.elements import (
    CODE,
    FOOTNOTE,
    FORMULA,
    HEADINGS,
    LIST_ITEM,
    TEXT,
    Element,
    Typeset,
    around,
)
from fastdeploy_vl.documents.reading.flow import Flow, has_bullet
from fastdeploy_vl.documents.reading.footnotes import Footnotes
from fastdeploy_vl.documents.reading.ink.finding import Ink
from fastdeploy_vl.documents.reading.letters import element_stretches
from fastdeploy_vl.documents.reading.lines import (
    Line,
    box_of,
    is_filler,
    looks_like_math,
    words_in,
)
from fastdeploy_vl.documents.reading.merging.code_writing import CODE_SIGNS, code_block, is_code
from fastdeploy_vl.documents.reading.merging.inline import Styles, markdown_of, styles_that_stand_out
from fastdeploy_vl.documents.reading.merging.inline_math import latex_of
from fastdeploy_vl.documents.reading.merging.list_markers import ListMarkers
from fastdeploy_vl.documents.reading.merging.spans import Span, plain_text_of
from fastdeploy_vl.documents.reading.merging.spare_ink import SpareInk
from fastdeploy_vl.documents.reading.merging.spelling import spelled
from fastdeploy_vl.documents.reading.merging.typeset import outline_depth, typeset_of
from fastdeploy_vl.documents.sources.printed import Printed, Shift

_WORD = re.compile(r"[^\W\d_]{3}")
_BLOCK_START = re.compile(r"^(?=[#>]|[-+] |[-=]+$)", re.MULTILINE)
_NUMBER_AT_LINE_START = re.compile(r"\n(?=\d+[.)] )")  # Markdown would begin a list here.
_HEADING_MARKS = re.compile(r"#{1,6} ")


class ProseWriter:
    """Writes the prose of one page."""

    def __init__(self, printed: Printed, lines: Sequence[Line], flow: Flow, ink: Ink) -> None:
        self._printed = printed
        self._flow = flow
        self._markers = ListMarkers(lines, ink)
        self._footnotes = Footnotes(lines, printed.rules)
        self._styles = styles_that_stand_out(words_in(lines))

    def write(self, read: Element, lines: Sequence[Line], spare_ink: SpareInk) -> list[Element]:
        """Gives one element, or several if the model ran printed paragraphs or items together."""
        spans = spelled(lines, element_stretches(read), spare_ink.between)
        typeset = typeset_of(spans, self._printed)
        if is_code(read, lines, self._styles.code):
            typeset = replace(typeset, broken_words=())
            return [Element(CODE, code_block(read, lines), box_of(lines), read.confidence, typeset=typeset)]
        if not read.text and len(lines) == 1 and looks_like_math(lines) and not _WORD.search(lines[0].text):
            return [Element(FORMULA, latex_of(spans), lines[0].box, typeset=typeset)]

        parts = [spans] if read.category in HEADINGS else self._paragraphs(spans)
        elements = [self._element(read, part) for part in parts]
        if spare_ink.used and elements[-1].box:
            elements[-1] = replace(elements[-1], box=around([elements[-1].box, *spare_ink.used]))
        return elements

    def _paragraphs(self, spans: Sequence[Span]) -> list[list[Span]]:
        paragraphs: list[list[Span]] = [[]]
        row: list[Line] = []
        for span in spans:
            line = span.line
            if line and line not in row:
                if row and line.middle - row[-1].middle > line.size / 2:
                    if self._ends_paragraph(row, line):
                        paragraphs.append([])
                    row = []
                row.append(line)
            paragraphs[-1].append(span)
        return paragraphs

    def _ends_paragraph(self, row: Sequence[Line], lower: Line) -> bool:
        upper = row[-1]
        is_item = has_bullet(lower) and not self._is_dash_in_sentence(upper, lower)
        words = words_in(row)
        ends_entry_of_contents = len(words) > 2 and is_filler(words[-2]) and words[-1].text.isalnum()
        return is_item or ends_entry_of_contents or self._flow.stands_apart(upper, lower)

    def _is_dash_in_sentence(self, upper: Line, lower: Line) -> bool:
        """Tells a dash or a minus that happens to begin a line from a list's bullet."""
        is_flush = abs(lower.box[0] - upper.box[0]) < lower.size / 2
        is_dash = lower.words[0].text in "-\u2013\u2014\u2212"
        return is_dash and is_flush and not has_bullet(upper) and self._flow.is_full(upper, lower)

    def _element(self, read: Element, spans: Sequence[Span]) -> Element:
        lines = list(dict.fromkeys(span.line for span in spans if span.line))
        typeset = typeset_of(spans, self._printed)
        category = TEXT if read.category == CODE else read.category
        if category in (TEXT, LIST_ITEM) and lines and self._footnotes.begins_with(lines[0]):
            category = FOOTNOTE
        styles = self._styles_of(category, spans, typeset)

        if category in HEADINGS:
            marks = _HEADING_MARKS.match(read.text)
            text = (marks[0] if marks else "## ") + " ".join(markdown_of(spans, styles).split())
            typeset = replace(typeset, outline_depth=outline_depth(plain_text_of(spans), self._printed))
        elif category in (TEXT, LIST_ITEM):
            marker, rest = self._markers.split(read, spans)
            category = LIST_ITEM if marker else TEXT
            text = marker + _paragraph_markdown(rest, styles)
        else:
            text = _paragraph_markdown(
                _with_space_after_mark(spans) if category == FOOTNOTE else spans, styles
            )

        box = box_of(lines) if lines else read.box
        doubt = (
            "its math differs from the printed characters" if any(span.is_doubted for span in spans) else ""
        )
        return Element(category, text, box, read.confidence, doubt, typeset)

    def _styles_of(self, category: str, spans: Sequence[Span], typeset: Typeset) -> Styles:
        """Leaves out the styles that a whole heading or caption has, as they stress nothing."""
        styles = self._styles
        is_all_fixed_pitch = all(span.word.fixed_pitch for span in spans if span.word)
        if is_all_fixed_pitch and not CODE_SIGNS.search(plain_text_of(spans)):
            styles = replace(styles, code=False)
        if category in (TEXT, LIST_ITEM):
            return styles
        if typeset.bold or category in HEADINGS:
            styles = replace(styles, bold=False)
        return replace(styles, italic=False) if typeset.italic else styles


def _paragraph_markdown(spans: Sequence[Span], styles: Styles) -> str:
    """Writes a paragraph such that none of its lines begins another kind of block."""
    text = _NUMBER_AT_LINE_START.sub(" ", markdown_of(spans, styles))
    return _BLOCK_START.sub(r"\\", text)


def _with_space_after_mark(spans: Sequence[Span]) -> list[Span]:
    """Sets a footnote's text apart from its raised mark."""
    spaced = list(spans)
    for index, span in enumerate(spans):
        if not (span.word and span.word.shift is Shift.RAISED):
            spaced[index] = replace(span, space=" ")
            break
    return spaced
