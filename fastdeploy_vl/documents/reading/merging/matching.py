"""Finds runs of the model's words among the PDF's, anywhere on the page.

The longest common runs of words are taken first, and each word is taken once. This is known as greedy string
tiling. Models place boxes badly, so a box only decides between runs and vouches for short ones.

A token is a word or number from `tokens_of`. In the names here, "read" means the model's tokens and "printed"
means the PDF's.
"""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fastdeploy_vl.core.elements import CHART, FORMULA, PICTURE, Element, expand
from fastdeploy_vl.documents.reading.letters import element_stretches, latin_width, shown_text, tokens_of
from fastdeploy_vl.documents.reading.lines import Line, lies_in
from fastdeploy_vl.documents.sources.printed import Word

_MIN_DISTINCTIVE_LETTERS = 16  # A shorter run, such as "of the", may be anywhere by chance.
_MIN_UNIQUE_LETTERS = 6  # This many suffice if the run has a word that the page has only once.
_MAX_OCCURRENCES = 50  # A more frequent pair of words starts no run, which keeps the time linear.
_ASTRAY_WEIGHT = 0.01  # A run outside a box that is known to be right comes after nearly all others.
_BOX_SLACK = 0.5  # A box may miss its words by this many ems.


class _Printed(NamedTuple):
    """A token of the PDF."""

    text: str
    word: Word
    line: Line


class _Run(NamedTuple):
    """Tokens that are the same on both sides. Runs sort with the best one first."""

    minus_score: float  # The score is negated because a heap gives its smallest item first.
    is_outside_box: bool
    letters: int
    element: int  # This is the index of the element that has the tokens.
    read_start: int
    printed_start: int
    length: int  # This counts tokens.


@dataclass
class Matches:
    """Records which words of the PDF each element has read."""

    readers: dict[Word, int]  # This gives the index of a word's element.
    positions: dict[Word, int]  # This gives the word's place among that element's tokens.
    unmatched: list[str]  # These are each element's letters that were not found.


def match(elements: Sequence[Element], lines: Sequence[Line]) -> Matches:
    """Finds which element has read each word of the PDF.

    It matches twice. The first time shows which elements' boxes are right, and the second prefers runs within
    those boxes.
    """
    first = _Tiling(elements, lines, confirmed=set()).run()
    return _Tiling(elements, lines, _confirmed_boxes(elements, first)).run()


def _confirmed_boxes(elements: Sequence[Element], matches: Matches) -> set[int]:
    """Gives the indices of the elements whose box holds most of their words."""
    balance = Counter[int]()
    for word, index in matches.readers.items():
        balance[index] += len(word.text) if _is_in_box(word, elements[index]) else -len(word.text)
    return {index for index, letters in balance.items() if letters > 0}


def _is_in_box(word: Word, element: Element) -> bool:
    return element.box is not None and lies_in(word.box, expand(element.box, _BOX_SLACK * word.size))


