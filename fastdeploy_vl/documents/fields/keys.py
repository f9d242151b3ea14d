"""Compares texts by their letters and digits, whatever their case, accents, spaces and punctuation."""

import functools
import unicodedata
from typing import NamedTuple

_KEPT_SIGNS = {"#": "#", "°": "o"}  # Both are ways to write "number".
_FIRST_UNSPACED = "\u2e80"  # Chinese and Japanese begin here.


class Keyed(NamedTuple):
    """A text's key, and for each of the key's characters its place in the text."""

    key: str
    offsets: list[int]


def key_of(text: str) -> str:
    return "".join(map(_folded, text))


def keyed(text: str) -> Keyed:
    offsets = [offset for offset, character in enumerate(text) for _ in _folded(character)]
    return Keyed(key_of(text), offsets)


def is_unspaced(character: str) -> bool:
    """Tells whether a letter is of a script that has no spaces between its words."""
    return character.isalpha() and unicodedata.normalize("NFKC", character) >= _FIRST_UNSPACED


def is_word_edge(text: str, offset: int) -> bool:
    """Tells whether a word may begin or end at an offset."""
    if offset in (0, len(text)):
        return True
    pair = text[offset - 1 : offset + 1]
    return not pair.isalnum() or any(map(is_unspaced, pair))


def find_key(key: str, text: str) -> tuple[int, int] | None:
    """Gives the start and end of the first run of whole words that has a key."""
    whole, offsets = keyed(text)
    index = whole.find(key) if key else -1
    while index >= 0:
        start = offsets[index]
        end = offsets[index + len(key) - 1] + 1
        if is_word_edge(text, start) and is_word_edge(text, end):
            return start, end
        index = whole.find(key, index + 1)
    return None


@functools.cache
def _folded(character: str) -> str:
    if character in _KEPT_SIGNS:
        return _KEPT_SIGNS[character]
    return "".join(part for part in unicodedata.normalize("NFKD", character).casefold() if part.isalnum())
