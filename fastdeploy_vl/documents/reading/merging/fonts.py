"""Lets the model's reading speak against a font whose characters look sound, but are mapped wrongly.

A wrong map and a script that the model cannot read look alike, so every dispute ends in a flag.
"""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from rapidfuzz import fuzz
from rapidfuzz.distance import Levenshtein

from fastdeploy_vl.core.elements import CHART, FORMULA, PICTURE, Element
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.documents.reading.draft import Draft, Sheet
from fastdeploy_vl.documents.reading.ink.crops import crop_of, with_margin
from fastdeploy_vl.documents.reading.letters import element_letters, element_stretches, folded, letters_of
from fastdeploy_vl.documents.reading.lines import Line, words_in
from fastdeploy_vl.documents.reading.merging.ordering import in_reading_order
from fastdeploy_vl.documents.reading.merging.placing import Placement
from fastdeploy_vl.documents.records import Cause, Check, Doubt
from fastdeploy_vl.documents.sources.printed import Word

_MIN_FONT_LETTERS = 20  # Fewer letters of a font do not show that its whole map is wrong.
_MAX_FOUND_SHARE = 0.2  # The model has found at most this share of the letters of a disputed font.
# A misreading shares at least this percentage of its letters with the text. By chance, about a third agree.
_MIN_MISREAD_SIMILARITY = 55
_MIN_SAME_SIMILARITY = 85  # Two readings that share this percentage say the same.
_MIN_SWAPS = 3  # The model must read one letter as another in this many different words.
_MIN_ANCHOR = 3  # This many characters agree on each side of one that was read otherwise.
_LAST_CODE = "\u00ff"  # A glyph without a proper map is taken for the Latin character with its code.
_LOOK_ALIKES = ("0o", "1il|", "5s", "x\u00d7")
_SIGNS = "=+<>\u2264\u2265\u00b1\u00d7\u00b0-"


class _Swap(NamedTuple):
    """The model read one character where the PDF has another."""

    font: str
    printed: str
    read: str


def distrust_wrong_fonts(draft: Draft) -> Draft:
    """Takes the words of a wrongly mapped font for unsound, so that the model's reading of them stays."""
    if not draft.lines:
        return draft
    placement = Placement(draft.elements, draft.lines, draft.page, draft.ink)
    wrong = _words_with_swaps(placement, draft)
    for lines in _disputed_fonts(placement, draft.lines):
        if _model_overrules(lines, draft):
            wrong.update(words_in(lines))

    if wrong:
        words = [replace(word, sound=False) if word in wrong else word for word in draft.page.words]
        draft.sheet = Sheet(replace(draft.page, printed=replace(draft.page.printed, words=words)))
    return draft


