"""Notices a reply that has begun to repeat itself without end."""

import re

_CHECK_EVERY = 100  # characters
_WINDOWS = [150 << doublings for doublings in range(9)]
_CELL = re.compile(r"<(?:[felux]cel|t[dh])\b")
_MARKUP = re.compile(r"</?[a-z]+>|\\+[a-z]+|&[a-z]+;")
_BOX = re.compile(r'"bbox"\s*:\s*\[[^\]]*\]')
_BOUNDARY = re.compile(r'(?<!\\)["\]]\s*\}|</tr>|<nl>|[.!?。]\s|\n')

# Pages really hold runs of cells, zeros and dots, so those must be longer than a page has room for.
_MOST_CELLS = 2000
_MOST_FILLER = 4000  # characters without a word
_MOST_PROSE = 1000
_MOST_ELEMENTS = 100  # that differ in their boxes alone


class RepetitionGuard:
    """Takes a reply as it comes. `text` is the reply, less any repeats that were found."""

    def __init__(self) -> None:
        self.text, self.repeated = "", False
        self._checked = 0

    def add(self, text: str) -> bool:
        """Whether to stop the reply."""
        for start in range(0, len(text), _CHECK_EVERY):  # so that the size of the pieces hardly matters
            if self.repeated:
                break
            self.text += text[start : start + _CHECK_EVERY]
            if len(self.text) >= self._checked + _CHECK_EVERY:
                self._check(leniency=1)
        return self.repeated

    def finish(self, cut_off: bool) -> None:
        """A reply that ran out of tokens amid repeats is suspect much sooner."""
        if not self.repeated:
            self._check(leniency=0.2 if cut_off else 1)

    def _check(self, leniency: float) -> None:
        self._checked = len(self.text)
        end = _end_of_sound_text(self.text, leniency) or _end_of_sound_elements(self.text, leniency)
        if end:
            self.text, self.repeated = self.text[:end], True


def _tails(text: str) -> list[tuple[int, int]]:
    """Each (start, period) of an ending that is one unit at least three times over."""
    found: dict[int, int] = {}
    for window in (window for window in _WINDOWS if window <= len(text)):
        tail = text[-window:]
        period = tail.find(tail[: window // 2], 1)
        if 0 < period <= window // 3 and period not in found and tail[period:] == tail[:-period]:
            start = len(text) - window
            for step in (256, 1):
                while (
                    start >= step
                    and text[start - step : start] == text[start - step + period : start + period]
                ):
                    start -= step
            found[period] = start
    return [(start, period) for period, start in found.items()]


def _end_of_sound_text(text: str, leniency: float) -> int | None:
    for start, period in _tails(text):
        length, twice = len(text) - start, text[start : start + 2 * period]
        unit, cut = twice[:period], start + period
        if cells := len(_CELL.findall(twice + unit)) - len(_CELL.findall(twice)):
            endless = (
                length // period * cells >= _MOST_CELLS * leniency or length >= 16 * _MOST_PROSE * leniency
            )
        elif any(
            map(
                str.isalpha,
                _MARKUP.sub("", (twice + unit)[unit.find("\\") if "\\" in unit else 0 :][:period]),
            )
        ):
            endless = length >= max(_MOST_PROSE * leniency, 5 * period)
        else:
            endless = length >= _MOST_FILLER * leniency
        if endless:
            # The unit may begin anywhere, so go on to where an element, a row or a sentence ends.
            ends = (match.end() for match in _BOUNDARY.finditer(text, start, cut + period))
            return next((end for end in ends if end >= cut), cut)
    return None


def _end_of_sound_elements(text: str, leniency: float) -> int | None:
    """For a layout whose elements repeat while their boxes creep on."""
    if text.count('"bbox"') < _MOST_ELEMENTS * leniency:
        return None
    boxes = list(_BOX.finditer(text))
    masked = _BOX.sub("\0", text[: boxes[-1].end()]) if boxes else ""
    for start, period in _tails(masked):
        if masked.count("\0", start) >= _MOST_ELEMENTS * leniency:
            return boxes[masked.count("\0", 0, start + period)].start()
    return None
