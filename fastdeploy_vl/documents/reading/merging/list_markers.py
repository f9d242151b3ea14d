"""Tells from the print whether a paragraph is a list's item, and gives its Markdown marker."""

import re
from collections.abc import Sequence

from fastdeploy_vl.core.elements import LIST_ITEM, Element
from fastdeploy_vl.documents.reading.flow import ENUMERATOR
from fastdeploy_vl.documents.reading.ink.finding import Ink
from fastdeploy_vl.documents.reading.lines import BULLETS, EMPTY_BOXES, TICKED_BOXES, Line, words_in
from fastdeploy_vl.documents.reading.merging.spans import Span

_BULLET_REACH = 2.5  # A drawn bullet lies within this many ems before its line.
_MARKDOWN_NUMBER = re.compile(r"\d{1,9}[.)]")
_BARE_NUMBER = re.compile(r"\d{1,3}(?:\.\d{1,3})*\.?")
_TASK_MARKER = re.compile(r"- \[[ x]\] ")
_BOXES = set(EMPTY_BOXES + TICKED_BOXES)
_DASHES = set("-\u2010\u2013\u2014\u2212")
_ALSO_SIGNS = _DASHES | set("*\u2217")  # These are bullets only where the model saw a list.
_TICKS = set("✓✔")
_FILLED_AND_HOLLOW = ("●○", "●❍", "■□", "◆◇")  # Side by side or in one column, these show what was chosen.


class ListMarkers:
    """The markers of one page."""

    def __init__(self, lines: Sequence[Line], ink: Ink) -> None:
        self._ink = ink
        self._meaningful = _TICKS | _signs_of_choice(lines)

    def split(self, read: Element, spans: Sequence[Span]) -> tuple[str, Sequence[Span]]:
        """Gives the Markdown marker, if something printed makes this an item, and the text after it."""
        first, *rest = spans
        if not rest or first.is_math:
            return "", spans
        sign = first.text
        is_read_as_item = read.category == LIST_ITEM or bool(_TASK_MARKER.match(read.text))
        # Several boxes in one paragraph are choices, which keep their signs.
        has_more_choices = any(span.text in _BOXES | self._meaningful for span in rest)

        if sign in self._meaningful:
            return ("" if has_more_choices else "- "), spans
        if sign in _BOXES:
            if has_more_choices:
                return "", spans
            return ("- [x] " if sign in TICKED_BOXES else "- [ ] "), rest
        if (
            sign in _DASHES
            and rest[0].text[0].isdigit()
            and not any(map(str.isalpha, "".join(span.text for span in rest)))
        ):
            return "", spans  # It may be a minus.
        if sign in set(BULLETS) and (is_read_as_item or sign not in _ALSO_SIGNS):
            return "- ", rest
        return self._split_item(spans) if is_read_as_item else ("", spans)

    def _split_item(self, spans: Sequence[Span]) -> tuple[str, Sequence[Span]]:
        """Handles what the model read as an item, and what begins with no known bullet."""
        first, *rest = spans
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
        if line.is_right_to_left:
            return not self._ink.is_bare((right, top, right + reach, bottom))
        return not self._ink.is_bare((left - reach, top, left, bottom))


def _signs_of_choice(lines: Sequence[Line]) -> set[str]:
    """Gives the filled and hollow signs that stand in one row or column. A nested list indents its own."""
    words = words_in(lines)
    signs: set[str] = set()
    for pair in _FILLED_AND_HOLLOW:
        filled, hollow = ([word for word in words if word.text == sign] for sign in pair)
        for one in filled:
            offsets = (
                min(abs(one.box[0] - other.box[0]), abs(one.box[3] - other.box[3])) for other in hollow
            )
            if min(offsets, default=one.size) < one.size / 2:
                signs.update(pair)
    return signs
