"""Speculative decoding by prompt lookup: drafts a greedy reply's next tokens from text that it may repeat.

One step can then verify several tokens. Each draft token is decoded in a slot of its own. It meets the same
arithmetic as in a later step, so the reply and its logprobs stay the same bit for bit.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

# A step with draft tokens has one of these numbers of rows. They are few, since each needs a recording.
STEP_ROWS = 3, 5, 8

MAX_MATCH = 6  # A match of more tokens than this says no more about the next one.
_MAX_CANDIDATES = 12  # A search compares the reply with this many places in the source.
_INITIAL_ACCEPTANCE_RATES = 0.0, 0.0, 0.4, 0.5, 0.6, 0.7, 0.8  # The index is the length of the match.
_LATEST_WEIGHT = 0.05  # This is the weight of the latest outcome in an acceptance rate.


class Source:
    """The token ids that drafts are taken from."""

    def __init__(self, ids: Sequence[int]) -> None:
        self.ids = ids

    @cached_property
    def positions_after(self) -> dict[tuple[int, int], list[int]]:
        """Maps each pair of adjacent tokens to the positions that follow it, in ascending order."""
        positions = defaultdict[tuple[int, int], list[int]](list)
        for position, pair in enumerate(itertools.pairwise(self.ids[:-1]), start=2):
            positions[pair].append(position)
        return positions


class NgramProposer:
    """Follows one reply through a source, and learns how often a match of each length goes on."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0  # The source has the next draft token here.
        self._match_length = 0  # This many tokens before that position equal the reply's last ones.
        self._acceptance_rates = list(_INITIAL_ACCEPTANCE_RATES)

    def advance(self, tokens: Sequence[int]) -> None:
        """Follows the reply by one token, which is the last of `tokens`."""
        ids = self._source.ids
        if self._match_length and self._position < len(ids):
            is_accepted = ids[self._position] == tokens[-1]
            rate = self._acceptance_rates[self._match_length]
            self._acceptance_rates[self._match_length] = rate + _LATEST_WEIGHT * (int(is_accepted) - rate)
            if is_accepted:
                self._position += 1
                self._match_length = min(self._match_length + 1, MAX_MATCH)
                return
        self._search(tokens)

    def propose(self, max_tokens: int) -> list[tuple[int, float]]:
        """Returns draft tokens, each with the probability that it and those before it are accepted."""
        if not self._match_length:
            return []
        drafts = []
        probability = 1.0
        for offset, token in enumerate(self._source.ids[self._position : self._position + max_tokens]):
            match_length = min(self._match_length + offset, MAX_MATCH)
            probability *= self._acceptance_rates[match_length]
            drafts.append((token, probability))
        return drafts

    def _search(self, tokens: Sequence[int]) -> None:
        """Moves to the candidate position at which the source matches the end of `tokens` best."""
        self._match_length = 0
        positions = self._source.positions_after.get((tokens[-2], tokens[-1]), [])
        # A reply mostly goes on in the source's order, so the search starts here and wraps around.
        first = bisect.bisect_left(positions, self._position)
        for offset in range(min(len(positions), _MAX_CANDIDATES)):
            position = positions[(first + offset) % len(positions)]
            length = self._match_length_at(tokens, position)
            if length > self._match_length:
                self._position = position
                self._match_length = length

    def _match_length_at(self, tokens: Sequence[int], position: int) -> int:
        """Counts the last `tokens` that the source has before `position`. Two are known to match."""
        max_length = min(MAX_MATCH, position, len(tokens))
        for length in range(2, max_length):
            if self._source.ids[position - length - 1] != tokens[-length - 1]:
                return length
        return max_length


def choose_draft_counts(
    probabilities: Sequence[Sequence[float]], max_rows: int, row_cost: float
) -> list[int]:
    """Returns how many of each request's draft tokens to verify, so that tokens come out cheapest.

    `probabilities` has a list for each request. Each row after the first costs `row_cost` of a step.
    """
    requests = len(probabilities)
    ranked = [(probability, index) for index, own in enumerate(probabilities) for probability in own]
    ranked.sort(reverse=True)

    def throughput(drafts: int) -> float:
        expected_tokens = requests + sum(probability for probability, _ in ranked[:drafts])
        cost = 1 + row_cost * (requests + drafts - 1)
        return expected_tokens / cost

    possible_rows = min(max_rows, requests + len(ranked))
    totals = [rows - requests for rows in STEP_ROWS if requests < rows <= possible_rows]
    best_total = max([0, *totals], key=throughput)

    counts = [0] * requests
    for _, index in ranked[:best_total]:
        counts[index] += 1
    return counts
