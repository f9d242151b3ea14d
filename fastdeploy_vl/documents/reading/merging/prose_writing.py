"""Writes paragraphs, headings, list items and code from their printed lines."""

import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fastdeploy_vl.core.elements import (
    CODE,
    FOOTNOTE,
    FORMULA,
    HEADINGS,
    LIST_ITEM,
    TEXT,
    Element,
    around,
    size_of,
)
from fastdeploy_vl.documents.reading.flow import ENUMERATOR, Flow, has_bullet
from fastdeploy_vl.documents.reading.ink.finding import Ink
from fastdeploy_vl.documents.reading.letters import element_stretches
from fastdeploy_vl.documents.reading.lines import (
    BULLETS,
    EMPTY_BOXES,
    TICKED_BOXES,
    Line,
    body_size_of,
    box_of,
    looks_like_math,
    text_rows,
    words_in,
)
from fastdeploy_vl.documents.reading.merging.inline import markdown_of, styles_that_stand_out
from fastdeploy_vl.documents.reading.merging.inline_math import latex_of
from fastdeploy_vl.documents.reading.merging.spans import Span, plain_text_of
from fastdeploy_vl.documents.reading.merging.spare_ink import SpareInk
from fastdeploy_vl.documents.reading.merging.spelling import spelled
from fastdeploy_vl.documents.reading.merging.typeset import outline_depth, typeset_of
from fastdeploy_vl.documents.sources.printed import Printed, Shift

_BULLET_REACH = 2.5  # A drawn bullet lies within this many ems before its line.
_TYPEWRITER_PITCH = 0.6  # A letter of fixed pitch is usually this many ems wide.
_MARKDOWN_NUMBER = re.compile(r"\d{1,9}[.)]")
_BARE_NUMBER = re.compile(r"\d{1,3}(?:\.\d{1,3})*\.?")
_ALSO_SIGNS = "*-\u2010\u2013\u2014\u2212\u2217"  # These are bullets only where the model saw a list.
_CODE_SIGNS = re.compile(
    r"[\\{}<>=_$#;]|\w\(|--\w"
)  # Typewriter type without these is a form's entry, or a design.
_WORD = re.compile(r"[^\W\d_]{3}")
_BLOCK_START = re.compile(r"^(?=[#>]|[-+] |[-=]+$)", re.MULTILINE)
_HEADING_MARKS = re.compile(r"#{1,6} ")
_TASK_MARKER = re.compile(r"- \[[ x]\] ")
_FENCE_LANGUAGE = re.compile(r"```([\w+#.-]*)")


