"""Guesses a greedy reply's next tokens from text that it may repeat, so that one step can confirm several.

Each guess is decoded in a slot of its own. It meets the same arithmetic as in a later step, so the reply and
its logprobs stay the same bit for bit.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

_LONGEST_MATCH = 6  # tokens; a longer one says no more
_PLACES_TRIED = 12
_MEMORY = 0.05  # the weight of the latest outcome in a rate
STEP_ROWS = 3, 5, 8  # few, since each is a recording of its own


class Source:
    """Token ids, with the places that follow each pair."""

    def __init__(self, ids: Sequence[int]) -> None:
        self.ids = ids

    @cached_property
    def places(self) -> dict[tuple[int, int], list[int]]:
        places = defaultdict[tuple[int, int], list[int]](list)
        for place, pair in enumerate(itertools.pairwise(self.ids[:-1]), 2):
            places[pair].append(place)
        return places


class Guesser:
    """Follows one reply through a source, and learns how often a match of each length goes on."""

    def __init__(self, source: Source) -> None:
        self._source, self._place, self._matched = source, 0, 0
        self._rates = [0.0, 0.0, 0.4, 0.5, 0.6, 0.7, 0.8]  # by the length of the match

    def advance(self, tokens: Sequence[int]) -> None:
        """`tokens` end with the reply's latest."""
        ids = self._source.ids
        if self._matched and self._place < len(ids):
            right = ids[self._place] == tokens[-1]
            self._rates[self._matched] += _MEMORY * (right - self._rates[self._matched])
            if right:
                self._place, self._matched = self._place + 1, min(self._matched + 1, _LONGEST_MATCH)
                return
        places = self._source.places.get((tokens[-2], tokens[-1]), [])
        first = bisect.bisect_left(places, self._place)  # a reply mostly goes on in the source's order
        tried = [places[(first + step) % len(places)] for step in range(min(len(places), _PLACES_TRIED))]
        lengths = [self._match(tokens, place) for place in tried]
        self._matched = max(lengths, default=0)
        self._place = tried[lengths.index(self._matched)] if tried else self._place

    def guesses(self, most: int) -> list[tuple[int, float]]:
        """The next tokens, each with the chance that it and those before it are right."""
        found, chance = [], 1.0
        for step, token in enumerate(
            self._source.ids[self._place : self._place + most * bool(self._matched)]
        ):
            found.append((token, chance := chance * self._rates[min(self._matched + step, _LONGEST_MATCH)]))
        return found

    def _match(self, tokens: Sequence[int], place: int) -> int:
        most = min(_LONGEST_MATCH, place, len(tokens))
        return next((n for n in range(2, most) if self._source.ids[place - n - 1] != tokens[-n - 1]), most)


def worthwhile(chances: Sequence[Sequence[float]], max_rows: int, row_cost: float) -> list[int]:
    """How many of each request's guesses make tokens cheapest. A further row costs `row_cost` of a step."""
    ranked = sorted(((chance, index) for index, own in enumerate(chances) for chance in own), reverse=True)
    count = len(chances)

    def rate(extra: int) -> float:
        return (count + sum(chance for chance, _ in ranked[:extra])) / (1 + row_cost * (count + extra - 1))

    extra = max(
        [0, *(rows - count for rows in STEP_ROWS if count < rows <= min(max_rows, count + len(ranked)))],
        key=rate,
    )
    return [sum(owner == index for _, owner in ranked[:extra]) for index in range(count)]
