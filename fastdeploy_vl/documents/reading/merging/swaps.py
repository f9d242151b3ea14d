"""Finds single characters that a font maps wrongly, such as `¼` for `=`, by what the model reads there."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from fastdeploy_vl.core.elements import CHART, FORMULA, PICTURE, Element
from fastdeploy_vl.documents.reading.letters import element_stretches, folded
from fastdeploy_vl.documents.reading.lines import Line, words_in
from fastdeploy_vl.documents.reading.merging.ordering import in_reading_order
from fastdeploy_vl.documents.reading.merging.placing import Placement
from fastdeploy_vl.documents.sources.printed import Word

_MIN_WORDS = 3  # The model must read one letter as another in this many different words.
_MIN_ANCHOR = 3  # This many characters agree on each side of one that was read otherwise.
_LAST_CODE = "\u00ff"  # A glyph without a proper map is taken for the Latin character with its code.
_SIGNS = "=+-<>≤≥±×°"  # noqa: RUF001
# A model confuses the characters of each group, so that says nothing against the font.
_LOOK_ALIKES = ("0oο°", "1il|", "5s", "x×χ", "aα", "pρ", "vν", "kκ", "wω", "yγ", "uυμ")  # noqa: RUF001


class Swap(NamedTuple):
    """The model read one character where the PDF has another."""

    font: str
    printed: str
    read: str

    def spoils(self, word: Word) -> bool:
        return word.font == self.font and self.printed in _comparable(word.text)


def wrong_characters(placement: Placement) -> Iterator[Swap]:
    """Yields each swap that is better explained by the font than by a misreading."""
    tally = _Tally()
    for index, element in enumerate(placement.elements):
        lines = placement.lines_of(index)
        if lines and element.category not in (FORMULA, PICTURE, CHART):
            tally.add(element, in_reading_order(lines, element, placement.matches.positions, placement.flow))

    words = words_in(placement.lines)
    in_use = {(word.font, character) for word in words for character in _comparable(word.text)}
    for swap, texts in tally.swaps.items():
        if _is_sign(swap.read):
            # A font of signs may give each the code of a letter, and has no real such letter.
            is_wrong = swap.printed.isalnum() and (swap.font, swap.printed) not in tally.confirmed
        else:
            # A letter that is mapped to another never occurs in the font's text.
            is_missing = swap.read.isascii() and swap.read.isalnum() and (swap.font, swap.read) not in in_use
            is_wrong = is_missing and len(texts) >= _MIN_WORDS
        if is_wrong:
            yield swap


class _Tally:
    """Counts each font's characters that the model read alike, and each lone one read otherwise."""

    def __init__(self) -> None:
        self.confirmed: set[tuple[str, str]] = set()
        self.swaps: dict[Swap, set[str]] = defaultdict(set)  # The values are the words that have the swap.

    def add(self, element: Element, lines: Sequence[Line]) -> None:
        sound = [word for word in words_in(lines) if word.sound]
        printed = [(character, word) for word in sound for character in _comparable(word.text)]
        read = _comparable("".join(stretch.characters for stretch in element_stretches(element)))
        edits = list(Levenshtein.opcodes("".join(character for character, _ in printed), read))
        for index, edit in enumerate(edits):
            own = printed[edit.src_start : edit.src_end]
            neighbours = [*edits[max(index - 1, 0) : index], *edits[index + 1 : index + 2]]
            anchors = [each.src_end - each.src_start if each.tag == "equal" else 0 for each in neighbours]
            if edit.tag == "equal":
                self.confirmed.update((word.font, character) for character, word in own)
            elif edit.tag == "replace" and len(own) == 1 and min(anchors, default=0) >= _MIN_ANCHOR:
                [(character, word)] = own
                self._add_swap(Swap(word.font, character, read[edit.dest_start]), word)

    def _add_swap(self, swap: Swap, word: Word) -> None:
        look_alike = any(swap.printed in group and swap.read in group for group in _LOOK_ALIKES)
        if swap.printed <= _LAST_CODE and not look_alike:
            self.swaps[swap].add(word.text)


def _is_sign(character: str) -> bool:
    return character in _SIGNS or unicodedata.name(character, "").startswith("GREEK")


def _comparable(text: str) -> str:
    """Folds each character to one, and drops the spaces."""
    characters = []
    for character in "".join(text.split()):
        plain = folded(character)
        characters.append(plain if len(plain) == 1 else character)
    return "".join(characters)
