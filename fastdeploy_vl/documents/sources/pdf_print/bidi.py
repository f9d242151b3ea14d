"""Puts a line with Hebrew or Arabic into the order in which it is read.

A PDF has glyphs as they stand on the page, so this undoes Unicode's bidirectional algorithm. Libraries only
run it forwards.
"""

import re
import unicodedata
from typing import TypeAlias

from fastdeploy_vl.documents.sources.pdf_print.glyphs import Glyph

Item: TypeAlias = Glyph | None  # None is a space.

# A line is matched as a string with one letter for each item: R and L are letters of either direction, D is
# a digit, S a separator within numbers, T a sign such as % or $, and N anything else. M is a plus or a minus,
# which stays before its number on whichever side it is printed.
_KINDS = {"R": "R", "AL": "R", "L": "L", "EN": "D", "AN": "D", "CS": "S", "ES": "M", "ET": "T"}
_NUMBER = "(?:(?<![RLD])M)?T*D+(?:[SM]D+)*T*"
# Latin words keep their order with all that stands between them, and with the numbers that follow them.
_LEFT_TO_RIGHT = re.compile(f"(?:{_NUMBER})?L(?:[^R]*[LD]T*)?|{_NUMBER}")
_RIGHT_TO_LEFT = re.compile("R(?:[^L]*R)?")
_ONLY_NUMBER = re.compile(_NUMBER)

_OPENING = "([{«"
_CLOSING = ")]}»"
# PDFium and PDF writers each may or may not mirror these, and their neighbours do not tell which is meant.
_UNTELLABLE = frozenset("<>≤≥")


def in_reading_order(items: list[Item], page_is_right_to_left: bool) -> list[Item]:
    """Reorders a line that is given from left to right."""
    kinds = _kinds_of(items)
    if "R" not in kinds:
        return items

    if _is_right_to_left(kinds, page_is_right_to_left):
        ordered = _reversed_around(items, _LEFT_TO_RIGHT)
    else:
        ordered = list(items)
        for stretch in _RIGHT_TO_LEFT.finditer(kinds):
            part = slice(*stretch.span())
            ordered[part] = _reversed_around(items[part], _ONLY_NUMBER)
    _face_brackets(ordered)
    return ordered


def is_mostly_right_to_left(glyphs: list[Glyph]) -> bool:
    kinds = _kinds_of(list(glyphs))
    return kinds.count("R") > kinds.count("L")


def _kinds_of(items: list[Item]) -> str:
    return "".join(
        _KINDS.get(unicodedata.bidirectional(item.text[0]), "N") if item else "N" for item in items
    )


def _is_right_to_left(kinds: str, page_is_right_to_left: bool) -> bool:
    """Gives a line's own direction if it has that at both ends, and otherwise the page's."""
    letters = re.sub("[^RL]", "", kinds)
    if letters[0] == letters[-1] == "R":
        return True
    return page_is_right_to_left or letters.count("R") > letters.count("L")


def _reversed_around(items: list[Item], kept: re.Pattern[str]) -> list[Item]:
    """Reverses the items, but keeps the order within each stretch that matches."""
    ordered = list(items)
    for stretch in kept.finditer(_kinds_of(items)):
        part = slice(*stretch.span())
        ordered[part] = items[part][::-1]
    return ordered[::-1]


def _face_brackets(items: list[Item]) -> None:
    """Makes each bracket open or close as its neighbours say, since its own character may be mirrored."""
    open_count = 0
    for before, glyph, after in zip([None, *items], items, [*items[1:], None], strict=False):
        if glyph is None:
            continue
        if glyph.text in _UNTELLABLE:
            glyph.sound = False
        if len(glyph.text) > 1 or glyph.text not in _OPENING + _CLOSING:
            continue
        follows_text = before is not None and before.text not in _OPENING
        precedes_word = after is not None and after.text[0].isalnum()
        if follows_text == precedes_word:
            opens = open_count == 0 or (before is None and after is not None and after.text not in ".,;:")
        else:
            opens = precedes_word
        kind = (_OPENING + _CLOSING).index(glyph.text) % len(_OPENING)
        glyph.text = _OPENING[kind] if opens else _CLOSING[kind]
        open_count = open_count + 1 if opens else max(open_count - 1, 0)
