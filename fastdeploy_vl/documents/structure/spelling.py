"""Decides by a document's own spelling whether a word that was broken at a hyphen keeps it."""

import itertools
import re
from collections import Counter
from dataclasses import replace

from fastdeploy_vl.core.elements import Element
from fastdeploy_vl.documents.records import PageResult

# A long book has about 30,000 different words. The limit bounds the memory for any other document.
_MAX_VOCABULARY_WORDS = 100_000
# A longer run of letters is a phrase in a script without spaces, and no word.
_MAX_WORD_LETTERS = 40

LETTER = r"[^\W\d_]"
_HYPHEN = re.compile("[-\u2010\u2011]")
_WORD_OR_COMPOUND = re.compile(rf"{LETTER}+(?:{_HYPHEN.pattern}{LETTER}+)*")


class Spelling:
    """Counts how often a document prints each word closed, and each pair of words with a hyphen."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def add(self, page: PageResult) -> None:
        """Counts the words of a page."""
        for element in page.elements:
            for compound in _WORD_OR_COMPOUND.findall(element.text.casefold()):
                self._count(_HYPHEN.split(compound))
            # The text has its broken words closed up, which is not how they were printed.
            for start, end in _broken_pairs(element):
                closed = (start + end).casefold()
                if self._counts[closed] > 0 and _closed_word(start, end).search(element.text):
                    self._counts[closed] -= 1

    def has_hyphen(self, start: str, end: str) -> bool | None:
        """Tells whether two halves are mostly printed with a hyphen. Gives None if neither form is."""
        hyphenated = self._counts[f"{start}-{end}".casefold()]
        closed = self._counts[f"{start}{end}".casefold()]
        if not hyphenated and not closed:
            return None
        return hyphenated > closed

    def with_hyphens(self, page: PageResult) -> PageResult:
        """Restores the hyphens of the compounds that were broken at a line's end."""
        return replace(page, elements=[self._restore_hyphens(element) for element in page.elements])

    def _count(self, words: list[str]) -> None:
        has_room = len(self._counts) < _MAX_VOCABULARY_WORDS
        for word in words:
            if word in self._counts or (has_room and len(word) <= _MAX_WORD_LETTERS):
                self._counts[word] += 1
        for start, end in itertools.pairwise(words):
            compound = f"{start}-{end}"
            if compound in self._counts or (has_room and len(start + end) <= _MAX_WORD_LETTERS):
                self._counts[compound] += 1
                self._counts.setdefault(start + end, 0)  # Its rival is counted even when there is no room.

    def _restore_hyphens(self, element: Element) -> Element:
        text = element.text
        for (start, end), break_count in Counter(_broken_pairs(element)).items():
            if not self.has_hyphen(start, end):
                continue
            restored, count = _closed_word(start, end).subn(f"{start}-{end}", text)
            # If the element also prints the word closed, nothing tells which of them was broken.
            if count <= break_count:
                text = restored
        return replace(element, text=text)


def _broken_pairs(element: Element) -> list[tuple[str, str]]:
    """Returns the letters on both sides of each hyphen in an element's broken words."""
    if element.typeset is None:
        return []
    pairs: list[tuple[str, str]] = []
    for compound in _WORD_OR_COMPOUND.findall(" ".join(element.typeset.broken_words)):
        pairs.extend(itertools.pairwise(_HYPHEN.split(compound)))
    return pairs


def _closed_word(start: str, end: str) -> re.Pattern[str]:
    return re.compile(rf"(?<!{LETTER}){start}{end}(?!{LETTER})")