class _Tiling:
    """One round of greedy string tiling. `confirmed` has the indices of the elements whose box is right."""

    def __init__(self, elements: Sequence[Element], lines: Sequence[Line], confirmed: set[int]) -> None:
        self._confirmed = confirmed
        self._elements = elements
        self._read = [_tokens_to_find(element) for element in elements]
        self._printed = [
            _Printed(token, word, line)
            for line in lines
            for word in line.words
            for token in tokens_of(word.text)
        ]
        self._counts = Counter(token.text for token in self._printed)
        self._is_read_taken = [[False] * len(tokens) for tokens in self._read]
        self._is_printed_taken = [False] * len(self._printed)
        self._readers_of_line: dict[Line, set[int]] = defaultdict(set)

    def run(self) -> Matches:
        matches = Matches({}, {}, [])
        runs = list(self._all_runs())
        heapq.heapify(runs)
        while runs:
            run = heapq.heappop(runs)
            free_parts = list(self._free_parts(run))
            if free_parts != [run]:
                for part in free_parts:
                    heapq.heappush(runs, part)
            elif self._is_convincing(run):
                self._take(run, matches)

        for tokens, taken in zip(self._read, self._is_read_taken, strict=True):
            unmatched = (token for token, is_taken in zip(tokens, taken, strict=True) if not is_taken)
            matches.unmatched.append("".join(unmatched))
        return matches

    def _all_runs(self) -> Iterator[_Run]:
        """Yields the common runs that cannot be made longer."""
        printed = [token.text for token in self._printed]
        places: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for place, token in enumerate(printed):
            places[token,].append(place)
        for place, pair in enumerate(itertools.pairwise(printed)):
            places[pair].append(place)

        for element, read in enumerate(self._read):
            # A diagonal is the offset between the two sides. This notes how far each has been followed.
            followed_to: dict[int, int] = {}
            for start in range(len(read)):
                candidates = places[read[start],]
                if len(candidates) > _MAX_OCCURRENCES:
                    candidates = places[tuple(read[start : start + 2])]
                if len(candidates) > _MAX_OCCURRENCES:
                    continue
                for place in candidates:
                    diagonal = place - start
                    if followed_to.get(diagonal, 0) > start:
                        continue
                    first, end = _common_span(read, printed, start, diagonal)
                    followed_to[diagonal] = end
                    yield self._new_run(element, first, first + diagonal, end - first)

    def _new_run(self, element: int, read_start: int, printed_start: int, length: int) -> _Run:
        letters = latin_width("".join(self._read[element][read_start : read_start + length]))
        word = self._printed[printed_start + length // 2].word
        is_inside = _is_in_box(word, self._elements[element])
        is_astray = element in self._confirmed and not is_inside
        score = letters * _ASTRAY_WEIGHT if is_astray else letters
        return _Run(-score, not is_inside, letters, element, read_start, printed_start, length)

    def _free_parts(self, run: _Run) -> Iterator[_Run]:
        """Yields the parts of a run that no better run has taken on either side."""

        def is_free(offset: int) -> bool:
            is_read_taken = self._is_read_taken[run.element][run.read_start + offset]
            return not (is_read_taken or self._is_printed_taken[run.printed_start + offset])

        for free, group in itertools.groupby(range(run.length), key=is_free):
            if free:
                first, *rest = group
                length = 1 + len(rest)
                yield self._new_run(run.element, run.read_start + first, run.printed_start + first, length)

    def _is_convincing(self, run: _Run) -> bool:
        """Tells whether a run is unlikely to match by chance.

        A long run always is, and so is one whose element already has words on that line. On another
        element's line, it must be a whole element at the line's start or end. On a free line, it must not lie
        outside its element's box, or have a unique word and enough letters, or start the line: as a whole
        element, or as a whole line of an element without a box.
        """
        if run.letters >= _MIN_DISTINCTIVE_LETTERS:
            return True

        tokens = self._printed[run.printed_start : run.printed_start + run.length]
        readers = self._readers_of_line[tokens[0].line] | self._readers_of_line[tokens[-1].line]
        if run.element in readers:
            return True
        is_whole_element = run.length == len(self._read[run.element])
        starts_line = self._is_line_break(run.printed_start)
        ends_line = self._is_line_break(run.printed_start + run.length)
        if readers:
            # A short element may share a line, as a run-in heading does.
            return is_whole_element and (starts_line or ends_line)
        is_unique = any(self._counts[token.text] == 1 for token in tokens)
        if not run.is_outside_box or (is_unique and run.letters >= _MIN_UNIQUE_LETTERS):
            return True
        has_no_box = self._elements[run.element].box is None
        return starts_line and (is_whole_element or (ends_line and has_no_box))

    def _is_line_break(self, place: int) -> bool:
        """Tells whether a line ends before this token of the PDF."""
        if place in (0, len(self._printed)):
            return True
        return self._printed[place - 1].line is not self._printed[place].line

    def _take(self, run: _Run, matches: Matches) -> None:
        for offset in range(run.length):
            self._is_read_taken[run.element][run.read_start + offset] = True
            self._is_printed_taken[run.printed_start + offset] = True
            token = self._printed[run.printed_start + offset]
            self._readers_of_line[token.line].add(run.element)
            matches.readers.setdefault(token.word, run.element)
            matches.positions.setdefault(token.word, run.read_start + offset)


def _tokens_to_find(element: Element) -> list[str]:
    """Gives the tokens of an element's text.

    Pictures and charts have none. Nor has a formula, which is not printed in the order in which it is
    written.
    """
    if element.category in (FORMULA, PICTURE, CHART):
        return []
    return tokens_of(shown_text(element_stretches(element)))


def _common_span(read: list[str], printed: list[str], start: int, diagonal: int) -> tuple[int, int]:
    """Extends a match in both directions. Returns its start and end among the tokens that were read."""
    first = start
    while first > 0 and first + diagonal > 0 and read[first - 1] == printed[first - 1 + diagonal]:
        first -= 1
    end = start
    while end < len(read) and end + diagonal < len(printed) and read[end] == printed[end + diagonal]:
        end += 1
    return first, end
