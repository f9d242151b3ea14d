"""DeepSeek-OCR's rule against repeated n-grams, with the meaning that vLLM gives it.

A token is banned if it would complete an n-gram that already lies wholly within the reply's last
`window_size` tokens. The prompt does not count.
"""

from collections.abc import Sequence

import numpy as np


def can_ban(ngram_size: int, window_size: int) -> bool:
    """Tells whether these sizes ever ban a token. In vLLM and the authors' code, a size of 1 does not."""
    return 1 < ngram_size <= window_size


class RepeatWatcher:
    """Follows one reply. A token costs a few vectorised passes over the part of the window that is filled."""

    def __init__(
        self, ngram_size: int, window_size: int, exempt_ids: frozenset[int], max_tokens: int
    ) -> None:
        self._prefix_length = ngram_size - 1
        self._exempt_ids = exempt_ids
        self._tokens = np.zeros(max_tokens, np.int32)
        self._length = 0
        # An n-gram that lies further back than this has begun to leave the window.
        max_distance = min(window_size - self._prefix_length, max_tokens)
        # Entry i counts the reply's last tokens that each equal the token i + 1 places before them.
        self._matches = np.zeros(max_distance, np.int32)
        self._longest_match = 0

    def follow(self, reply: Sequence[int]) -> None:
        """Catches up with the reply, which may have grown by any number of tokens."""
        known = self._length
        self._length = len(reply)
        if self._length == known:
            return
        self._tokens[known : self._length] = reply[known:]

        # Only the last n - 1 tokens decide a ban, so a reply that is resumed need not be replayed whole.
        first = max(known, self._length - self._prefix_length)
        if first > known:
            self._matches[:] = 0
        for place in range(first, self._length):
            self._extend_matches(place)
        self._longest_match = int(self._matches[: self._length].max())

    def banned(self) -> list[int]:
        """Gives the tokens that may not come next."""
        if self.free_steps():
            return []
        distances = np.flatnonzero(self._matches[: self._length] >= self._prefix_length) + 1
        completing = np.unique(self._tokens[self._length - distances])
        return [token for token in completing.tolist() if token not in self._exempt_ids]

    def free_steps(self) -> int:
        """Counts the coming steps that can have no ban, since a match grows by at most a token in each."""
        return max(self._prefix_length - self._longest_match, 0)

    def _extend_matches(self, place: int) -> None:
        count = min(place, len(self._matches))
        nearest_first = self._tokens[place - count : place][::-1]
        matches = self._matches[:count]
        matches += 1
        matches *= nearest_first == self._tokens[place]
