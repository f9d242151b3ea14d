"""Closes up the words that a line's end has broken, as far as one element shows.

The document's spelling may bring a hyphen back later: see `structure/spelling.py`.
"""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace

from fastdeploy_vl.documents.reading.letters import folded
from fastdeploy_vl.documents.reading.merging.spans import Span

_TWO_HANGUL = re.compile(r"[\uac00-\ud7a3]{2}")
# Codes, paths and options are broken only at their own hyphens. One slash between two words is prose.
_IDENTIFIER = re.compile(r"[\d@_=]|^[-/]|/.*[/.]\w|\.\w.*/")
# A hyphen may stand before these, as in "pre- and post-war". The first ones are never a word's last syllable.
_SURE_CONJUNCTIONS = ("and", "or", "und", "oder", "sowie", "bzw", "och")
_CONJUNCTIONS = (*_SURE_CONJUNCTIONS, "to", "et", "ou", "en", "of", "og")
_MAX_CODE_WORDS = 6  # A longer text that is all of fixed pitch may be prose.
_CONTEXT = 2  # This many syllables on each side of a break are looked up.


def with_broken_words_closed(spans: Sequence[Span], read: str) -> list[Span]:
    """`read` is the model's text of the same element, if it has read that."""
    read = folded(read)
    printed = {folded(word) for span in spans for word in re.findall(r"\w+", span.text)}
    # Code is broken only at its own hyphens, but typewritten prose is hyphenated like any other.
    is_typewritten = len(spans) > _MAX_CODE_WORDS and all(
        each.word and each.word.fixed_pitch for each in spans
    )
    closed = list(spans)
    for index, (span, following) in enumerate(itertools.pairwise(spans)):
        if span.word and span.word.hyphenated and span.text.endswith("-") and not following.space:
            first_half = re.split(r"\W", span.text.removesuffix("-"))[-1]
            second_half = re.split(r"\W", following.text)[0]
            is_typed = span.word.fixed_pitch and not is_typewritten
            is_code = is_typed or _IDENTIFIER.search(span.text + following.text)
            if _is_suspended(first_half, second_half, read):
                closed[index + 1] = replace(following, space=" ")
            elif not is_code and _is_one_word(first_half, second_half, read, printed):
                compound = f"{first_half}-{second_half}"
                closed[index] = replace(closed[index], text=span.text.removesuffix("-"), broken=compound)
        elif span.line is not following.line and _is_broken_korean(span.text, following.text, read):
            closed[index + 1] = replace(following, space="")
    return closed


def _is_suspended(first_half: str, second_half: str, read: str) -> bool:
    """Tells whether a hyphen stands for a part that comes after the conjunction."""
    if not read:
        return second_half in _SURE_CONJUNCTIONS
    return second_half in _CONJUNCTIONS and folded(f"{first_half}- {second_half}") in read


def _is_one_word(first_half: str, second_half: str, read: str, printed: set[str]) -> bool:
    if folded(first_half + second_half) in printed:
        return True
    if folded(f"{first_half}-{second_half}") in read:
        return False
    return second_half[:1].islower() or (first_half + second_half).isupper()


def _is_broken_korean(end: str, start: str, read: str) -> bool:
    """Korean may break anywhere without a hyphen, so only the model can tell a break from a space."""
    return bool(_TWO_HANGUL.fullmatch(end[-1:] + start[:1])) and end[-_CONTEXT:] + start[:_CONTEXT] in read
