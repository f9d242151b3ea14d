"""Turns tokens into text as they come, without splitting a character or leaking a stop string."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"


class TextStream:
    """The pieces that `add` and `flush` return add up to `text`."""

    def __init__(
        self, decode: Callable[[Sequence[int]], str], stops: Sequence[str], *, keep_stop: bool = False
    ) -> None:
        self._decode, self._keep_stop = decode, keep_stop
        self.stops = stops  # may be changed, for the text that is not yet returned
        self._window: list[int] = []  # some decoded tokens for context, then those still undecided
        self._context = 0  # how many tokens of the window are context
        self._taken = 0  # how many characters of the window's text are in `text` already
        self._sent = 0
        self.text = ""
        self.stopped = False

    def add(self, token: int) -> str:
        self._window.append(token)
        decoded = self._decode(self._window)
        whole = decoded.rstrip(_INCOMPLETE)  # the next tokens may complete these bytes
        self._extend(whole)
        if whole == decoded and self._decode(fresh := self._window[self._context :]):
            self._window, self._context, self._taken = fresh, len(fresh), len(self._decode(fresh))
        return self._send(len(self.text) if self.stopped else self._start_of_possible_stop())

    def flush(self) -> str:
        if not self.stopped:
            self._extend(self._decode(self._window))
        return self._send(len(self.text))

    def _extend(self, decoded: str) -> None:
        self.text += decoded[self._taken :]
        self._taken = max(self._taken, len(decoded))
        found = [
            (start, len(stop)) for stop in self.stops if (start := self.text.find(stop, self._sent)) >= 0
        ]
        if found:
            start, length = min(found)
            self.text, self.stopped = self.text[: start + length * self._keep_stop], True

    def _start_of_possible_stop(self) -> int:
        starts = range(self._sent, len(self.text))
        return next(
            (i for i in starts if any(s.startswith(self.text[i:]) for s in self.stops)), len(self.text)
        )

    def _send(self, end: int) -> str:
        piece, self._sent = self.text[self._sent : end], end
        return piece
