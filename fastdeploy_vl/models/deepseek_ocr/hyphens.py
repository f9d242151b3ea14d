"""Removes the space that version 1 writes after every hyphen of some pages.

A wrong change is worse than a space that is left. So the whole reply must show the habit.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from fastdeploy_vl.core.elements import CODE, FORMULA, TABLE, Element
from fastdeploy_vl.models.deepseek_ocr.tidying import MATH_OR_CODE

_MIN_OPENED_HYPHENS = 2  # A single one may well be printed so.

_NOT_PROSE = (CODE, FORMULA, TABLE)
_CLOSED_HYPHEN = re.compile(r"\w-\w")
# These follow a suspended hyphen, as in "pre- and post-war", in the languages that have one.
_CONJUNCTIONS = (
    "and|or|nor|to|but|as|than|rather|versus|vs|through|und|oder|bzw|sowie|bis|als|wie|noch"
    "|en|of|och|og|eller|ja|tai|és|vagy|et|ou"
)
_OPENED_HYPHEN = re.compile(rf"\b(?P<before>\w+)- (?=\w)(?!(?:{_CONJUNCTIONS})[ ./])")
_MAX_SYMBOL_LETTERS = 2  # A chemical element or a blood group has this many, and only the first is a capital.


def with_closed_hyphens(elements: Sequence[Element]) -> list[Element]:
    """Closes the hyphens in a reply's prose, if several are open and none is closed."""
    texts = [element.text for element in elements if element.category not in _NOT_PROSE]
    prose = "\n".join(piece for text in texts for piece in MATH_OR_CODE.split(text)[0::2])
    opened = [hyphen for hyphen in _OPENED_HYPHEN.finditer(prose) if _is_word_or_number(hyphen["before"])]
    if len(opened) < _MIN_OPENED_HYPHENS or _CLOSED_HYPHEN.search(prose):
        return list(elements)
    return [element if element.category in _NOT_PROSE else _closed(element) for element in elements]


def _closed(element: Element) -> Element:
    pieces = MATH_OR_CODE.split(element.text)
    pieces[0::2] = [_OPENED_HYPHEN.sub(_without_space, piece) for piece in pieces[0::2]]
    return replace(element, text="".join(pieces))


def _without_space(hyphen: re.Match[str]) -> str:
    return hyphen[0].rstrip() if _is_word_or_number(hyphen["before"]) else hyphen[0]


def _is_word_or_number(text: str) -> bool:
    """Tells these from a symbol, after which the sign is a minus, as in "Cl- ions" or "grade A- students"."""
    if text.isdecimal():
        return True
    if not text.isalpha() or len(text) == 1:
        return False
    return text.islower() or (text.istitle() and len(text) > _MAX_SYMBOL_LETTERS)