class ProseWriter:
    """Writes the prose of one page."""

    def __init__(self, printed: Printed, lines: Sequence[Line], flow: Flow, ink: Ink) -> None:
        self._printed = printed
        self._flow = flow
        self._ink = ink
        self._body_size = body_size_of(lines)
        self._styles = styles_that_stand_out(words_in(lines))

    def write(self, read: Element, lines: Sequence[Line], spare_ink: SpareInk) -> list[Element]:
        """Gives one element, or several if the model ran printed paragraphs or items together."""
        if self._is_code(read, lines):
            return [self._code(read, lines)]
        spans = spelled(lines, element_stretches(read), spare_ink.between)
        if not read.text and len(lines) == 1 and looks_like_math(lines) and not _WORD.search(lines[0].text):
            return [
                Element(
                    FORMULA,
                    latex_of(spans),
                    lines[0].box,
                    typeset=typeset_of(spans, self._printed),
                )
            ]

        parts = [spans] if read.category in HEADINGS else self._paragraphs(spans)
        elements = [self._element(read, part) for part in parts]
        if spare_ink.used and elements[-1].box:
            elements[-1] = replace(elements[-1], box=around([elements[-1].box, *spare_ink.used]))
        return elements

    def _paragraphs(self, spans: Sequence[Span]) -> list[list[Span]]:
        paragraphs: list[list[Span]] = [[]]
        last_line = None
        for span in spans:
            if span.line and last_line and span.line is not last_line:
                is_new_row = span.line.middle - last_line.middle > span.line.size / 2
                is_item = (
                    is_new_row
                    and has_bullet(span.line)
                    and not self._is_dash_in_sentence(last_line, span.line)
                )
                if is_item or self._flow.stands_apart(last_line, span.line):
                    paragraphs.append([])
            paragraphs[-1].append(span)
            last_line = span.line or last_line
        return paragraphs

    def _is_dash_in_sentence(self, upper: Line, lower: Line) -> bool:
        """Tells a dash or a minus that happens to begin a line from a list's bullet."""
        is_flush = abs(lower.box[0] - upper.box[0]) < lower.size / 2
        is_dash = lower.words[0].text in "-\u2013\u2014\u2212"
        return is_dash and is_flush and not has_bullet(upper) and self._flow.is_full(upper, lower)

    def _element(self, read: Element, spans: Sequence[Span]) -> Element:
        lines = list(dict.fromkeys(span.line for span in spans if span.line))
        typeset = typeset_of(spans, self._printed)
        is_all_fixed_pitch = all(word.fixed_pitch for word in words_in(lines))
        is_design = is_all_fixed_pitch and not _CODE_SIGNS.search(plain_text_of(spans))
        styles = replace(self._styles, code=self._styles.code and not is_design)
        category = TEXT if read.category == CODE else read.category

        if category in (TEXT, LIST_ITEM) and self._is_footnote(lines):
            category = FOOTNOTE
        if category == FOOTNOTE:
            spans = _with_space_after_mark(spans)

        if category in HEADINGS:
            marks = _HEADING_MARKS.match(read.text)
            text = markdown_of(
                spans, replace(styles, bold=False, italic=styles.italic and not typeset.italic)
            )
            text = (marks[0] if marks else "## ") + " ".join(text.split())
            typeset = replace(typeset, outline_depth=outline_depth(plain_text_of(spans), self._printed))
        else:
            marker, rest = self._list_marker(read, spans) if category in (TEXT, LIST_ITEM) else ("", spans)
            if category not in (TEXT, LIST_ITEM):
                styles = replace(
                    styles, bold=styles.bold and not typeset.bold, italic=styles.italic and not typeset.italic
                )
            text = marker + _BLOCK_START.sub(r"\\", markdown_of(rest, styles))
            if marker:
                category = LIST_ITEM
            elif category == LIST_ITEM:
                category = TEXT
        return Element(category, text, box_of(lines) if lines else read.box, read.confidence, typeset=typeset)

    def _is_footnote(self, lines: Sequence[Line]) -> bool:
        """Tells a footnote by its raised mark, and by type no larger than the body's."""
        return bool(lines) and lines[0].words[0].shift is Shift.RAISED and lines[0].size <= self._body_size

    def _list_marker(self, read: Element, spans: Sequence[Span]) -> tuple[str, Sequence[Span]]:
        """Gives the Markdown marker, if something printed makes this an item, and the other spans."""
        first, *rest = spans
        if not rest or first.is_math:
            return "", spans
        is_read_as_item = read.category == LIST_ITEM or _TASK_MARKER.match(read.text)
        if first.text in EMPTY_BOXES + TICKED_BOXES and len(first.text) == 1:
            # Several boxes on a line are choices, which keep their signs.
            if any(span.text in set(EMPTY_BOXES + TICKED_BOXES) for span in rest):
                return "", spans
            return ("- [x] " if first.text in TICKED_BOXES else "- [ ] "), rest
        if _is_bullet(first, rest[0]) and (is_read_as_item or first.text not in _ALSO_SIGNS):
            return "- ", rest
        if not is_read_as_item:
            return "", spans
        if first.is_unreadable and len(first.text) == 1:
            return "- ", rest
        if _MARKDOWN_NUMBER.fullmatch(first.text) and rest[0].space:
            return f"{first.text} ", rest
        is_enumerator = ENUMERATOR.fullmatch(first.text) or _BARE_NUMBER.fullmatch(first.text)
        if is_enumerator or (first.line and self._has_drawn_bullet(first.line)):
            return "- ", spans
        return "", spans

    def _has_drawn_bullet(self, line: Line) -> bool:
        left, top, right, bottom = line.box
        reach = round(_BULLET_REACH * line.size)
        before = (
            (right, top, right + reach, bottom)
            if line.is_right_to_left
            else (left - reach, top, left, bottom)
        )
        return not self._ink.is_bare(before)

    def _is_code(self, read: Element, lines: Sequence[Line]) -> bool:
        words = words_in(lines)
        if not all(word.sound for word in words) or read.category not in (CODE, TEXT):
            return False
        is_fixed_pitch = all(word.fixed_pitch for word in words)
        has_several_rows = len(text_rows(lines)) > 1
        if read.category == CODE:
            return is_fixed_pitch or (has_several_rows and not has_bullet(lines[0]))
        has_code_signs = any(_CODE_SIGNS.search(line.text) for line in lines)
        return is_fixed_pitch and has_several_rows and has_code_signs and self._styles.code

    def _code(self, read: Element, lines: Sequence[Line]) -> Element:
        """Writes a fenced block with the printed indentation and blank lines."""
        language = _FENCE_LANGUAGE.match(read.text)
        code = "\n".join(_code_lines(lines))
        typeset = typeset_of([Span(word.text, word=word) for word in words_in(lines)], self._printed)
        text = f"```{language[1] if language else ''}\n{code}\n```"
        return Element(CODE, text, box_of(lines), read.confidence, typeset=typeset)


def _with_space_after_mark(spans: Sequence[Span]) -> list[Span]:
    """Sets a footnote's text apart from its raised mark."""
    spaced = list(spans)
    for index, span in enumerate(spans):
        if not (span.word and span.word.shift is Shift.RAISED):
            spaced[index] = replace(span, space=" ")
            break
    return spaced


def _is_bullet(first: Span, second: Span) -> bool:
    is_sign_of_number = first.text in "-\u2013\u2212" and second.text[0].isdigit() and not second.space
    return len(first.text) == 1 and first.text in BULLETS and not is_sign_of_number


def _code_lines(lines: Sequence[Line]) -> Iterator[str]:
    rows = text_rows(lines)
    margin = box_of(lines)[0]
    letter_width = _letter_width(lines)
    pitches = [lower[0].baseline - upper[0].baseline for upper, lower in itertools.pairwise(rows)]
    usual_pitch = max(statistics.median_low(pitches or [0]), lines[0].size)

    for row, pitch in zip(rows, [0, *pitches], strict=True):
        if round(pitch / usual_pitch) > 1:
            yield ""
        text = " " * round((row[0].box[0] - margin) / letter_width) + row[0].text
        for line in row[1:]:
            column = round((line.box[0] - margin) / letter_width)
            text = f"{text} ".ljust(column) + line.text
        yield text


def _letter_width(lines: Sequence[Line]) -> float:
    longest = max(lines, key=lambda line: len(line.text))
    if len(longest.text) < 10:
        return _TYPEWRITER_PITCH * longest.size
    return max(size_of(longest.box)[0] / len(longest.text), 1)
