"""Finds characters that look sound but may be mapped wrongly. Only the model can tell."""

import re
from collections import defaultdict
from collections.abc import Sequence

from fastdeploy_vl.documents.reading.lines import Line, words_in
from fastdeploy_vl.documents.reading.merging.inline_math import is_math_font
from fastdeploy_vl.documents.sources.printed import Shift, Word

_ODD_TEXT = re.compile(
    r"[\u00c0-\u00ff]{4}"  # This is Cyrillic or Greek in a Western code page,
    r"|[\u00c2\u00c3][\u0080-\u00bf]|\u00e2\u20ac"  # this is UTF-8 in one,
    r"|^[\u00bc\u00fe]$"  # these two stand for the equals and plus signs of some publishers,
    r"|^`(?:\d|$)"  # and this stands for the rupee's sign.
)
# A ligature without a proper map becomes a sign in the middle of a word, as in "o!ce".
# The gaps in the last range are Vietnamese letters.
_BROKEN_LIGATURE = re.compile(
    r"[a-z][\u00a2-\u00a9\u00ac\u00b6\u00bc-\u00be\u00de^~!$%?#\u0186-\u019f\u01a2-\u01ae\u01b1-\u01bf][a-z]{2}"
)
_ADDRESS = re.compile(r"/|\.[a-z]")
_LATIN_WORD = re.compile(r"[a-zA-Z]{3}")


def suspect_words(lines: Sequence[Line]) -> list[Word]:
    """Gives the words that a reader of the extracted text would take for garbled."""
    odd = [word for word in words_in(lines) if _is_odd(word)]
    return odd + _posing_as_letters(lines)


def _is_odd(word: Word) -> bool:
    if word.fixed_pitch or _ADDRESS.search(word.text):
        return False  # Code and web addresses have all kinds of signs.
    return bool(_ODD_TEXT.search(word.text) or _BROKEN_LIGATURE.search(word.text))


def _posing_as_letters(lines: Sequence[Line]) -> list[Word]:
    """Gives the lone letters in sentences whose font prints nothing longer, as a font of signs does."""
    by_font = defaultdict(list)
    for word in words_in(lines):
        by_font[word.font].append(word)
    fonts_of_signs = {font for font, words in by_font.items() if all(len(word.text) == 1 for word in words)}

    posing = []
    for line in lines:
        if not _LATIN_WORD.search(line.text):
            continue
        for word in line.words[1:]:
            is_styled = word.italic or word.bold or word.fixed_pitch or word.shift is not Shift.NONE
            is_letter = word.text.isascii() and word.text.isalnum()
            if word.font in fonts_of_signs and is_letter and not (is_styled or is_math_font(word.font)):
                posing.append(word)
    return posing
