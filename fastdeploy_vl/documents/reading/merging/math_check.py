"""Judges the model's inline math by the characters that are printed in its place."""

import re
from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto

from rapidfuzz.distance import LCSseq

from fastdeploy_vl.documents.reading.letters import Stretch, folded
from fastdeploy_vl.documents.reading.merging.spans import Span
from fastdeploy_vl.documents.sources.printed import Shift

_SIGNS_OF_VALUE = "-+±%$€£¥<>≤≥=!"
# These set their parts above each other, which words on a line cannot show.
_STACKED = re.compile(r"\\(?:[dt]?frac|sqrt|binom|begin|overline|underline|sum|prod|int|hat|bar|tilde|vec)")
_NOT_EQUAL = re.compile(r"≠|\u0338\s*=|=\u0338")
_MERE_NUMBER_OR_MARK = re.compile(r"[\d\s.,]+|[\^_]\s*(?:\{[^{}\\]*\}|\w)")


class Verdict(Enum):
    RIGHT = auto()
    WRONG = auto()  # The printed characters are better.
    DOUBTFUL = auto()  # It differs, but the printed characters could not show the math either.


def judge_math(read: Sequence[Stretch], space_before: str, printed: Sequence[Span]) -> Verdict:
    """Judges some text with math in it, which the model read where these spans are printed."""
    formulas = [stretch.latex for stretch in read if stretch.latex]
    is_sound = not any(span.is_unreadable for span in printed)
    if is_sound and all(_MERE_NUMBER_OR_MARK.fullmatch(latex) for latex in formulas):
        # A mark of the model's counts only if it stands on a word, and the print shows none.
        has_shift = any(span.word and span.word.shift is not Shift.NONE for span in printed)
        is_loose = bool(read[0].latex and space_before)
        if has_shift or is_loose or not any(latex[0] in "^_" for latex in formulas):
            return Verdict.WRONG

    own = _telling_characters("".join(stretch.characters for stretch in read))
    sound = _telling_characters("".join(span.text for span in printed if not span.is_unreadable))
    shared = (Counter(own) & Counter(sound)).total()
    # An index and an exponent on one letter may be written in either order.
    has_both_shifts = any("^" in latex and "_" in latex for latex in formulas)
    in_order = shared if has_both_shifts else LCSseq.similarity(own, sound)

    is_flat = is_sound and not any(_STACKED.search(latex) for latex in formulas)
    if is_flat:
        return Verdict.RIGHT if in_order == len(sound) == len(own) else Verdict.WRONG
    if in_order == len(sound):
        return Verdict.RIGHT
    return Verdict.DOUBTFUL if 2 * shared >= len(sound) else Verdict.WRONG


def _telling_characters(text: str) -> str:
    text = _NOT_EQUAL.sub("!=", text)  # Folding would take the stroke for an accent.
    return "".join(
        character for character in folded(text) if character.isalnum() or character in _SIGNS_OF_VALUE
    )
