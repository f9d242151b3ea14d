"""Turns tokens into text as they come, without splitting a character or leaking a stop string."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"  # Decoding gives this for bytes that are not a whole character.


class TextStream:
    """An incremental detokenizer. The pieces that `add` and `flush` return add up to `text`."""

    def __init__(
        self, decode: Callable[[Sequence[int]], str], stops: Sequence[str], *, keep_stop: bool = False
    ) -> None:
        self._decode = decode
        self._keep_stop = keep_stop
        self.stops = stops  # These may be changed. New ones apply to the text that is not yet returned.
        self._window: list[int] = []  # This has some decoded tokens as context, and then the undecided ones.
        self._context_tokens = 0  # This many tokens of the window are context.
        self._taken_characters = 0  # This many characters of the window's text are in `text` already.
        self._sent_characters = 0  # This many characters of `text` have been returned.
        self.text = ""
        self.stopped = False

    def add(self, token: int) -> str:
        """Takes the next token, and returns the text that has become certain with it."""
        self._window.append(token)
        decoded = self._decode(self._window)
        complete = decoded.rstrip(_INCOMPLETE)  # The next tokens may complete these bytes.
        self._extend(complete)
        if complete == decoded:
            self._slide_window()
        if self.stopped:
            return self._send(len(self.text))
        return self._send(self._start_of_possible_stop())

    def flush(self) -> str:
        """Returns the text that was held back."""
        if not self.stopped:
            self._extend(self._decode(self._window))
        return self._send(len(self.text))

    def _slide_window(self) -> None:
        """Makes the latest tokens the new context, unless they have no text of their own."""
        latest = self._window[self._context_tokens :]
        latest_text = self._decode(latest)
        if latest_text:
            self._window = latest
            self._context_tokens = len(latest)
            self._taken_characters = len(latest_text)

    def _extend(self, decoded: str) -> None:
        """Adds the new part of the window's text to `text`, and cuts that at the first stop string."""
        self.text += decoded[self._taken_characters :]
        self._taken_characters = max(self._taken_characters, len(decoded))
        matches = []
        for stop in self.stops:
            start = self.text.find(stop, self._sent_characters)
            if start >= 0:
                matches.append((start, start + len(stop)))
        if matches:
            start, end = min(matches)
            self.text = self.text[:end] if self._keep_stop else self.text[:start]
            self.stopped = True

    def _start_of_possible_stop(self) -> int:
        """Returns the index from which the text may yet grow into a stop string, or else its length."""
        for start in range(self._sent_characters, len(self.text)):
            if any(stop.startswith(self.text[start:]) for stop in self.stops):
                return start
        return len(self.text)

    def _send(self, end: int) -> str:
        piece = self.text[self._sent_characters : end]
        self._sent_characters = end
        return piece