def _disputed_fonts(placement: Placement, lines: Sequence[Line]) -> Iterator[list[Line]]:
    """Yields the lines of each font where the model has read as much text, but hardly the same words."""
    readings: dict[Line, str] = {}
    anywhere = ""
    for index, element in enumerate(placement.elements):
        if element.category not in (FORMULA, PICTURE, CHART):
            own = placement.lines_of(index)
            readings.update(dict.fromkeys(own, placement.matches.unmatched[index]))
            if element.box is None:
                anywhere += placement.matches.unmatched[index]
    readings.update(dict.fromkeys(placement.leftovers, anywhere))

    by_font = defaultdict(list)
    for line in readings:
        [(font, _)] = Counter(word.font for word in line.words).most_common(1)
        by_font[font].append(line)

    for own in by_font.values():
        printed = "".join(line.letters for line in own)
        found = sum(len(letters_of(word.text)) for word in words_in(own) if word in placement.matches.readers)
        read = "".join(dict.fromkeys(readings[line] for line in own))
        length = max(len(printed), sum(len(word.text) for word in words_in(own)) // 2)
        if length < _MIN_FONT_LETTERS or found > _MAX_FOUND_SHARE * length or 2 * len(read) < length:
            continue
        if fuzz.ratio(printed, read) < _MIN_MISREAD_SIMILARITY:
            yield own


def _model_overrules(lines: Sequence[Line], draft: Draft) -> bool:
    """Has the model read the longest line once more. It is believed only if it says the same both times."""
    line = max(lines, key=lambda line: line.width)
    box = with_margin(line.box, line.size, draft.page.box)
    question = draft.recipe.second_question(draft.page, crop_of(box, np.array([line.box])))
    again = [element for reading in draft.read_again([question]) for element in reading.elements[:1]]
    text = " ".join(element.text for element in again)
    draft.checks.append(Check("second reading", box, "the PDF's text differs from the model's", text))

    letters = "".join(map(element_letters, again))
    if fuzz.ratio(letters, line.letters) >= _MIN_MISREAD_SIMILARITY:
        return False
    first = "".join(map(element_letters, draft.elements))
    is_as_long = 2 * len(letters) > len(line.text.replace(" ", ""))
    overrules = is_as_long and fuzz.partial_ratio(letters, first) >= _MIN_SAME_SIMILARITY
    taken = "the model's" if overrules else "the PDF's"
    message = f"the model does not read {brief(line.text)} where the PDF has it; {taken} text was taken for that font"
    draft.doubts.append(Doubt(Cause.WORDS, message))
    return overrules


def _words_with_swaps(placement: Placement, draft: Draft) -> set[Word]:
    """Finds the characters that the model never reads as the PDF has them, but always as one other."""
    confirmed: set[tuple[str, str]] = set()
    swaps: dict[_Swap, set[Word]] = defaultdict(set)
    for index, element in enumerate(placement.elements):
        lines = placement.lines_of(index)
        if lines and element.category not in (FORMULA, PICTURE, CHART):
            _compare_characters(
                element,
                in_reading_order(lines, element, placement.matches.positions, placement.flow),
                confirmed,
                swaps,
            )

    all_characters = {(word.font, character) for word in draft.page.words for character in folded(word.text)}
    wrong = set()
    for swap, words in swaps.items():
        font, printed, read = swap
        is_sign = (read in _SIGNS or "GREEK" in unicodedata.name(read, "")) and (
            printed.isalnum() or printed in "\u00bc"
        )
        is_missing_letter = read.isascii() and read.isalnum() and (font, read) not in all_characters
        is_frequent = len({word.text for word in words}) >= _MIN_SWAPS
        if (is_sign and (font, printed) not in confirmed) or (is_missing_letter and is_frequent):
            wrong |= {
                word for word in draft.page.words if word.font == font and printed in _comparable(word.text)
            }
            message = f"the PDF has {printed!r} where the model reads {read!r}, as in {brief(min(words, key=lambda word: word.box).text)}; the model's was taken"
            draft.doubts.append(Doubt(Cause.WORDS, message))
    return wrong


def _compare_characters(
    element: Element, lines: Sequence[Line], confirmed: set[tuple[str, str]], swaps: dict[_Swap, set[Word]]
) -> None:
    """Notes each font's characters that the model read alike, and each lone one that it read otherwise."""
    printed = [
        (character, word) for word in words_in(lines) if word.sound for character in _comparable(word.text)
    ]
    read = _comparable("".join(stretch.characters for stretch in element_stretches(element)))
    edits = list(Levenshtein.opcodes("".join(character for character, _ in printed), read))
    for index, edit in enumerate(edits):
        own = printed[edit.src_start : edit.src_end]
        if edit.tag == "equal":
            confirmed.update((word.font, character) for character, word in own)
            continue
        neighbours = [*edits[max(index - 1, 0) : index], *edits[index + 1 : index + 2]]
        is_anchored = all(
            each.tag == "equal" and each.src_end - each.src_start >= _MIN_ANCHOR for each in neighbours
        )
        if edit.tag == "replace" and len(own) == 1 and neighbours and is_anchored:
            [(character, word)] = own
            other = read[edit.dest_start]
            look_alike = any(character in group and other in group for group in _LOOK_ALIKES)
            if character <= _LAST_CODE and not look_alike:
                swaps[_Swap(word.font, character, other)].add(word)


def _comparable(text: str) -> str:
    """Folds each character to one, and drops the spaces."""
    characters = []
    for character in "".join(text.split()):
        plain = folded(character)
        characters.append(plain if len(plain) == 1 else character)
    return "".join(characters)
