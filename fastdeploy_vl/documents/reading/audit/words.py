"""Checks that the result has each printed word once, signs included, and no word that is not printed.

Each word of the PDF is crossed off the text of an element. A word that cannot be crossed off is lacking, and
text that is left at the end was added. Only sound words, whose characters can be trusted, are looked for.
"""

import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fastdeploy_vl.core.elements import CHART, FORMULA, PICTURE, TABLE, Box, Element, expand
from fastdeploy_vl.documents.reading.ink.finding import Ink
from fastdeploy_vl.documents.reading.letters import element_stretches, folded, letters_of
from fastdeploy_vl.documents.reading.lines import (
    BULLETS,
    EMPTY_BOXES,
    TICKED_BOXES,
    Line,
    is_filler,
    lies_in,
    words_in,
)
from fastdeploy_vl.documents.sources.printed import Word

_BOX_SLACK = 4  # A box may miss its words by this many pixels.
_MAX_LETTERS_PER_GLYPH = 3  # A ligature has this many.
_MARKERS = set(BULLETS + EMPTY_BOXES + TICKED_BOXES)
# Unlike other punctuation, these signs change what a number means.
_SIGNS_OF_VALUE = re.compile(r"[-+±%$€£¥<>≤≥=]")


class Difference(NamedTuple):
    """How one element's text differs from the PDF's words."""

    element: int | None  # This is its index, or None for lacking words that lie in no element's box.
    lacking: list[str]
    added: list[str]


def word_differences(elements: Sequence[Element], lines: Sequence[Line], ink: Ink) -> list[Difference]:
    """Gives the lacking and added words of each element that has any."""
    figures = [each.box for each in elements if each.category in (PICTURE, CHART, FORMULA) and each.box]
    texts = {
        index: _Text(each)
        for index, each in enumerate(elements)
        if each.category not in (PICTURE, CHART, FORMULA)
    }
    # The result may leave these out: bullets, checkboxes, leader dots, and words in figures and formulas.
    optional = {line.words[0] for line in lines if line.words[0].text in _MARKERS}
    optional |= {
        word
        for word in words_in(lines)
        if is_filler(word) or word.text == "." or any(lies_in(word.box, box) for box in figures)
    }

    # Each word is looked for in the elements at its place first, as a whole and then as part of a word.
    missing = sorted(
        (word for word in words_in(lines) if word.sound),
        key=lambda word: (word in optional, -len(word.text), word.hyphenated),
    )
    boxes = {index: elements[index].box for index in texts}
    padded_boxes = {index: box and expand(box, _BOX_SLACK) for index, box in boxes.items()}
    holders = {word: _holders_of(word, elements, padded_boxes) for word in missing}
    missing = [word for word in missing if not any(texts[index].take_whole(word) for index in holders[word])]
    # A broken word is closed up first, or one of its halves might be taken out of another word.
    for first, second in _broken_words(lines):
        are_missing = first in missing and second in missing
        if are_missing and any(texts[index].take_closed_up(first, second) for index in holders[first]):
            missing.remove(first)
            missing.remove(second)
    for take in (_Text.take_part, _Text.take_from_math):
        missing = [word for word in missing if not any(take(texts[index], word) for index in holders[word])]

    # Where boxes of prose overlap, two elements may have taken each other's words.
    prose = {index for index in texts if elements[index].category != TABLE}
    missing = [
        word
        for word in missing
        if word in optional
        or not (prose.issuperset(holders[word]) and any(texts[index].take_part(word) for index in prose))
    ]

    lacking: dict[int | None, list[str]] = {}
    for word in sorted(missing, key=lambda word: (word.line, word.box)):
        if word not in optional:
            lacking.setdefault(next(iter(holders[word]), None), []).append(word.text)

    differences = [Difference(None, lacking[None], [])] if None in lacking else []
    for index, text in texts.items():
        added = text.rest()
        if len(letters_of("".join(added))) < _room_without_words(elements[index], lines, ink):
            added = []
        if added or index in lacking:
            differences.append(Difference(index, lacking.get(index, []), added))
    return differences


class _Text:
    """The text of an element, from which the printed words are taken out one by one.

    Each `take_` method removes a word if it finds it, and tells whether it did.
    """

    def __init__(self, element: Element) -> None:
        stretches = element_stretches(element)
        plain = " ".join(stretch.characters for stretch in stretches if not stretch.latex)
        self._words = Counter(folded(plain).split())
        self._math = Counter(folded("".join(stretch.characters for stretch in stretches if stretch.latex)))
        # From the first `take_part` on, this string of the remaining words is used in place of `_words`.
        self._remainder: str | None = None

    def take_whole(self, word: Word) -> bool:
        return self._take(word.text)

    def take_closed_up(self, first: Word, second: Word) -> bool:
        """Finds the two halves of a word that a line's end broke."""
        return self._take(first.text.removesuffix("-") + second.text)

    def _take(self, spelling: str) -> bool:
        text = folded(spelling)
        if self._words[text] <= 0:
            return False
        self._words[text] -= 1
        return True

    def take_part(self, word: Word) -> bool:
        """Finds a word that is joined to its neighbour, as after a hyphen or in a script without spaces."""
        if self._remainder is None:
            self._remainder = " ".join(self._words.elements())
        spellings = [word.text, word.text.removesuffix("-")] if word.hyphenated else [word.text]
        for spelling in spellings:
            text = folded(spelling)
            if text in self._remainder:
                self._remainder = self._remainder.replace(text, " ", 1)
                return True
        return False

    def take_from_math(self, word: Word) -> bool:
        """Finds a word that is wholly or partly in math, by its letters, digits and signs of value."""
        if not self._math:
            return False
        remainder = self._remainder or ""
        math = self._math.copy()
        for character in folded(word.text):
            if math[character] > 0:
                math[character] -= 1
            elif character in remainder:
                remainder = remainder.replace(character, "", 1)
            elif character.isalnum() or _SIGNS_OF_VALUE.match(character):
                return False
        self._math = math
        self._remainder = remainder
        return True

    def rest(self) -> list[str]:
        """Gives what no printed word accounts for. Math may name its signs and letters in other ways."""
        words = list(self._words.elements()) if self._remainder is None else self._remainder.split()
        digits = "".join(character for character in self._math.elements() if character.isdigit())
        return [word for word in [*words, digits] if letters_of(word) or _SIGNS_OF_VALUE.search(word)]


def _broken_words(lines: Sequence[Line]) -> list[tuple[Word, Word]]:
    """Pairs each word that ends its line in a hyphen with the word that is drawn next."""
    ends = [(upper.words[-1], lower.words[0]) for upper, lower in itertools.pairwise(lines)]
    return [(first, second) for first, second in ends if first.hyphenated]


def _holders_of(word: Word, elements: Sequence[Element], padded_boxes: Mapping[int, Box | None]) -> list[int]:
    """Lists the elements that may have a word. One that is printed within a table must be in that table."""
    holders = [index for index, reach in padded_boxes.items() if reach is None or lies_in(word.box, reach)]
    tables = [index for index in holders if elements[index].category == TABLE and elements[index].typeset]
    return tables[:1] or holders


def _room_without_words(element: Element, lines: Sequence[Line], ink: Ink) -> float:
    """Gives the most letters that the model can have read from ink and from words that are not sound."""
    if element.box is None:
        return 0
    box = expand(element.box, _BOX_SLACK)
    unsound = [word for word in words_in(lines) if not word.sound and lies_in(word.box, box)]
    return ink.max_letters_in(box) + _MAX_LETTERS_PER_GLYPH * sum(len(word.text) for word in unsound)
